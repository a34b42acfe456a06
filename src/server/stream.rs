//! Streams a reply as it is generated, in server-sent events or newline-delimited JSON.

use std::convert::Infallible;

use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};
use futures_util::Stream;
pub use kiln_wire::{Frames, Framing, StreamEncoder};
use tokio::time::{Instant, timeout_at};

use crate::generation::Generation;

pub fn of_frames(
    framing: Framing,
    frames: impl Stream<Item = Frames> + Send + 'static,
) -> Response {
    let kind = match framing {
        Framing::ServerSentEvents => "text/event-stream; charset=utf-8",
        Framing::Ndjson => "application/x-ndjson",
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

/// The body owns the generation, so a client that leaves cancels it.
pub fn respond<E: StreamEncoder>(generation: Generation, mut encoder: E) -> Response {
    let mut first = Frames::default();
    encoder.start(&mut first);
    let state = Some((generation, encoder, first));
    of_frames(
        E::FRAMING,
        futures_util::stream::unfold(state, async |state| {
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
        }),
    )
}
