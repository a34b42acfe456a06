//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use kiln_engine::{Finish, Stats};

use super::Shared;

type Reading = (&'static str, &'static str, fn(&Stats) -> f64);

/// Each engine's, with its model's name as a label. A name that ends in `_total` is a counter.
#[rustfmt::skip]
const READINGS: &[Reading] = &[
    ("kiln_requests_waiting", "Replies in the queue", |s| s.waiting as f64),
    ("kiln_requests_running", "Replies being computed", |s| s.running as f64),
    ("kiln_kv_pages", "Pages in the pool", |s| s.pages as f64),
    ("kiln_kv_pages_used", "Pages held by running requests", |s| s.pages_used as f64),
    ("kiln_kv_pages_cached", "Pages held by the prefix cache alone", |s| s.pages_cached as f64),
    ("kiln_host_cache_bytes", "Prefixes spilled to host memory", |s| s.host_bytes as f64),
    ("kiln_requests_total", "Replies begun", |s| s.requests as f64),
    ("kiln_requests_cancelled_total", "Replies whose client left", |s| s.cancelled as f64),
    ("kiln_requests_failed_total", "Replies that failed", |s| s.failed as f64),
    ("kiln_preemptions_total", "Replies paused for want of pages", |s| s.preemptions as f64),
    ("kiln_steps_total", "Forward steps", |s| s.steps as f64),
    ("kiln_prompt_tokens_total", "Tokens of prompts", |s| s.prompt_tokens as f64),
    ("kiln_cached_tokens_total", "Of those, found in the cache", |s| s.cached_tokens as f64),
    ("kiln_generated_tokens_total", "Tokens of replies", |s| s.generated_tokens as f64),
    ("kiln_drafted_tokens_total", "Tokens guessed in speculation", |s| s.drafted_tokens as f64),
    ("kiln_accepted_tokens_total", "Of those, the right ones", |s| s.accepted_tokens as f64),
    ("kiln_prefill_seconds_total", "Time spent on prompts", |s| s.prefill_time.as_secs_f64()),
    ("kiln_decode_seconds_total", "Time spent on replies", |s| s.decode_time.as_secs_f64()),
    // Routers and autoscalers know these names.
    ("vllm:num_requests_waiting", "Replies in the queue", |s| s.waiting as f64),
    ("vllm:num_requests_running", "Replies being computed", |s| s.running as f64),
    ("vllm:kv_cache_usage_perc", "The share of pages in use, from 0 to 1",
        |s| s.pages_used as f64 / s.pages.max(1) as f64),
];

/// The upper bounds of a histogram, in seconds.
const BUCKETS: [f64; 16] = [
    0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0,
];

#[derive(Default)]
pub struct Metrics(Mutex<Tallies>);

/// Keyed by their labels.
#[derive(Default)]
struct Tallies {
    responses: BTreeMap<String, u64>,
    first_token: BTreeMap<String, Histogram>,
    per_token: BTreeMap<String, Histogram>,
}

#[derive(Default)]
struct Histogram {
    at_most: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    fn add(&mut self, seconds: f64) {
        for (count, bound) in self.at_most.iter_mut().zip(BUCKETS) {
            *count += u64::from(seconds <= bound);
        }
        (self.count, self.sum) = (self.count + 1, self.sum + seconds);
    }
}

impl Metrics {
    fn tallies(&self) -> MutexGuard<'_, Tallies> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count_response(&self, route: &str, status: StatusCode) {
        let labels = format!(
            "{},{}",
            label("route", route),
            label("status", status.as_str())
        );
        *self.tallies().responses.entry(labels).or_default() += 1;
    }

    pub fn time_first_token(&self, model: &str, time: Duration) {
        let histograms = &mut self.tallies().first_token;
        histograms
            .entry(label("model_name", model))
            .or_default()
            .add(time.as_secs_f64());
    }

    pub fn time_reply(&self, model: &str, finish: &Finish) {
        if let steps @ 1.. = finish.usage.generated.saturating_sub(1) {
            let seconds = finish.timings.decode.as_secs_f64() / steps as f64;
            self.tallies()
                .per_token
                .entry(label("model_name", model))
                .or_default()
                .add(seconds);
        }
    }

    fn render(&self, engines: &[(String, Stats)]) -> String {
        let (mut out, tallies) = (Exposition::default(), self.tallies());
        for (name, help, read) in READINGS {
            out.family(
                name,
                if name.ends_with("_total") {
                    "counter"
                } else {
                    "gauge"
                },
                help,
            );
            for (model, stats) in engines {
                out.sample(name, &label("model_name", model), read(stats));
            }
        }
        let name = "kiln_http_responses_total";
        out.family(name, "counter", "HTTP responses");
        for (labels, count) in &tallies.responses {
            out.sample(name, labels, count);
        }
        let help = "From a request to its first token";
        out.histograms(
            "kiln_time_to_first_token_seconds",
            help,
            &tallies.first_token,
        );
        let help = "The mean time between a reply's tokens";
        out.histograms("kiln_time_per_token_seconds", help, &tallies.per_token);
        out.0
    }
}

fn label(name: &str, value: &str) -> String {
    let value = value
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP {name} {help}.\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = writeln!(self.0, "{name}{{{labels}}} {value}");
    }

    fn histograms(&mut self, name: &str, help: &str, all: &BTreeMap<String, Histogram>) {
        self.family(name, "histogram", help);
        for (labels, histogram) in all {
            let bounds = BUCKETS.iter().map(f64::to_string).zip(histogram.at_most);
            for (bound, count) in bounds.chain([("+Inf".into(), histogram.count)]) {
                self.sample(
                    &format!("{name}_bucket"),
                    &format!("{labels},le=\"{bound}\""),
                    count,
                );
            }
            self.sample(&format!("{name}_sum"), labels, histogram.sum);
            self.sample(&format!("{name}_count"), labels, histogram.count);
        }
    }
}

pub fn routes() -> Router<Shared> {
    let scrape = async |State(server): State<Shared>| {
        let engines = server
            .models
            .each_loaded(|it| (it.name().to_owned(), it.engine().stats()));
        let kind = "text/plain; version=0.0.4; charset=utf-8";
        (
            [(header::CONTENT_TYPE, kind)],
            server.metrics.render(&engines),
        )
    };
    Router::new().route("/metrics", get(scrape))
}
