//! `/v1/completions`

use std::sync::Arc;

use axum::extract::State;
use kiln_engine::Request;
use kiln_text::sample::Probabilities;
use kiln_text::{Infill, Tokenizer};
use serde_json::{Map, Value, json};

use super::chunks::{self, ChoiceDelta, ChoiceFormat, ResponseOptions};
use crate::generation::{self, Completion, Generation};
use crate::http::{ApiError, ApiResult, JsonBody};
use crate::inputs::{self, TextOrTokens};
use crate::{SharedState, fields, logprobs};

pub async fn create(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let mut request = fields::request(&body)?;
    request.sampling.n_probs =
        logprobs::alternatives(&body, "logprobs")?.or(request.sampling.n_probs);
    let (prompts, choices) = (inputs::prompts(&body, &request)?, request.choices);
    if body
        .get::<usize>("best_of")?
        .is_some_and(|count| count > choices)
    {
        return Err(ApiError::invalid(
            "best_of",
            "ask for that many with n, and choose among them",
        ));
    }
    let echo = body.flag("echo")?;
    if echo && request.sampling.n_probs.is_some() {
        return Err(ApiError::invalid(
            "echo",
            "a prompt's logprobs are not reported; use `kiln perplexity`",
        ));
    }
    let mut echoes = Vec::new();
    for prompt in &prompts {
        let text = if echo { text_of(prompt, "echo")? } else { "" };
        echoes.extend(std::iter::repeat_n(Arc::from(text), choices));
    }
    let suffix = body
        .get::<String>("suffix")?
        .filter(|text| !text.is_empty());
    let options = ResponseOptions::new(&body, choices)?;

    let model = server.models.lease_for(&body).await?;
    let generation = Generation::start_with(&server, model, move |engine| {
        let build = |prompt: &TextOrTokens| match suffix.clone() {
            Some(suffix) => {
                let prefix = text_of(prompt, "suffix")?.into();
                inputs::infill_request(
                    engine,
                    Infill {
                        prefix,
                        suffix,
                        ..Infill::default()
                    },
                    request.clone(),
                )
            }
            None => Ok(Request {
                prompt: prompt.to_prompt(engine)?,
                ..request.clone()
            }),
        };
        prompts.iter().map(build).collect()
    });
    let generation = generation
        .await
        .map_err(|error| fields::name_grammar(&body, error))?;
    let texts = TextChoices {
        tokenizer: generation.tokenizer(),
        offsets: vec![0; echoes.len()],
        echoes,
    };
    chunks::respond(generation, options, texts).await
}

fn text_of<'a>(prompt: &'a TextOrTokens, needed_by: &str) -> ApiResult<&'a str> {
    prompt
        .as_text()
        .ok_or_else(|| ApiError::invalid(needed_by, "give the prompt as text"))
}

struct TextChoices {
    tokenizer: Arc<Tokenizer>,
    /// The echoed prompt with which each choice begins.
    echoes: Vec<Arc<str>>,
    /// The number of characters that each choice has so far.
    offsets: Vec<usize>,
}

impl TextChoices {
    /// Formats log-probabilities in this endpoint's legacy shape, with an array for each property.
    fn logprobs(
        &mut self,
        index: usize,
        tokens: &[u32],
        probabilities: &[Probabilities],
    ) -> Option<Value> {
        let spell =
            |&token: &u32| String::from_utf8_lossy(&self.tokenizer.token_bytes(token)).into_owned();
        let texts: Vec<_> = tokens.iter().take(probabilities.len()).map(spell).collect();
        let offset = &mut self.offsets[index];
        let starts = texts
            .iter()
            .map(|text| std::mem::replace(offset, *offset + text.chars().count()));
        // The sampled token is always there, even if it is not among the likeliest.
        let top = |(&token, it): (&u32, &Probabilities)| {
            let all = it.top.iter().copied().chain([(token, it.logprob)]);
            Map::from_iter(all.map(|(id, logprob)| (spell(&id), logprobs::finite(logprob).into())))
        };
        let sampled = probabilities.iter().map(|it| logprobs::finite(it.logprob));
        let fields = json!({
            "text_offset": starts.collect::<Value>(),
            "tokens": texts,
            "token_logprobs": sampled.collect::<Value>(),
            "top_logprobs": tokens.iter().zip(probabilities).map(top).collect::<Value>(),
        });
        (!probabilities.is_empty()).then_some(fields)
    }
}

impl ChoiceFormat for TextChoices {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn full_fields(&mut self, index: usize, completion: &Completion) -> Value {
        json!({
            "text": format!("{}{}", self.echoes[index], completion.message.content),
            "logprobs": self.logprobs(index, &completion.tokens, &completion.logprobs),
        })
    }

    fn first(&mut self, index: usize) -> Option<Value> {
        let echo = &*self.echoes[index];
        (!echo.is_empty()).then(|| json!({ "text": echo, "logprobs": null }))
    }

    fn chunk_fields(&mut self, index: usize, output: ChoiceDelta) -> Value {
        json!({
            "text": generation::text_of(output.parts),
            "logprobs": self.logprobs(index, output.tokens, output.logprobs),
        })
    }
}
