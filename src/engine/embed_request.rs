//! Checks and tokenizes a request to embed or rank, on the caller's thread.

use std::collections::VecDeque;

use kiln_base::{Cause, Error, Result};
use kiln_text::{EncodeOptions, PairFormat};

use crate::caller::Caller;
use crate::embed::Passage;
use crate::embed_queue::{EmbedLimits, EmbedTask, Embeddings};
use crate::handle::{Engine, check_tokens};
use crate::link::Ticket;
use crate::models::Pooling;
use crate::request::Refusal;
use crate::worker::WorkerMessage;

pub struct EmbedRequest {
    pub inputs: Vec<EmbedInput>,
    /// Whether to L2-normalise each embedding. Scores are never normalised.
    pub normalize: bool,
    /// How to cut an input that is too long, instead of refusing it.
    pub truncate: Option<Truncation>,
    /// Keeps only this many leading dimensions of each embedding, before it is normalised.
    pub dimensions: Option<usize>,
}

/// By default, an input loses its end, and keeps as much as the model can take.
#[derive(Clone, Copy, Default)]
pub struct Truncation {
    /// A lower limit on its tokens.
    pub tokens: Option<usize>,
    pub drops_start: bool,
}

impl EmbedRequest {
    /// The most inputs in a request, which bounds the size of its result.
    pub const MOST_INPUTS: usize = 16_384;
    /// The most numbers in a result that is not pooled.
    const MOST_NUMBERS: usize = 1 << 23;
}

pub enum EmbedInput {
    Text(String),
    Tokens(Vec<u32>),
    /// A query and a document for a reranker, whose result is a row of scores.
    Pair {
        query: String,
        document: String,
    },
}

impl Engine {
    /// Tokenizes on this thread, and calls `done` on the engine's, unless the ticket is dropped.
    pub fn embed(
        &self,
        request: EmbedRequest,
        done: impl FnOnce(Result<Embeddings>) + Send + 'static,
    ) -> Result<Ticket, Refusal> {
        let limits = (self.0.embed_limits)
            .ok_or_else(|| Refusal::Unsupported(Cause::EmbeddingsOff.into()))?;
        let (count, width) = (request.inputs.len(), limits.width);
        let dimensions = request.dimensions.unwrap_or(width);
        if !(1..=width).contains(&dimensions) {
            let fault = format!("dimensions cannot be {dimensions}; use 1 to {width}");
            return Err(Refusal::invalid("dimensions", fault));
        } else if dimensions < width && limits.pooling == Pooling::None {
            let fault = "dimensions needs a model that pools; leave it out";
            return Err(Refusal::invalid("dimensions", fault.into()));
        } else if !(1..=EmbedRequest::MOST_INPUTS).contains(&count) {
            let most = EmbedRequest::MOST_INPUTS;
            let fault = format!("there are {count} inputs; give 1 to {most}");
            return Err(Refusal::invalid("input", fault));
        }
        let (mut slots, _) = self.0.status.slots(&Caller::default(), 1)?;
        let passages = request
            .inputs
            .into_iter()
            .enumerate()
            .map(|(index, input)| {
                let passage = self.passage(input, index, limits, request.truncate)?;
                limits.check(&passage.tokens, index).map(|()| passage)
            });
        let passages = passages.collect::<Result<VecDeque<_>, _>>()?;
        let tokens = passages.iter().map(|passage| passage.tokens.len()).sum();
        let most = EmbedRequest::MOST_NUMBERS / width;
        if limits.pooling == Pooling::None && tokens > most {
            let fault = format!("without pooling, a request has at most {most} tokens; send fewer");
            return Err(Refusal::invalid("input", fault));
        }
        let ticket = Ticket::new(&[]);
        self.order(WorkerMessage::Embed(EmbedTask {
            slot: slots.remove(0),
            cancelled: ticket.cancelled.clone(),
            passages,
            dimensions: Some(dimensions).filter(|&count| count < width),
            normalize: request.normalize && limits.pooling.normalizes(),
            result: Embeddings {
                rows: Vec::new(),
                tokens,
            },
            done: Box::new(done),
        }))?;
        Ok(ticket)
    }

