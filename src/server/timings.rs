//! Timings and progress as llama.cpp reports them, in its own API and in OpenAI's.

use std::time::{Duration, Instant};

use kiln_engine::{Event, Timings, Usage};
use serde_json::{Value, json};

use crate::generation::per_second;
use crate::http::{ApiResult, JsonBody};

pub fn to_json(usage: &Usage, timings: &Timings) -> Value {
    let milliseconds =
        |time: Duration, count: usize| 1e3 * time.as_secs_f64() / count.max(1) as f64;
    // The first token comes from prefill, so it is not a decode step.
    let (read, steps) = (
        usage.prompt - usage.cached,
        usage.generated.saturating_sub(1),
    );
    let mut report = json!({
        "cache_n": usage.cached,
        "prompt_n": read,
        "prompt_ms": milliseconds(timings.prefill, 1),
        "prompt_per_token_ms": milliseconds(timings.prefill, read),
        "prompt_per_second": per_second(read, timings.prefill),
        "predicted_n": usage.generated,
        "predicted_ms": milliseconds(timings.decode, 1),
        "predicted_per_token_ms": milliseconds(timings.decode, steps),
        "predicted_per_second": per_second(steps, timings.decode),
    });
    if usage.drafted > 0 {
        (report["draft_n"], report["draft_n_accepted"]) =
            (usage.drafted.into(), usage.accepted.into());
    }
    report
}

/// The prefill progress and per-token timings of a stream's first choice, if they were asked for.
pub struct StreamReports {
    has_progress: bool,
    has_timings: bool,
    usage: Usage,
    started: Instant,
    first_token: Option<Instant>,
}

impl StreamReports {
    pub fn new(body: &JsonBody) -> ApiResult<Self> {
        Ok(Self {
            has_progress: body.flag("return_progress")?,
            has_timings: body.flag("timings_per_token")?,
            usage: Usage::default(),
            started: Instant::now(),
            first_token: None,
        })
    }

    /// Returns the name and value of the field to add to the chunk that `event` produces.
    pub fn follow(&mut self, event: &Event) -> Option<(&'static str, Value)> {
        match *event {
            Event::Prefill {
                choice: 0,
                done,
                cached,
                total,
            } => {
                (self.usage.prompt, self.usage.cached) = (total, cached);
                let time = self.started.elapsed().as_millis() as u64;
                let progress =
                    json!({ "total": total, "cache": cached, "processed": done, "time_ms": time });
                self.has_progress.then_some(("prompt_progress", progress))
            }
            Event::Output {
                choice: 0,
                ref tokens,
                ..
            } if self.has_timings => {
                let first = *self.first_token.get_or_insert_with(Instant::now);
                self.usage.generated += tokens.len();
                let so_far = Timings {
                    prefill: first - self.started,
                    decode: first.elapsed(),
                    ..Timings::default()
                };
                Some(("timings", to_json(&self.usage, &so_far)))
            }
            _ => None,
        }
    }
}
