//! From a request's prompt to tokens that fit the context.

use std::sync::Arc;

use kiln_base::Error;
use kiln_text::{
    ChatTemplate, Conversation, EncodeOptions, Grammar, Message, Part, Prepared, Reply, Tokenizer,
    sample,
};
use serde_json::{Map, Value};

use super::media::{MediaReader, PromptMedia, Reading};
use super::prefix_cache::common_prefix;
use super::request::{Overflow, Prompt, Refusal};

/// A prompt that is yet to be cut down may have this many rows of media, which bounds its memory.
const MAX_UNFITTED_ROWS: usize = 1 << 22;
/// Media that pass the context by no more than this are laid out, so that the refusal has the true length.
const COUNTED_EXCESS: usize = 1 << 14;

pub struct Prompter {
    pub tokenizer: Arc<Tokenizer>,
    /// A model whose template is missing or broken can still continue a text.
    pub template: Result<ChatTemplate, Error>,
    pub defaults: Defaults,
    pub media: MediaReader,
}

/// The settings that a request gets where it leaves them unset.
#[derive(Clone, Default)]
pub struct Defaults {
    pub sampling: sample::Settings,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// The stop strings that are stored with the model. As in Ollama, a request's own replace them.
    pub stored_stop: Vec<String>,
    pub system: Option<String>,
    /// The turns that every conversation begins with.
    pub messages: Vec<Message>,
    /// The tokens to keep, for a request that asks for a context shift and does not say.
    pub keep: usize,
    pub overflow: Overflow,
    pub grammar: Option<Grammar>,
    /// The variables for the chat template.
    pub arguments: Map<String, Value>,
    pub raw_reasoning: bool,
    /// If set, no request uses the prefix cache.
    pub no_cache: bool,
    pub reasoning_budget: Option<usize>,
    pub reasoning_budget_message: Option<String>,
}

/// The lengths at which later prompts are likely to part from a conversation's.
#[derive(Clone, Copy)]
pub struct Landmarks {
    /// The system message and the tools end here.
    pub preamble: usize,
    /// The length of the prompt that ended with the user's last message, and how much of that prompt
    /// this one still has.
    pub user_turn: (usize, usize),
}

/// How a context shift makes room in a full context.
#[derive(Clone, Copy)]
pub struct Shift {
    /// The number of tokens at the start that are never dropped.
    pub keep: usize,
    /// The tokens after those are dropped this many at a time.
    pub stride: usize,
}

/// A prompt that is ready to run.
pub struct Fitted {
    pub prepared: Prepared,
    pub media: PromptMedia,
    pub shift: Option<Shift>,
    /// The number of its tokens that were dropped to fit the context.
    pub dropped: usize,
}

impl Prompter {
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>, Refusal> {
        Ok(self.prepare(prompt, None, None)?.0.tokens)
    }

    /// A prompt that has far more than `limit` tokens is refused before all of it is tokenized.
    pub(super) fn prepare(
        &self,
        prompt: &Prompt,
        grammar: Option<&Grammar>,
        limit: Option<usize>,
    ) -> Result<(Prepared, PromptMedia), Refusal> {
        let reading = self.reading(limit);
        let check_size = |text| limit.map_or(Ok(()), |limit| self.check_size(text, limit));
        let tokens = match prompt {
            Prompt::Chat(conversation) => {
                let conversation = Conversation {
                    token_limit: limit,
                    ..conversation.clone()
                };
                return self.render(conversation, grammar);
            }
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::Parts(parts) => {
                for part in parts {
                    if let Part::Markup(text) | Part::Text(text) = part {
                        check_size(text)?;
                    }
                }
                (self.tokenizer.encode_parts(parts, &reading)).map_err(Refusal::of("prompt"))?
            }
            Prompt::Text(text) => {
                check_size(text)?;
                let options = EncodeOptions {
                    add_special: true,
                    parse_special: true,
                };
                (self.tokenizer.encode(text.as_bytes(), options)).map_err(Refusal::of("prompt"))?
            }
        };
        let media = reading.finish(&tokens);
        let prepared = Prepared {
            tokens,
            text: String::new(),
            grammar: grammar.cloned(),
            reply: Reply::plain(&self.tokenizer),
        };
        Ok((prepared, media))
    }

