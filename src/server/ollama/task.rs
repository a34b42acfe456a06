//! Slow work on the store, whose progress is streamed to the client.

use std::cell::RefCell;

use kiln_base::progress::Progress;
use kiln_base::{Cause, Remedies};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::http::{self, ApiError, ApiResult, Dialect};
use crate::stream::{self, Frames, Framing};

/// A task goes on when its client leaves, so their number needs a bound of its own.
static TASKS: Semaphore = Semaphore::const_new(4);

pub fn task_permit() -> ApiResult<SemaphorePermit<'static>> {
    let busy =
        |_| ApiError::unavailable("other models are being pulled or created; try again later");
    TASKS.try_acquire().map_err(busy)
}

#[derive(Clone)]
enum TaskStatus {
    Running(Value),
    Ended(ApiResult<()>),
}

/// Runs `work` on a blocking thread. `first_status` is shown until it reports any progress.
pub async fn run(
    first_status: &str,
    is_stream: bool,
    remedies: Remedies,
    work: impl FnOnce(&dyn Progress) -> ApiResult<()> + Send + 'static,
) -> ApiResult {
    let permit = task_permit()?;
    // A slow client sees the latest status, and none pile up for it.
    let (sender, mut status) =
        watch::channel(TaskStatus::Running(json!({ "status": first_status })));
    tokio::task::spawn_blocking(move || {
        let reporter = TaskProgress {
            sender,
            task: RefCell::default(),
            remedies,
        };
        let outcome = work(&reporter).map_err(|error| error.with_remedy(remedies));
        drop(permit);
        reporter.sender.send_replace(TaskStatus::Ended(outcome));
    });

    if !is_stream {
        let ended = status
            .wait_for(|it| matches!(it, TaskStatus::Ended(_)))
            .await
            .map(|it| it.clone());
        return match ended {
            Ok(TaskStatus::Ended(outcome)) => {
                outcome.map(|()| http::json(json!({ "status": "success" })))
            }
            _ => Err(ApiError::internal(
                "the request met a bug in Kiln; please report it",
            )),
        };
    }
    status.mark_changed();
    Ok(stream::of_frames(
        Framing::Ndjson,
        futures_util::stream::unfold(status, async |mut status| {
            status.changed().await.ok()?;
            let mut out = Frames::default();
            out.line(match status.borrow_and_update().clone() {
                TaskStatus::Running(line) => line,
                TaskStatus::Ended(Ok(())) => json!({ "status": "success" }),
                TaskStatus::Ended(Err(error)) => error.to_json(Dialect::Ollama),
            });
            Some((out, status))
        }),
    ))
}

struct TaskProgress {
    sender: watch::Sender<TaskStatus>,
    /// The current task's name, its total bytes, and its completed bytes.
    task: RefCell<(String, u64, u64)>,
    remedies: Remedies,
}

impl Progress for TaskProgress {
    fn start(&self, task: &str, total_bytes: u64) {
        self.task.replace((task.into(), total_bytes, 0));
        self.advance(0);
    }

    fn advance(&self, bytes: u64) {
        let (task, total, done) = &mut *self.task.borrow_mut();
        *done += bytes;
        // Clients keep a bar for each digest.
        let line = json!({ "status": task, "digest": task, "total": total, "completed": done });
        self.sender.send_replace(TaskStatus::Running(line));
    }

    fn finish(&self) {}

    fn notice(&self, text: &str) {
        tracing::info!("{text}");
    }

    fn warn(&self, cause: &Cause) {
        tracing::warn!("warning: {}", cause.explain(self.remedies));
    }
}
