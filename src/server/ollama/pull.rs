//! `/api/pull`, which takes the names that `kiln pull` takes.

use std::cell::RefCell;

use axum::extract::State;
use axum::http::StatusCode;
use kiln_base::progress::Progress;
use kiln_base::{Cause, Remedies};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};

use crate::SharedState;
use crate::http::{self, ApiError, ApiResult, Dialect, JsonBody};
use crate::stream::{Frames, Framing};

/// A download goes on when its client leaves, so their number needs a bound of its own.
static PULLS: Semaphore = Semaphore::const_new(2);

#[derive(Clone)]
enum PullStatus {
    Running(Value),
    Ended(ApiResult<()>),
}

pub async fn pull(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    if !server.allow_pull {
        let setting = server.setting_names.allow_pull;
        let fault =
            format!("this server downloads nothing; use `kiln pull`, or start it with {setting}");
        return Err(ApiError::new(StatusCode::FORBIDDEN, fault));
    }
    let name: String = body
        .get("name")?
        .map_or_else(|| body.require("model"), Ok)?;
    let is_stream = body.get("stream")?.unwrap_or(true);
    let busy = |_| ApiError::unavailable("other models are being pulled; try again later");
    let permit = PULLS.try_acquire().map_err(busy)?;
    // A slow client sees the latest status, and none pile up for it.
    let (sender, mut status) =
        watch::channel(PullStatus::Running(json!({ "status": "pulling manifest" })));
    tokio::task::spawn_blocking(move || {
        let reporter = PullProgress {
            sender,
            task: RefCell::default(),
            remedies: server.remedies,
        };
        // The name is resolved on the hub only, so that it can never mean a local path.
        let outcome = kiln_store::resolve(name.as_ref(), true, &reporter);
        drop(permit);
        let explain = |error| ApiError::from(error).with_remedy(server.remedies);
        reporter
            .sender
            .send_replace(PullStatus::Ended(outcome.map(drop).map_err(explain)));
    });

    if !is_stream {
        let ended = status
            .wait_for(|it| matches!(it, PullStatus::Ended(_)))
            .await
            .map(|it| it.clone());
        return match ended {
            Ok(PullStatus::Ended(outcome)) => {
                outcome.map(|()| http::json(json!({ "status": "success" })))
            }
            _ => Err(ApiError::internal(
                "the download met a bug in Kiln; please report it",
            )),
        };
    }
    status.mark_changed();
    Ok(
        Framing::Ndjson.respond(futures_util::stream::unfold(status, async |mut status| {
            status.changed().await.ok()?;
            let mut out = Frames::default();
            out.line(match status.borrow_and_update().clone() {
                PullStatus::Running(line) => line,
                PullStatus::Ended(Ok(())) => json!({ "status": "success" }),
                PullStatus::Ended(Err(error)) => error.to_json(Dialect::Ollama),
            });
            Some((out, status))
        })),
    )
}

struct PullProgress {
    sender: watch::Sender<PullStatus>,
    /// The current task's name, its total bytes, and its completed bytes.
    task: RefCell<(String, u64, u64)>,
    remedies: Remedies,
}

impl Progress for PullProgress {
    fn start(&self, task: &str, total_bytes: u64) {
        self.task.replace((task.into(), total_bytes, 0));
        self.advance(0);
    }

    fn advance(&self, bytes: u64) {
        let (task, total, done) = &mut *self.task.borrow_mut();
        *done += bytes;
        // Clients keep a bar for each digest.
        let line = json!({ "status": task, "digest": task, "total": total, "completed": done });
        self.sender.send_replace(PullStatus::Running(line));
    }

    fn finish(&self) {}

    fn notice(&self, text: &str) {
        tracing::info!("{text}");
    }

    fn warn(&self, cause: &Cause) {
        tracing::warn!("warning: {}", cause.explain(self.remedies));
    }
}
