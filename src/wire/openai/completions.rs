//! `/v1/completions`

use std::sync::Arc;

use kiln_engine::{Engine, Overflow, Prompt, Request};
use kiln_text::sample::Probabilities;
use kiln_text::{Infill, Tokenizer};
use serde_json::{Map, Value, json};

use super::Endpoint;
use super::chunks::{ChoiceDelta, ChoiceFormat, ResponseOptions};
use crate::completion::{self, Completion};
use crate::inputs::{self, TextOrTokens};
use crate::{ApiError, ApiResult, Body};
use crate::{fields, logprobs};

pub struct TextCompletion {
    /// All of a request but its prompt.
    request: Request,
    prompts: Vec<TextOrTokens>,
    echo: bool,
    suffix: Option<String>,
}

impl Endpoint for TextCompletion {
    type Format = TextChoices;

    fn parse(body: &Body) -> ApiResult<(Self, ResponseOptions)> {
        let mut request = fields::request(body)?;
        request.sampling.n_probs =
            logprobs::alternatives(body, "logprobs")?.or(request.sampling.n_probs);
        let prompts = inputs::prompts(body, &request)?;
        if body.get::<usize>("best_of")? > Some(request.choices) {
            return Err(ApiError::invalid(
                "best_of",
                "ask for that many with n, and choose among them",
            ));
        }
        let echo = body.flag("echo")?;
        request.scores_prompt = echo && request.sampling.n_probs.is_some();
        let suffix = body
            .get::<String>("suffix")?
            .filter(|text| !text.is_empty());
        let options = ResponseOptions::new(body, request.choices)?;
        if request.scores_prompt && suffix.is_some() {
            return Err(ApiError::invalid(
                "suffix",
                "a prompt with one cannot be scored; leave out echo",
            ));
        }
        let own = Self {
            request,
            prompts,
            echo,
            suffix,
        };
        Ok((own, options))
    }

    fn prepare(self, engine: &Engine) -> ApiResult<(Vec<Request>, TextChoices)> {
        let (mut requests, mut states) = (Vec::new(), Vec::new());
        for prompt in &self.prompts {
            let echo = Arc::new(match self.echo {
                true => Echo::of(engine, prompt, self.request.scores_prompt)?,
                false => Echo::default(),
            });
            requests.push(self.request_for(engine, prompt, &echo)?);
            states.extend((0..self.request.choices).map(|_| ChoiceState {
                echo: echo.clone(),
                ..ChoiceState::default()
            }));
        }
        let tokenizer = engine.tokenizer().clone();
        Ok((requests, TextChoices { tokenizer, states }))
    }
}

impl TextCompletion {
    fn request_for(
        &self,
        engine: &Engine,
        prompt: &TextOrTokens,
        echo: &Echo,
    ) -> ApiResult<Request> {
        let request = self.request.clone();
        match self.suffix.clone() {
            Some(suffix) => {
                let infill = Infill {
                    prefix: text_of(prompt, "suffix")?.into(),
                    suffix,
                    ..Infill::default()
                };
                inputs::infill_request(engine, infill, request)
            }
            // Every token has to get its score, so none may be dropped.
            None if request.scores_prompt => Ok(Request {
                prompt: Prompt::Tokens(echo.tokens.clone()),
                overflow: Some(Overflow::Stop),
                ..request
            }),
            None => Ok(Request {
                prompt: prompt.to_prompt(engine)?,
                ..request
            }),
        }
    }
}

fn text_of<'a>(prompt: &'a TextOrTokens, needed_by: &str) -> ApiResult<&'a str> {
    prompt
        .as_text()
        .ok_or_else(|| ApiError::invalid(needed_by, "give the prompt as text"))
}

/// The prompt with which a choice begins, if that was asked for.
#[derive(Default)]
struct Echo {
    text: String,
    /// Its tokens, if they are to be scored.
    tokens: Vec<u32>,
    /// The characters that those spell before the text: a BOS, or a space that the tokenizer adds.
    added: usize,
}