    /// A reranker's score, from its classifier's logits. Qwen3's rerankers answer "yes" or "no", and
    /// only the difference of those two logits means anything.
    pub fn relevance(&self, logits: &[f32]) -> f32 {
        match (logits, crate::models::architecture(self.metadata())) {
            ([yes, no], Ok("qwen3")) => yes - no,
            _ => logits[0],
        }
    }

    fn passage(
        &self,
        input: EmbedInput,
        index: usize,
        limits: EmbedLimits,
        truncate: Option<Truncation>,
    ) -> Result<Passage, Refusal> {
        let options = EncodeOptions {
            add_special: true,
            parse_special: false,
        };
        let (tokenizer, ranks) = (self.tokenizer(), limits.pooling == Pooling::Rank);
        let unsupported = |fault: &str| Err(Refusal::Unsupported(Error::Input(fault.into())));
        let drops_start = truncate.is_some_and(|it| it.drops_start);
        if drops_start && ranks {
            let fault = "a pair starts with its query, so only its end can be cut";
            return Err(Refusal::invalid("truncate", fault.into()));
        }
        // A huge text is refused or cut before it is tokenized.
        let bounded = |mut text: String| match tokenizer.excess(&text, limits.longest) {
            Some(excess) if truncate.is_none() => Err(Refusal::Overflow {
                prompt: excess.tokens,
                pictures: 0,
                context: limits.longest,
                index: Some(index),
            }),
            Some(excess) if drops_start => {
                let end =
                    |len: usize| &text[text.floor_char_boundary(text.len().saturating_sub(len))..];
                let mut len = excess.prefix;
                while len < text.len() && tokenizer.excess(end(len), limits.longest).is_none() {
                    len *= 2;
                }
                Ok(end(len).into())
            }
            excess => {
                text.truncate(excess.map_or(text.len(), |excess| excess.prefix));
                Ok(text)
            }
        };
        let encoded = match input {
            EmbedInput::Tokens(tokens) => Ok((tokens, None)),
            EmbedInput::Text(_) if ranks => {
                return unsupported("this model ranks texts against a query, and cannot embed");
            }
            EmbedInput::Text(text) => {
                (tokenizer.encode(bounded(text)?.as_bytes(), options)).map(|tokens| (tokens, None))
            }
            EmbedInput::Pair { query, document } if ranks => {
                let (query, document) = (bounded(query)?, bounded(document)?);
                PairFormat::of(self.metadata())
                    .and_then(|format| format.encode(tokenizer, &query, &document))
            }
            EmbedInput::Pair { .. } => {
                return unsupported("this model cannot rank; use a reranker");
            }
        };
        let (mut tokens, second_text) = encoded.map_err(Refusal::of("input"))?;
        let most = truncate.map(|it| {
            it.tokens
                .map_or(limits.longest, |most| most.clamp(1, limits.longest))
        });
        if let Some(excess @ 1..) = most.map(|most| tokens.len().saturating_sub(most)) {
            // A BOS stays. So does the last token, since it is a separator or the one that is pooled.
            let last_start = tokens.len() - 1 - excess;
            let start = match drops_start {
                true => usize::from(tokenizer.bos() == Some(tokens[0])).min(last_start),
                false => last_start,
            };
            tokens.drain(start..start + excess);
        }
        Ok(Passage {
            second_text: second_text.filter(|&start| start < tokens.len()),
            tokens,
        })
    }
}

impl EmbedLimits {
    fn check(&self, tokens: &[u32], index: usize) -> Result<(), Refusal> {
        if tokens.len() > self.longest {
            return Err(Refusal::Overflow {
                prompt: tokens.len(),
                pictures: 0,
                context: self.longest,
                index: Some(index),
            });
        }
        let name = format!("input {index}");
        check_tokens(&name, tokens, self.vocabulary).map_err(Refusal::of("input"))
    }
}
