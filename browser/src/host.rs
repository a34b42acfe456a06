//! What the worker does for the module, and the messages that cross. `protocol.ts` has their types.

use std::io;

use kiln_base::{Error, ErrorKind};
use kiln_formats::gguf::ByteSource;
use kiln_wire::{ApiError, Dialect};
use serde::Deserialize;
use serde_json::json;
use wasm_bindgen::prelude::{JsValue, wasm_bindgen};

use crate::load::{LoadOrder, remedy};

#[wasm_bindgen(raw_module = "./host.js")]
extern "C" {
    #[wasm_bindgen(js_name = nextOrder)]
    fn next_order_json() -> Option<String>;

    #[wasm_bindgen(js_name = send)]
    fn send_json(json: &str);

    /// It throws the reason, as a string.
    #[wasm_bindgen(catch, js_name = readFile)]
    fn read_file(index: usize, offset: f64, out: &mut [u8]) -> Result<(), JsValue>;

    pub fn panicked(message: &str);
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Order {
    Load(LoadOrder),
    Chat { id: u32, body: String },
    Complete { id: u32, body: String },
    Cancel { id: u32 },
}

/// The id under which a load is answered.
pub const LOAD: u32 = 0;

pub fn next_order() -> Option<Order> {
    let json = next_order_json()?;
    Some(serde_json::from_str(&json).expect("the package checks what it sends"))
}

/// Sends a `Report` of some kind, with some JSON as its value.
pub fn send(id: u32, kind: &str, value: impl std::fmt::Display) {
    send_json(&format!(r#"{{"id":{id},"kind":"{kind}","value":{value}}}"#));
}

pub fn fail(id: u32, error: &Error) {
    let code = match error.kind() {
        ErrorKind::Input => "input",
        ErrorKind::Io | ErrorKind::Hub => "io",
        ErrorKind::Model => "model",
        ErrorKind::Device => "device",
    };
    send(
        id,
        "error",
        json!({ "code": code, "message": error.explain(remedy) }),
    );
}

pub fn refuse(id: u32, error: ApiError) {
    let error = error.with_remedy(remedy);
    let wire = &error.to_json(Dialect::OpenAi)["error"];
    let code = match error.status().is_server_error() {
        true => "device",
        false if wire["code"] == "context_length_exceeded" => "too_long",
        false => "input",
    };
    send(
        id,
        "error",
        json!({ "code": code, "message": error.message(), "param": wire["param"] }),
    );
}

/// One of the files that the worker holds.
pub struct HostFile {
    pub index: usize,
    pub size: u64,
}

impl ByteSource for HostFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        read_file(self.index, offset as f64, out)
            .map_err(|reason| io::Error::other(reason.as_string().unwrap_or_default()))
    }
}
