//! `/v1/completions`

use std::sync::Arc;

use axum::extract::State;
use kiln_engine::Request;
use kiln_text::sample::Probabilities;
use kiln_text::{Infill, Tokenizer};
use serde_json::{Map, Value, json};

use super::chunks::{self, Choices, Options, Piece};
use crate::generation::{self, Completion, Generation};
use crate::http::{Answer, ApiError, Body};
use crate::inputs::{self, Mixed};
use crate::{Shared, fields, logprobs};

pub async fn create(State(server): State<Shared>, body: Body) -> Answer {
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
    let options = Options::new(&body, choices)?;

    let model = server.models.lease_for(&body).await?;
    let generation = Generation::start_with(&server, model, move |engine| {
        let build = |prompt: &Mixed| match suffix.clone() {
            Some(suffix) => {
                let prefix = text_of(prompt, "suffix")?.into();
                inputs::fill_in(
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
    let texts = Texts {
        tokenizer: generation.tokenizer(),
        offsets: vec![0; echoes.len()],
        echoes,
    };
    chunks::respond(generation, options, texts).await
}

fn text_of<'a>(prompt: &'a Mixed, needed_by: &str) -> Answer<&'a str> {
    prompt
        .as_text()
        .ok_or_else(|| ApiError::invalid(needed_by, "give the prompt as text"))
}

struct Texts {
    tokenizer: Arc<Tokenizer>,
    /// What each choice begins with.
    echoes: Vec<Arc<str>>,
    /// The characters of each choice so far.
    offsets: Vec<usize>,
}

impl Texts {
    /// This endpoint's older shape: an array for each property.
    fn logprobs(
        &mut self,
        index: usize,
        tokens: &[u32],
        chances: &[Probabilities],
    ) -> Option<Value> {
        let spell =
            |&token: &u32| String::from_utf8_lossy(&self.tokenizer.token_bytes(token)).into_owned();
        let texts: Vec<_> = tokens.iter().take(chances.len()).map(spell).collect();
        let offset = &mut self.offsets[index];
        let starts = texts
            .iter()
            .map(|text| std::mem::replace(offset, *offset + text.chars().count()));
        // The sampled token is always there, even if it is not among the likeliest.
        let top = |(&token, it): (&u32, &Probabilities)| {
            let all = it.top.iter().copied().chain([(token, it.logprob)]);
            Map::from_iter(all.map(|(id, logprob)| (spell(&id), logprobs::finite(logprob).into())))
        };
        let fields = json!({
            "text_offset": starts.collect::<Value>(),
            "tokens": texts,
            "token_logprobs": chances.iter().map(|it| logprobs::finite(it.logprob)).collect::<Value>(),
            "top_logprobs": tokens.iter().zip(chances).map(top).collect::<Value>(),
        });
        (!chances.is_empty()).then_some(fields)
    }
}

impl Choices for Texts {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn whole(&mut self, index: usize, completion: &Completion) -> Value {
        json!({
            "text": format!("{}{}", self.echoes[index], completion.message.content),
            "logprobs": self.logprobs(index, &completion.tokens, &completion.logprobs),
        })
    }

    fn first(&mut self, index: usize) -> Option<Value> {
        let echo = &*self.echoes[index];
        (!echo.is_empty()).then(|| json!({ "text": echo, "logprobs": null }))
    }

    fn piece(&mut self, index: usize, piece: Piece) -> Value {
        json!({
            "text": generation::text_of(piece.parts),
            "logprobs": self.logprobs(index, piece.tokens, piece.logprobs),
        })
    }
}
