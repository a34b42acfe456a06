//! The async side of a generation: submits requests to the engine and receives their events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kiln_engine::{Caller, Engine, Event, Finish, Overflow, Request, Ticket};
use kiln_text::Tokenizer;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::completion::{Completion, Completions, decode_speed, renumber};
use super::http::{ApiError, ApiResult};
use super::models::Lease;
use super::{SharedState, blocking, lock, logprobs};

/// With context shifting and no token limit, a reply ends after this many contexts, as in Ollama.
const MAX_CONTEXTS: usize = 10;

/// The work of one HTTP request, however many prompts and choices that has. Choices are numbered
/// consecutively, prompt by prompt. Dropping it cancels the work.
pub struct Generation {
    /// The channel is unbounded because the engine cannot wait for a slow client. Instead it pauses
    /// the replies of a `caller` that has too much left to read.
    events: UnboundedReceiver<Event>,
    caller: Caller,
    tickets: Vec<Ticket>,
    choices: usize,
    unfinished: usize,
    logprobs: logprobs::Tally,
    arrived: Instant,
    has_output: bool,
    server: SharedState,
    pub model: Lease,
}

impl Generation {
    pub async fn start(server: &SharedState, model: Lease, request: Request) -> ApiResult<Self> {
        Ok(Self::start_with(server, model, |_| Ok((vec![request], ())))
            .await?
            .0)
    }

    /// `build` may block, because it runs on the thread that goes on to tokenize. What it
    /// gives beside the requests is passed back.
    pub async fn start_with<T: Send + 'static>(
        server: &SharedState,
        model: Lease,
        build: impl FnOnce(&Engine) -> ApiResult<(Vec<Request>, T)> + Send + 'static,
    ) -> ApiResult<(Self, T)> {
        let (server, arrived) = (server.clone(), Instant::now());
        let submit = move || {
            let (sender, events) = unbounded_channel();
            let (mut tickets, mut choices) = (Vec::new(), 0);
            let (caller, mut logprobs) = (Caller::metered(), logprobs::Tally::default());
            let (requests, beside) = build(model.engine())?;
            for mut request in requests {
                request.caller = Some(caller.clone());
                complete_scales(&server, model.engine(), &mut request);
                logprobs.expect(model.engine(), &request);
                limit_shifting(model.engine(), &mut request);
                let (sender, first) = (sender.clone(), choices);
                choices += request.choices.max(1);
                let sink = move |event| drop(sender.send(renumber(event, first)));
                tickets.push(model.engine().generate(request, sink)?);
            }
            let generation = Self {
                events,
                caller,
                tickets,
                choices,
                unfinished: choices,
                logprobs,
                arrived,
                has_output: false,
                server,
                model,
            };
            Ok((generation, beside))
        };
        blocking(submit).await?
    }

    pub fn prompt_tokens(&self) -> usize {
        self.tickets.iter().map(|ticket| ticket.prompt.len()).sum()
    }

    /// The tokens of the first prompt.
    pub fn prompt(&self) -> &[u32] {
        self.tickets.first().map_or(&[], |ticket| &ticket.prompt)
    }

    pub fn choices(&self) -> usize {
        self.choices
    }

    pub fn tokenizer(&self) -> Arc<Tokenizer> {
        self.model.engine().tokenizer().clone()
    }

    pub fn ping_interval(&self) -> Duration {
        self.server.ping_interval
    }

    /// Returns `None` once every choice has finished. The future is cancel safe.
    pub async fn next(&mut self) -> ApiResult<Option<Event>> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let error = match self.events.recv().await {
            Some(Event::Failed(error)) => ApiError::from(error).with_remedy(self.server.remedies),
            None => ApiError::internal("the engine stopped before the reply was done"),
            Some(event) => {
                self.caller.consume(&event);
                self.record(&event);
                return Ok(Some(event));
            }
        };
        self.unfinished = 0;
        error.log(format_args!("{}: a request failed", self.model.name()));
        Err(error)
    }

    /// Like `next`, but limits the log-probabilities that a reply which is not streamed
    /// accumulates.
    async fn next_buffered(&mut self) -> ApiResult<Option<Event>> {
        let event = self.next().await?;
        if let Some(event) = &event {
            (self.logprobs.count(event)).inspect_err(|_| self.unfinished = 0)?;
        }
        Ok(event)
    }

    fn record(&mut self, event: &Event) {
        let (metrics, model) = (&self.server.metrics, self.model.name());
        if matches!(event, Event::Output { .. } | Event::Finished { .. }) && !self.has_output {
            self.has_output = true;
            metrics.time_first_token(model, self.arrived.elapsed());
        }
        if let Event::Queued { ahead: ahead @ 1.. } = event {
            tracing::info!("{model}: a request waits behind {ahead}");
        } else if let Event::Finished { finish, .. } = event {
            self.unfinished -= 1;
            let Finish { usage, timings, .. } = finish;
            let (wait, speed) = (timings.queued + timings.prefill, decode_speed(finish));
            metrics.time_reply(model, finish);
            if usage.dropped > 0 {
                tracing::warn!(
                    "{model}: {} tokens were dropped to fit the context",
                    usage.dropped
                );
            }
            tracing::info!(
                "{model}: {} prompt tokens ({} cached) in {wait:.2?}, {} generated at {speed:.1}/s",
                usage.prompt,
                usage.cached,
                usage.generated
            );
        }
    }

    /// Waits for every choice.
    pub async fn complete(&mut self) -> ApiResult<Vec<Completion>> {
        let mut all = Completions::new(self.choices);
        self.for_each(|event| all.absorb(event)).await?;
        Ok(all.finish())
    }

    /// Passes on every event, for an API whose full reply is the final state of its stream.
    pub async fn for_each(&mut self, mut take: impl FnMut(Event)) -> ApiResult<()> {
        while let Some(event) = self.next_buffered().await? {
            take(event);
        }
        Ok(())
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if self.unfinished > 0 {
            tracing::info!(
                "{}: the client left, so its request was cancelled",
                self.model.name()
            );
        }
    }
}

/// As in llama.cpp, a request that lists some adapters turns the others off, and one that lists none
/// gets the server's scales.
fn complete_scales(server: &SharedState, engine: &Engine, request: &mut Request) {
    let count = engine.info().adapters.len();
    let scales = request.adapter_scales.take();
    request.adapter_scales =
        (scales.or_else(|| lock(&server.adapter_scales).clone())).map(|scales| {
            let missing = std::iter::repeat_n(0.0, count.saturating_sub(scales.len()));
            scales.iter().copied().chain(missing).collect()
        });
}

/// Gives a token limit to a reply that shifts its context, because a full context does not end it
/// and the model may never do so.
fn limit_shifting(engine: &Engine, request: &mut Request) {
    let defaults = engine.defaults();
    if let Overflow::Shift { .. } = request.overflow.unwrap_or(defaults.overflow) {
        let limit = request.max_tokens.or(defaults.max_tokens);
        let limit = limit.filter(|&count| count < usize::MAX);
        request.max_tokens = limit.or(Some(MAX_CONTEXTS * engine.context_for(request)));
    }
}