    fn reading(&self, limit: Option<usize>) -> Reading<'_> {
        (self.media).reading(limit.map_or(MAX_UNFITTED_ROWS, |limit| limit + COUNTED_EXCESS))
    }

    pub(super) fn check_size(&self, text: &str, context: usize) -> Result<(), Refusal> {
        self.tokenizer
            .excess(text, context)
            .map_or(Ok(()), |excess| {
                Err(Refusal::Overflow {
                    prompt: excess.tokens,
                    pictures: 0,
                    context,
                    index: None,
                })
            })
    }

    pub(super) fn render(
        &self,
        mut conversation: Conversation,
        grammar: Option<&Grammar>,
    ) -> Result<(Prepared, PromptMedia), Refusal> {
        let own = conversation.template.clone();
        let template = own.as_deref().map_or(self.template.as_ref(), Ok);
        let template = template
            .map_err(Error::clone)
            .map_err(Refusal::of("messages"))?;
        if !conversation.is_complete {
            let has_system = conversation
                .messages
                .first()
                .is_some_and(Message::is_instruction);
            let system = self.defaults.system.iter().filter(|_| !has_system);
            let system = system.map(|text| Message::new("system", text));
            (conversation.messages)
                .splice(..0, system.chain(self.defaults.messages.iter().cloned()));
        }
        for (name, value) in &self.defaults.arguments {
            (conversation.arguments.entry(name)).or_insert_with(|| value.clone());
        }
        conversation.raw_reasoning |= self.defaults.raw_reasoning;
        conversation.format = conversation.format.or_else(|| grammar.cloned());
        let reading = self.reading(conversation.token_limit);
        let prepared = template.prepare_with(&self.tokenizer, &conversation, &reading);
        // The format becomes part of the reply's grammar there, so the fault may be its own.
        if let (Err(_), Some(format)) = (&prepared, &conversation.format) {
            (format.alternatives(&self.tokenizer)).map_err(Refusal::of("grammar"))?;
        }
        let prepared = prepared.map_err(Refusal::of("messages"))?;
        let media = reading.finish(&prepared.tokens);
        Ok((prepared, media))
    }

    pub(super) fn fit(
        &self,
        prompt: &Prompt,
        grammar: Option<&Grammar>,
        overflow: Overflow,
        context: usize,
    ) -> Result<Fitted, Refusal> {
        let limit = (overflow == Overflow::Stop).then_some(context);
        let (mut prepared, mut media) = self.prepare(prompt, grammar, limit)?;
        let whole = prepared.tokens.len();
        let shift_for = |tokens: &[u32]| match overflow {
            Overflow::Shift { keep } | Overflow::Truncate { keep } => {
                let first = usize::from(self.tokenizer.bos().is_some());
                let first = first.max(self.preamble(prompt, grammar, tokens));
                let keep = keep.unwrap_or(whole).max(first).min(context / 2);
                let stride = (context - keep).div_ceil(2);
                Some(Shift { keep, stride })
            }
            Overflow::Stop => None,
        };
        let mut shift = shift_for(&prepared.tokens);
        if whole > context {
            let too_long = Refusal::Overflow {
                prompt: whole,
                pictures: media.picture_rows(),
                context,
                index: None,
            };
            let Some(mut fitting) = shift else {
                return Err(too_long);
            };
            // Whole strides are dropped, so that the next turns start with the same tokens and hit
            // the prefix cache.
            let excess = |len: usize, shift: Shift| {
                len.saturating_sub(context).next_multiple_of(shift.stride)
            };
            if let Prompt::Chat(conversation) = prompt {
                let most = whole - excess(whole, fitting);
                (prepared, media) = self.without_old_turns(conversation, grammar, most)?;
                // Some templates put the system message into the last turn.
                shift = shift_for(&prepared.tokens);
                fitting = shift.unwrap_or(fitting);
            }
            let cut = excess(prepared.tokens.len(), fitting);
            if cut > 0 {
                // What is left is the last turn, and an answer to it without its picture is none.
                let (cut, false) = media.forget(fitting.keep..fitting.keep + cut) else {
                    return Err(too_long);
                };
                prepared.tokens.drain(cut);
            }
        }
        Ok(Fitted {
            dropped: whole.saturating_sub(prepared.tokens.len()),
            prepared,
            media,
            shift: shift.filter(|_| matches!(overflow, Overflow::Shift { .. })),
        })
    }

    pub(super) fn landmarks(
        &self,
        prompt: &Prompt,
        grammar: Option<&Grammar>,
        tokens: &[u32],
    ) -> Option<Landmarks> {
        let Prompt::Chat(conversation) = prompt else {
            return None;
        };
        let messages = &conversation.messages;
        let user_turn = match messages.iter().rposition(|it| it.role == "user") {
            Some(last) if last + 1 < messages.len() => {
                let mut earlier = conversation.clone();
                earlier.messages.truncate(last + 1);
                let earlier = self.render(earlier, grammar).ok()?.0.tokens;
                (earlier.len(), common_prefix(&earlier, tokens))
            }
            _ => (tokens.len(), tokens.len()),
        };
        Some(Landmarks {
            preamble: self.preamble(prompt, grammar, tokens),
            user_turn,
        })
    }

    /// How many of a chat's `tokens` come before the user's first word: the system message, the
    /// tools and the header of a turn.
    fn preamble(&self, prompt: &Prompt, grammar: Option<&Grammar>, tokens: &[u32]) -> usize {
        let Prompt::Chat(conversation) = prompt else {
            return 0;
        };
        let mut bare = conversation.clone();
        bare.messages.retain(Message::is_instruction);
        bare.messages.push(Message::new("user", "?"));
        let bare = self
            .render(bare, grammar)
            .map(|it| it.0.tokens)
            .unwrap_or_default();
        common_prefix(&bare, tokens)
    }

    /// Renders the conversation without its oldest turns. It drops as few as bring it down to
    /// `most` tokens, and never the last.
    fn without_old_turns(
        &self,
        conversation: &Conversation,
        grammar: Option<&Grammar>,
        most: usize,
    ) -> Result<(Prepared, PromptMedia), Refusal> {
        let messages = &conversation.messages;
        let from = |start: usize| {
            let instructions = messages[..start].iter().filter(|it| it.is_instruction());
            let shorter = Conversation {
                messages: instructions.chain(&messages[start..]).cloned().collect(),
                ..conversation.clone()
            };
            self.render(shorter, grammar)
        };
        let turns = (0..messages.len()).filter(|&at| messages[at].role == "user");
        let turns: Vec<_> = turns.collect();
        let is_too_long = |&start: &usize| from(start).is_ok_and(|it| it.0.tokens.len() > most);
        let first = turns.get(turns.partition_point(is_too_long));
        from(first.or(turns.last()).copied().unwrap_or(0))
    }
}
