//! Streams a reply as it is generated, in server-sent events or newline-delimited JSON.

use std::convert::Infallible;
use std::fmt::Write;

use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};
use futures_util::Stream;
use kiln_engine::Event;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::generation::Generation;
use crate::http::ApiError;

#[derive(Clone, Copy)]
pub enum Framing {
    ServerSentEvents,
    Ndjson,
}

/// Encodes a generation's events in the streaming format of one API.
pub trait StreamEncoder: Send + 'static {
    const FRAMING: Framing = Framing::ServerSentEvents;

    fn start(&mut self, _out: &mut Frames) {}

    fn event(&mut self, event: Event, out: &mut Frames);

    /// Tells the client, and any proxy, that a request that is queued or in prefill is alive.
    fn ping(&mut self, out: &mut Frames) {
        out.0 += ": ping\n\n";
    }

    fn end(&mut self, _out: &mut Frames) {}

    /// Called in place of `end`. The HTTP status has been sent, so the error goes in the stream.
    fn fail(&mut self, error: ApiError, out: &mut Frames);
}

#[derive(Default)]
pub struct Frames(String);

impl Frames {
    pub fn data(&mut self, data: impl std::fmt::Display) {
        let _ = write!(self.0, "data: {data}\n\n");
    }

    /// Writes a server-sent event that is named after its `type` field.
    pub fn typed(&mut self, data: Value) {
        let _ = writeln!(
            self.0,
            "event: {}",
            data["type"].as_str().unwrap_or_default()
        );
        self.data(data);
    }

    pub fn line(&mut self, data: Value) {
        let _ = writeln!(self.0, "{data}");
    }
}

impl Framing {
    pub fn respond(self, frames: impl Stream<Item = Frames> + Send + 'static) -> Response {
        let kind = match self {
            Self::ServerSentEvents => "text/event-stream; charset=utf-8",
            Self::Ndjson => "application/x-ndjson",
        };
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CACHE_CONTROL, "no-cache"),
            // nginx would otherwise buffer the stream.
            (HeaderName::from_static("x-accel-buffering"), "no"),
        ];
        let chunks = futures_util::StreamExt::map(frames, |frames| Ok::<_, Infallible>(frames.0));
        (headers, axum::body::Body::from_stream(chunks)).into_response()
    }
}

/// The body owns the generation, so a client that leaves cancels it.
pub fn respond<E: StreamEncoder>(generation: Generation, mut encoder: E) -> Response {
    let mut first = Frames::default();
    encoder.start(&mut first);
    let state = Some((generation, encoder, first));
    E::FRAMING.respond(futures_util::stream::unfold(state, async |state| {
        let (mut generation, mut encoder, mut out) = state?;
        let ping_at = Instant::now() + generation.ping_interval();
        while out.0.is_empty() {
            match timeout_at(ping_at, generation.next()).await {
                Err(_) => encoder.ping(&mut out),
                Ok(Ok(Some(event))) => encoder.event(event, &mut out),
                Ok(Ok(None)) => {
                    encoder.end(&mut out);
                    return Some((out, None));
                }
                Ok(Err(error)) => {
                    encoder.fail(error, &mut out);
                    return Some((out, None));
                }
            }
        }
        Some((out, Some((generation, encoder, Frames::default()))))
    }))
}
