//! The frames of a streamed reply: server-sent events, or newline-delimited JSON.

use std::fmt::Write;

use kiln_engine::Event;
use serde_json::Value;

use crate::ApiError;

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
pub struct Frames(pub String);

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

    /// The JSON of each server-sent event in `text`.
    pub fn events(text: &str) -> impl Iterator<Item = &str> {
        let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|&data| data != "[DONE]")
    }

    pub fn line(&mut self, data: Value) {
        let _ = writeln!(self.0, "{data}");
    }
}
