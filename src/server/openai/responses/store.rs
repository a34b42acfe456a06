//! The responses that later requests may refer to. They are kept in memory, within a bound, and each
//! is visible only to the API key that made it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use kiln_base::quoted;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use crate::http::{ApiError, ApiResult, KeyDigest};
use crate::{SharedState, lock};

const MAX_BYTES: usize = 64 << 20;
/// This holds a few of a phone's photos, and leaves room for the turn before.
const MAX_RECORD_BYTES: usize = MAX_BYTES / 2;
/// What a record counts for besides its text. It also bounds the number of records to search.
const RECORD_BYTES: usize = 4096;

#[derive(Default)]
pub struct ResponseStore(Mutex<HashMap<KeyDigest, Records>>);

/// One key's responses and output items, by their ids.
#[derive(Default)]
struct Records {
    by_id: HashMap<String, Record>,
    bytes: usize,
}

struct Record {
    content: Arc<Content>,
    used: Instant,
}

/// JSON is kept as text, which takes far less memory than a tree.
#[derive(Default)]
struct Content {
    /// A response's object. An item has none.
    response: Option<String>,
    /// An array: of a response's input and output, or of the one item.
    items: String,
    output_ids: Vec<String>,
}

impl Content {
    fn bytes(&self) -> usize {
        RECORD_BYTES + self.items.len() + self.response.as_ref().map_or(0, String::len)
    }
}

impl ResponseStore {
    fn get(&self, owner: KeyDigest, id: &str) -> Option<Arc<Content>> {
        let mut owners = lock(&self.0);
        let record = owners.get_mut(&owner)?.by_id.get_mut(id)?;
        record.used = Instant::now();
        Some(record.content.clone())
    }

    /// Makes room at the cost of whoever has stored the most, so one key cannot push out another's.
    fn put(&self, owner: KeyDigest, id: &str, content: Content) {
        let mut owners = lock(&self.0);
        let (records, used) = (owners.entry(owner).or_default(), Instant::now());
        records.bytes += content.bytes();
        records.by_id.insert(
            id.into(),
            Record {
                content: content.into(),
                used,
            },
        );
        while owners.values().map(|records| records.bytes).sum::<usize>() > MAX_BYTES
            && let Some(records) = owners.values_mut().max_by_key(|records| records.bytes)
            && let Some((oldest, _)) = records.by_id.iter().min_by_key(|(_, record)| record.used)
        {
            records.remove(&oldest.clone());
        }
        owners.retain(|_, records| records.bytes > 0);
    }
}

impl Records {
    fn remove(&mut self, id: &str) {
        if let Some(record) = self.by_id.remove(id) {
            self.bytes -= record.content.bytes();
        }
    }
}

/// The store, as one request may see it.
pub struct Session {
    server: SharedState,
    owner: KeyDigest,
}

impl FromRequestParts<SharedState> for Session {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &SharedState) -> ApiResult<Self> {
        let owner = parts.extensions.get().copied();
        let owner =
            owner.ok_or_else(|| ApiError::internal("this route has no guard; report it"))?;
        let server = server.clone();
        Ok(Self { server, owner })
    }
}

/// A response's input, until the response has finished. It counts against the budget for bodies.
pub struct PendingRecord {
    session: Session,
    /// The items, each with a comma after it.
    input: String,
    _reservation: OwnedSemaphorePermit,
}

impl Session {
    pub fn begin(self, input: &[Value]) -> ApiResult<PendingRecord> {
        let input: String = input.iter().map(|item| format!("{item},")).collect();
        let _reservation = self.server.bodies.reserve(input.len())?;
        Ok(PendingRecord {
            session: self,
            input,
            _reservation,
        })
    }

    pub fn response(&self, id: &str) -> ApiResult<String> {
        Ok(self.find(id, true)?.response.clone().unwrap_or_default())
    }

    /// Returns a response's input and output, or one item. They count against the budget for bodies
    /// as if the request had sent them, for as long as the second result is held.
    pub fn items(
        &self,
        id: &str,
        of_response: bool,
    ) -> ApiResult<(Vec<Value>, OwnedSemaphorePermit)> {
        let (content, bodies) = (self.find(id, of_response)?, &self.server.bodies);
        let text = bodies.reserve(content.items.len())?;
        let (mut items, mut reservation) = bodies.parse(content.items.as_bytes())?;
        reservation.merge(text);
        Ok((
            items.as_array_mut().map(std::mem::take).unwrap_or_default(),
            reservation,
        ))
    }

    pub fn delete(&self, id: &str) -> ApiResult<()> {
        let content = self.find(id, true)?;
        if let Some(records) = lock(&self.server.responses.0).get_mut(&self.owner) {
            content.output_ids.iter().for_each(|id| records.remove(id));
            records.remove(id);
        }
        Ok(())
    }

    /// Another key's record is reported as missing.
    fn find(&self, id: &str, is_response: bool) -> ApiResult<Arc<Content>> {
        let content = self.server.responses.get(self.owner, id);
        content
            .filter(|it| it.response.is_some() == is_response)
            .ok_or_else(|| {
                let fault = format!(
                    "{} is not stored, or no longer; send the whole input",
                    quoted(id)
                );
                ApiError::new(StatusCode::NOT_FOUND, fault)
            })
    }
}

impl PendingRecord {
    /// Stores the finished response. Returns false if it is too large.
    pub fn finish(self, response: &Value) -> bool {
        let output = response["output"].as_array().map_or(&[][..], Vec::as_slice);
        let items = self.input + &String::from_iter(output.iter().map(|item| format!("{item},")));
        let content = Content {
            response: Some(response.to_string()),
            items: format!("[{}]", items.trim_end_matches(',')),
            output_ids: output.iter().map(|item| id_of(item).into()).collect(),
        };
        if content.bytes() > MAX_RECORD_BYTES {
            return false;
        }
        let Session { server, owner } = self.session;
        for item in output {
            let items = format!("[{item}]");
            server.responses.put(
                owner,
                id_of(item),
                Content {
                    items,
                    ..Content::default()
                },
            );
        }
        server.responses.put(owner, id_of(response), content);
        true
    }
}

fn id_of(object: &Value) -> &str {
    object["id"].as_str().unwrap_or_default()
}

#[test]
fn a_key_that_stores_too_much_loses_only_its_own_oldest() {
    let (store, [quiet, busy]) = (ResponseStore::default(), ["a", "b"].map(KeyDigest::of));
    store.put(quiet, "first", Content::default());
    for index in 0..100 {
        let items = " ".repeat(1 << 20);
        store.put(
            busy,
            &index.to_string(),
            Content {
                items,
                ..Content::default()
            },
        );
    }
    let kept = (0..100).filter(|index| store.get(busy, &index.to_string()).is_some());
    assert_eq!(Vec::from_iter(kept), Vec::from_iter(37..100));
    assert!(store.get(quiet, "first").is_some() && store.get(busy, "first").is_none());
}
