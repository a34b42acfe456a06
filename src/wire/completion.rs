//! Gathers a generation's events into the whole output of each choice.

use std::time::Duration;

use kiln_engine::{Event, Finish};
use kiln_text::Message;
use kiln_text::sample::Probabilities;

/// The complete output of one choice.
pub struct Completion {
    pub message: Message,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Probabilities>,
    /// The scores of the prompt's tokens after the first, if they were asked for.
    pub prompt_logprobs: Vec<Probabilities>,
    pub finish: Finish,
}

/// The choices of a generation, as far as they have come.
pub struct Completions(Vec<Partial>);

#[derive(Clone)]
struct Partial {
    message: Message,
    tokens: Vec<u32>,
    logprobs: Vec<Probabilities>,
    prompt_logprobs: Vec<Probabilities>,
    finish: Option<Finish>,
}

impl Completions {
    pub fn new(choices: usize) -> Self {
        let blank = Partial {
            message: Message::new("assistant", ""),
            tokens: Vec::new(),
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
            finish: None,
        };
        Self(vec![blank; choices])
    }

    pub fn absorb(&mut self, event: Event) {
        match event {
            Event::Output {
                choice,
                parts,
                tokens,
                logprobs,
            } => {
                let partial = &mut self.0[choice];
                parts.iter().for_each(|part| partial.message.absorb(part));
                partial.tokens.extend(tokens);
                partial.logprobs.extend(logprobs);
            }
            Event::Scored { choice, logprobs } => self.0[choice].prompt_logprobs.extend(logprobs),
            Event::Finished { choice, finish } => self.0[choice].finish = Some(finish),
            _ => {}
        }
    }

    /// The choices that have finished, in order.
    pub fn finish(self) -> Vec<Completion> {
        let whole = |partial: Partial| {
            Some(Completion {
                message: partial.message,
                tokens: partial.tokens,
                logprobs: partial.logprobs,
                prompt_logprobs: partial.prompt_logprobs,
                finish: partial.finish?,
            })
        };
        self.0.into_iter().filter_map(whole).collect()
    }
}

/// Numbers the choices of one of several prompts from `first`.
pub fn renumber(mut event: Event, first: usize) -> Event {
    if let Event::Prefill { choice, .. }
    | Event::Scored { choice, .. }
    | Event::Output { choice, .. }
    | Event::Finished { choice, .. } = &mut event
    {
        *choice += first;
    }
    event
}

/// Tokens per second while decoding. The first token comes from prefill, so it is not counted.
pub fn decode_speed(finish: &Finish) -> f64 {
    per_second(
        finish.usage.generated.saturating_sub(1),
        finish.timings.decode,
    )
}

pub fn per_second(count: usize, time: Duration) -> f64 {
    match time.is_zero() {
        true => 0.0,
        false => count as f64 / time.as_secs_f64(),
    }
}

/// Joins the visible text, leaving out reasoning and tool calls.
pub fn text_of(parts: &[kiln_text::Event]) -> String {
    let texts = parts.iter().filter_map(|part| match part {
        kiln_text::Event::Text(text) => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}