impl Echo {
    fn of(engine: &Engine, prompt: &TextOrTokens, is_scored: bool) -> ApiResult<Self> {
        let needs_tokens = is_scored || prompt.as_text().is_none();
        let mut tokens = if needs_tokens {
            prompt.to_tokens(engine)?
        } else {
            Vec::new()
        };
        let text = match prompt.as_text() {
            Some(text) => text.into(),
            None => (engine.tokenizer().decode(&tokens))
                .map_err(|error| ApiError::from(error).in_field("prompt"))?,
        };
        tokens.retain(|_| is_scored);
        let spelt = engine.tokenizer().decode(&tokens).unwrap_or_default();
        let added = spelt
            .strip_suffix(&text)
            .map_or(0, |start| start.chars().count());
        Ok(Self {
            text,
            tokens,
            added,
        })
    }
}

pub struct TextChoices {
    tokenizer: Arc<Tokenizer>,
    states: Vec<ChoiceState>,
}

#[derive(Default)]
struct ChoiceState {
    echo: Arc<Echo>,
    /// How many of the echo's tokens have been reported.
    reported: usize,
    /// The number of characters in the tokens that have been reported.
    offset: usize,
}

impl TextChoices {
    /// Formats log-probabilities in this endpoint's legacy shape, with an array for each property.
    /// Those of the prompt come first, and its first token, which nothing predicts, has nulls.
    fn logprobs(&mut self, index: usize, delta: &ChoiceDelta) -> Option<Value> {
        let (state, mut scored) = (&mut self.states[index], Vec::new());
        let first = (state.reported == 0).then_some(None);
        let scores = first
            .into_iter()
            .chain(delta.prompt_logprobs.iter().map(Some));
        scored.extend(
            state.echo.tokens[state.reported..]
                .iter()
                .copied()
                .zip(scores),
        );
        state.reported += scored.len();
        scored.extend(
            delta
                .tokens
                .iter()
                .copied()
                .zip(delta.logprobs.iter().map(Some)),
        );

        let spell =
            |token| String::from_utf8_lossy(&self.tokenizer.token_bytes(token)).into_owned();
        let texts: Vec<_> = scored.iter().map(|&(token, _)| spell(token)).collect();
        let (offset, added) = (&mut state.offset, state.echo.added);
        let starts = texts.iter().map(|text| {
            std::mem::replace(offset, *offset + text.chars().count()).saturating_sub(added)
        });
        // The token itself is always there, even if it is not among the likeliest. Of tokens that
        // are spelt alike, the likeliest stays, so that the highest value is the model's best.
        let top = |&(token, score): &(u32, Option<&Probabilities>)| {
            let mut top = Map::new();
            for (id, logprob) in score?.top.iter().copied().chain([(token, score?.logprob)]) {
                top.entry(spell(id))
                    .or_insert(logprobs::finite(logprob).into());
            }
            Some(top)
        };
        let own = scored
            .iter()
            .map(|(_, score)| score.map(|it| logprobs::finite(it.logprob)));
        let fields = json!({
            "text_offset": starts.collect::<Value>(),
            "tokens": texts,
            "token_logprobs": own.collect::<Value>(),
            "top_logprobs": scored.iter().map(top).collect::<Value>(),
        });
        (!scored.is_empty()).then_some(fields)
    }
}

impl ChoiceFormat for TextChoices {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn full_fields(&mut self, index: usize, completion: &Completion) -> Value {
        let whole = ChoiceDelta {
            parts: &[],
            tokens: &completion.tokens,
            logprobs: &completion.logprobs,
            prompt_logprobs: &completion.prompt_logprobs,
        };
        json!({
            "text": format!("{}{}", self.states[index].echo.text, completion.message.content),
            "logprobs": self.logprobs(index, &whole),
        })
    }

    fn first(&mut self, index: usize) -> Option<Value> {
        let echo = &self.states[index].echo.text;
        (!echo.is_empty()).then(|| json!({ "text": echo, "logprobs": null }))
    }

    fn chunk_fields(&mut self, index: usize, output: ChoiceDelta) -> Value {
        json!({
            "text": completion::text_of(output.parts),
            "logprobs": self.logprobs(index, &output),
        })
    }
}
