//! The worker's one model, and the requests that it is answering.

use std::collections::HashMap;

use kiln_base::Error;
use kiln_engine::{Engine, Worker};
use kiln_wire::openai::{ChatCompletion, Endpoint, TextCompletion};
use serde_json::json;

use crate::host::{self, LOAD, Order};
use crate::load::LoadOrder;
use crate::reply::{self, RunningReply};

#[derive(Default)]
pub struct Session {
    model: Option<LoadedModel>,
    replies: HashMap<u32, RunningReply>,
}

struct LoadedModel {
    name: String,
    engine: Engine,
    worker: Worker,
}

impl Session {
    pub fn turn(&mut self) -> bool {
        while let Some(order) = host::next_order() {
            match order {
                Order::Load(order) => self.load(&order),
                Order::Chat { id, body } => self.start::<ChatCompletion>(id, body),
                Order::Complete { id, body } => self.start::<TextCompletion>(id, body),
                Order::Cancel { id } => drop(self.replies.remove(&id)),
            }
        }
        let is_busy = (self.model.as_mut()).is_some_and(|model| model.worker.turn());
        self.replies.retain(|_, reply| !reply.has_ended());
        is_busy
    }

    fn load(&mut self, order: &LoadOrder) {
        let opened = order.open().inspect_err(|error| {
            if let Error::Corrupt(fault) = error {
                host::send(LOAD, "damaged", json!(fault));
            }
        });
        match opened.and_then(|gguf| order.start(gguf)) {
            Ok((engine, worker)) => {
                let (name, info) = (order.name().to_owned(), engine.info());
                let facts = json!({ "name": name, "device": info.device, "context": info.context });
                host::send(LOAD, "done", facts);
                self.model = Some(LoadedModel {
                    name,
                    engine,
                    worker,
                });
            }
            Err(error) => host::fail(LOAD, &error),
        }
    }

    fn start<E: Endpoint>(&mut self, id: u32, body: String) {
        let model = (self.model.as_ref()).expect("the page has no model until it has loaded");
        match reply::start::<E>(id, body, &model.engine, &model.name) {
            Ok(reply) => drop(self.replies.insert(id, reply)),
            Err(error) => host::refuse(id, error),
        }
    }
}
