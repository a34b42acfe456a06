//! Downloads that belong to the server and not to a connection, so that they outlive a reload, show
//! in every tab, and can be cancelled from any.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use axum::extract::State;
use kiln_base::lock;
use kiln_base::progress::Progress;
use serde::Serialize;
use serde_json::{Value, json};

use crate::SharedState;
use crate::http::{self, ApiError, ApiResult, Dialect, JsonBody};
use crate::ollama::{pull_model, require_pull, task_permit};

/// Beyond this many, the oldest download that has ended is forgotten.
const MAX_LISTED: usize = 16;
const MAX_NAME_BYTES: usize = 1024;

#[derive(Default)]
pub struct Downloads(Mutex<Vec<Arc<Download>>>);

struct Download {
    name: String,
    status: Mutex<Status>,
    is_cancelled: AtomicBool,
}

#[derive(Default, Serialize)]
struct Status {
    total: u64,
    completed: u64,
    has_ended: bool,
    error: Value,
}

impl Downloads {
    pub fn to_json(&self) -> Value {
        let describe = |download: &Arc<Download>| {
            let mut entry = json!(*lock(&download.status));
            entry["name"] = download.name.as_str().into();
            entry
        };
        lock(&self.0).iter().map(describe).collect()
    }

    /// Returns `None` if that model is being downloaded already.
    fn add(&self, name: String) -> Option<Arc<Download>> {
        let has_ended = |it: &Arc<Download>| lock(&it.status).has_ended;
        let mut all = lock(&self.0);
        all.retain(|it| it.name != name || !has_ended(it));
        if all.iter().any(|it| it.name == name) {
            return None;
        }
        if all.len() >= MAX_LISTED
            && let Some(oldest) = all.iter().position(has_ended)
        {
            all.remove(oldest);
        }
        all.push(Arc::new(Download {
            name,
            status: Mutex::default(),
            is_cancelled: AtomicBool::new(false),
        }));
        all.last().cloned()
    }
}

pub async fn start(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    require_pull(&server)?;
    let name: String = body.require("model")?;
    if name.len() > MAX_NAME_BYTES {
        return Err(ApiError::invalid("model", "no model has so long a name"));
    }
    let permit = task_permit()?;
    if let Some(download) = server.downloads.add(name) {
        tokio::task::spawn_blocking(move || {
            let outcome = pull_model(&server, &download.name, &*download);
            drop(permit);
            let mut status = lock(&download.status);
            status.has_ended = true;
            if let Err(error) = outcome {
                let error = error.with_remedy(server.remedies);
                status.error = error.to_json(Dialect::Ollama)["error"].take();
            }
        });
    }
    Ok(http::json(json!({})))
}

/// Stops a download, or forgets one that has ended. What has arrived stays, for a later one.
pub async fn cancel(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    require_pull(&server)?;
    let name: String = body.require("model")?;
    for download in lock(&server.downloads.0).extract_if(.., |it| it.name == name) {
        download.is_cancelled.store(true, Ordering::Relaxed);
    }
    Ok(http::json(json!({})))
}

impl Progress for Download {
    fn start(&self, _: &str, total_bytes: u64) {
        let mut status = lock(&self.status);
        (status.total, status.completed) = (total_bytes, 0);
    }

    fn advance(&self, bytes: u64) {
        lock(&self.status).completed += bytes;
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    fn notice(&self, text: &str) {
        tracing::info!("{text}");
    }
}
