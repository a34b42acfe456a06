//! Timings and progress as llama.cpp reports them, in its own API and in OpenAI's.

use kiln_base::time::{Duration, Instant};
use kiln_engine::{Event, Timings, Usage};
use serde_json::{Value, json};

use crate::completion::per_second;
use crate::{ApiResult, Body};

pub fn to_json(usage: &Usage, timings: &Timings) -> Value {
    let milliseconds = |time: Duration, count: usize| match count {
        0 => 0.0,
        _ => 1e3 * time.as_secs_f64() / count as f64,
    };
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
    started: Option<Instant>,
    first_token: Option<Instant>,
}

impl StreamReports {
    pub fn new(body: &Body) -> ApiResult<Self> {
        Ok(Self {
            has_progress: body.flag("return_progress")?,
            has_timings: body.flag("timings_per_token")?,
            usage: Usage::default(),
            started: None,
            first_token: None,
        })
    }

    /// Returns the names and values of the fields to add to the chunk that `event` produces.
    pub fn follow(&mut self, event: &Event) -> Vec<(&'static str, Value)> {
        let (now, mut fields) = (Instant::now(), Vec::new());
        match *event {
            Event::Prefill {
                choice: 0,
                done,
                cached,
                total,
            } => {
                (self.usage.prompt, self.usage.cached) = (done, cached);
                let time = (now - *self.started.get_or_insert(now)).as_millis() as u64;
                if !self.has_progress {
                    return fields;
                }
                let progress =
                    json!({ "total": total, "cache": cached, "processed": done, "time_ms": time });
                fields.push(("prompt_progress", progress));
            }
            Event::Output {
                choice: 0,
                ref tokens,
                ..
            } => {
                self.first_token.get_or_insert(now);
                self.usage.generated += tokens.len();
            }
            _ => return fields,
        }
        if self.has_timings {
            let first_token = self.first_token.unwrap_or(now);
            let so_far = Timings {
                prefill: first_token - self.started.unwrap_or(now),
                decode: now - first_token,
                ..Timings::default()
            };
            fields.push(("timings", to_json(&self.usage, &so_far)));
        }
        fields
    }
}
