//! A reply while it is being generated.

use std::collections::VecDeque;
use std::fmt;
use std::iter::FusedIterator;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kiln_engine::{Engine, Reason};
use kiln_text::sample::Probabilities;

use super::{Error, Finish, Logprobs, Reply, ToolCall};

/// A reply that is being written. Each call of `next` waits for its next piece.
///
/// The model writes on whether or not the stream is read. Dropping the stream cancels the reply.
#[must_use = "dropping a stream cancels its reply"]
pub struct Stream {
    events: kiln_engine::Stream,
    /// Dropped after `events`, so that the last stream can outlive every other handle.
    _engine: Engine,
    unread: VecDeque<Event>,
    message: kiln_text::Message,
    tokens: Vec<u32>,
    logprobs: Vec<Logprobs>,
    end: Option<Result<kiln_engine::Finish, Error>>,
}

/// The next piece of a reply: one token's text, or more where some had to be held back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A piece of the answer.
    Text(String),
    /// A piece of what a reasoning model thinks before it answers.
    Reasoning(String),
}

/// Stops a [`Stream`] from any thread.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<AtomicBool>);

impl Stream {
    pub(super) fn new(engine: Engine, events: kiln_engine::Stream) -> Self {
        Self {
            events,
            _engine: engine,
            unread: VecDeque::new(),
            message: kiln_text::Message::default(),
            tokens: Vec::new(),
            logprobs: Vec::new(),
            end: None,
        }
    }

    /// A handle that stops this reply, even while another thread waits for it.
    ///
    /// ```
    /// use kiln::{Finish, Model, Request};
    ///
    /// # let path = "tests/data/zoo/llama.gguf";
    /// let model = Model::builder(path).context(32_768).load()?;
    /// let stream = model.generate(Request::text("Once").sampler("ignore_eos", true))?;
    /// let canceller = stream.canceller();
    /// std::thread::spawn(move || canceller.cancel());
    /// assert_eq!(stream.finish()?.finish, Finish::Cancelled);
    /// # Ok::<_, kiln::Error>(())
    /// ```
    pub fn canceller(&self) -> Canceller {
        Canceller(self.events.ticket.flag())
    }

    /// Waits for the end, and returns the whole reply, with the pieces that were already read.
    pub fn finish(mut self) -> Result<Reply, Error> {
        let end = loop {
            match self.end.take() {
                Some(end) => break end?,
                None => self.receive(),
            }
        };
        let call = |kiln_text::ToolCall {
                        id,
                        name,
                        arguments,
                    }| ToolCall {
            id,
            name,
            arguments,
        };
        Ok(Reply {
            text: self.message.content,
            reasoning: self.message.reasoning_content.unwrap_or_default(),
            tool_calls: self.message.tool_calls.into_iter().map(call).collect(),
            finish: match end.reason {
                Reason::EndOfTurn | Reason::ToolCalls => Finish::Complete,
                Reason::StopString(_) => Finish::Stop,
                Reason::Limit => Finish::MaxTokens,
                Reason::ContextFull => Finish::ContextFull,
                Reason::Cancelled => Finish::Cancelled,
            },
            tokens: self.tokens,
            logprobs: self.logprobs,
            prompt_tokens: end.usage.prompt,
            cached_tokens: end.usage.cached,
        })
    }

    fn receive(&mut self) {
        match self.events.next().expect("the engine ends every request") {
            kiln_engine::Event::Output {
                parts,
                tokens,
                logprobs,
                ..
            } => {
                self.tokens.extend(tokens);
                let public = |Probabilities { logprob, top }| Logprobs { logprob, top };
                self.logprobs.extend(logprobs.into_iter().map(public));
                for part in parts {
                    self.message.absorb(&part);
                    self.unread.extend(match part {
                        kiln_text::Event::Text(text) => Some(Event::Text(text)),
                        kiln_text::Event::Reasoning(text) => Some(Event::Reasoning(text)),
                        kiln_text::Event::Call { .. } | kiln_text::Event::Arguments { .. } => None,
                    });
                }
            }
            kiln_engine::Event::Finished { finish, .. } => self.end = Some(Ok(finish)),
            kiln_engine::Event::Failed(cause) => self.end = Some(Err(Error::of(cause))),
            kiln_engine::Event::Queued { .. }
            | kiln_engine::Event::Prefill { .. }
            | kiln_engine::Event::Scored { .. } => {}
        }
    }
}

/// An error is the last item.
impl Iterator for Stream {
    type Item = Result<Event, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.unread.is_empty() && self.end.is_none() {
            self.receive();
            if let Some(Err(error)) = &self.end {
                return Some(Err(error.clone()));
            }
        }
        self.unread.pop_front().map(Ok)
    }
}

impl FusedIterator for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}

impl Canceller {
    /// The reply ends after the step in progress, as [`Finish::Cancelled`], unless it is over.
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }
}
