//! Turns one request's events into OpenAI's chunks or its whole reply, as the server does.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use kiln_base::lock;
use kiln_engine::{Engine, Event, Ticket};
use kiln_wire::completion::{Completions, renumber};
use kiln_wire::logprobs::Tally;
use kiln_wire::openai::{ChoiceFormat, ChunkEncoder, Endpoint};
use kiln_wire::{ApiResult, Body, Frames, StreamEncoder, fields};

use crate::host;

/// Dropping it cancels the work.
pub struct RunningReply {
    _tickets: Vec<Ticket>,
    has_ended: Arc<AtomicBool>,
}

/// Receives the events inside the engine's step, so a token is sent while the GPU computes the next.
struct Sink<C> {
    id: u32,
    encoder: ChunkEncoder<C>,
    /// What has been gathered, unless the reply is streamed.
    whole: Option<(Completions, Tally)>,
    unfinished: usize,
    has_ended: Arc<AtomicBool>,
}

pub fn start<E: Endpoint>(
    id: u32,
    json: String,
    engine: &Engine,
    model: &str,
) -> ApiResult<RunningReply> {
    let remedy = "give it to `load`, as `chatTemplate`".into();
    let body = Body::new(json.into(), remedy, |_| Ok(()))?.into_object()?;
    let (endpoint, options) = E::parse(&body)?;
    let (requests, format) = endpoint.prepare(engine)?;
    let (choices, mut tally) = (requests.iter().map(|it| it.choices).sum(), Tally::default());
    requests.iter().for_each(|it| tally.expect(engine, it));
    let encoder = ChunkEncoder::new(format, choices, options, model);
    let has_ended = Arc::<AtomicBool>::default();
    let sink = Arc::new(Mutex::new(Sink {
        id,
        whole: (!encoder.is_stream()).then(|| (Completions::new(choices), tally)),
        encoder,
        unfinished: choices,
        has_ended: has_ended.clone(),
    }));
    let (mut tickets, mut first) = (Vec::new(), 0);
    for request in requests {
        let (sink, count) = (sink.clone(), request.choices);
        let ticket = engine.generate(request, move |event| {
            lock(&sink).take(renumber(event, first))
        });
        tickets.push(ticket.map_err(|refusal| fields::name_grammar(&body, refusal.into()))?);
        first += count;
    }
    let mut sink = lock(&sink);
    if sink.whole.is_none() {
        host::send(id, "started", "null");
        sink.stream(StreamEncoder::start);
    }
    Ok(RunningReply {
        _tickets: tickets,
        has_ended,
    })
}

impl RunningReply {
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }
}

impl<C: ChoiceFormat> Sink<C> {
    fn take(&mut self, event: Event) {
        if !self.has_ended.load(Relaxed)
            && let Err(error) = self.try_take(event)
        {
            self.has_ended.store(true, Relaxed);
            host::refuse(self.id, error);
        }
    }

    fn try_take(&mut self, event: Event) -> ApiResult<()> {
        self.unfinished -= usize::from(matches!(event, Event::Finished { .. }));
        match (event, &mut self.whole) {
            (Event::Failed(error), _) => {
                self.has_ended.store(true, Relaxed);
                host::fail(self.id, &error);
                return Ok(());
            }
            (event, Some((completions, tally))) => {
                tally.count(&event)?;
                completions.absorb(event);
            }
            (event, None) => self.stream(|encoder, out| encoder.event(event, out)),
        }
        if self.unfinished == 0 {
            self.has_ended.store(true, Relaxed);
            match self.whole.take() {
                Some((all, _)) => host::send(self.id, "done", self.encoder.whole(&all.finish())),
                None => {
                    self.stream(StreamEncoder::end);
                    host::send(self.id, "done", "null");
                }
            }
        }
        Ok(())
    }

    fn stream(&mut self, encode: impl FnOnce(&mut ChunkEncoder<C>, &mut Frames)) {
        let mut frames = Frames::default();
        encode(&mut self.encoder, &mut frames);
        Frames::events(&frames.0).for_each(|chunk| host::send(self.id, "chunk", chunk));
    }
}
