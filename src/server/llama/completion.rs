//! `/completion` and `/infill`

use std::sync::Arc;

use axum::extract::State;
use kiln_engine::{Engine, Event, Finish, Overflow, Reason, Request};
use kiln_text::{Infill, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::generation::{self, Completion, Generation};
use crate::http::{self, Answer, ApiError, Body, Dialect};
use crate::inputs::{self, Mixed};
use crate::stream::{self, Encoder, Frames};
use crate::timings::{self, Reports};
use crate::{Shared, fields, logprobs};

const MAX_RESPONSE_FIELDS: usize = 64;

pub async fn complete(State(server): State<Shared>, body: Body) -> Answer {
    let request = fields::request(&body)?;
    let prompts = inputs::prompts(&body, &request)?;
    let build = move |engine: &Engine, request: Request| {
        let one = |it: &Mixed| {
            Ok(Request {
                prompt: it.to_prompt(engine)?,
                ..request.clone()
            })
        };
        prompts.iter().map(one).collect()
    };
    respond(&server, &body, request, build).await
}

pub async fn infill(State(server): State<Shared>, body: Body) -> Answer {
    #[derive(Deserialize)]
    struct File {
        filename: Option<String>,
        text: String,
    }
    let files = body.get::<Vec<File>>("input_extra")?.into_iter().flatten();
    let infill = Infill {
        prefix: body.require("input_prefix")?,
        suffix: body.require("input_suffix")?,
        middle: body.get("prompt")?.unwrap_or_default(),
        extra: files
            .map(|file| (file.filename.unwrap_or("tmp".into()), file.text))
            .collect(),
        ..Infill::default()
    };
    let build = |engine: &Engine, request| Ok(vec![inputs::fill_in(engine, infill, request)?]);
    respond(&server, &body, fields::request(&body)?, build).await
}

async fn respond(
    server: &Shared,
    body: &Body,
    mut request: Request,
    build: impl FnOnce(&Engine, Request) -> Answer<Vec<Request>> + Send + 'static,
) -> Answer {
    let (is_stream, returns_tokens) = (body.flag("stream")?, body.flag("return_tokens")?);
    let (reports, wanted) = (Reports::new(body)?, response_fields(body)?);
    let keep = body.get::<i64>("n_keep")?;
    let model = server.models.lease_for(body).await?;
    // As in llama.cpp, it is the server's flag that turns shifting on.
    if let (Some(keep), Overflow::Shift { .. }) = (keep, model.engine().defaults().overflow) {
        request.overflow = Some(Overflow::Shift {
            keep: keep.try_into().ok(),
        });
    }
    let mut settings =
        super::settings(model.engine(), request.sampling.clone(), request.max_tokens);
    settings["stop"] = json!(request.stop);
    let generation = Generation::start_with(server, model, |engine| build(engine, request));
    let mut generation = generation
        .await
        .map_err(|error| fields::name_grammar(body, error))?;
    let results = Results {
        model: generation.model.name().into(),
        tokenizer: generation.tokenizer(),
        settings,
        reports,
        wanted,
    };
    if is_stream {
        return Ok(stream::respond(generation, results));
    }
    let whole = |(index, completion): (usize, Completion)| {
        let Completion {
            message,
            tokens,
            logprobs,
            finish,
        } = completion;
        let mut result = results.piece(index, &message.content, &tokens, &logprobs);
        if !returns_tokens {
            result["tokens"] = json!([]);
        }
        results.last(result, &finish)
    };
    let all: Vec<_> = generation
        .complete()
        .await?
        .into_iter()
        .enumerate()
        .map(whole)
        .collect();
    Ok(http::json(
        <[_; 1]>::try_from(all).map_or_else(Value::from, |[only]| only),
    ))
}

/// Each is a copy of a part of the result.
fn response_fields(body: &Body) -> Answer<Vec<String>> {
    let mut paths = fields::strings(body, "response_fields")?;
    paths.sort_unstable();
    paths.dedup();
    match paths.len() {
        ..=MAX_RESPONSE_FIELDS => Ok(paths),
        count => Err(ApiError::invalid(
            "response_fields",
            format!("give at most {MAX_RESPONSE_FIELDS}, not {count}"),
        )),
    }
}

struct Results {
    model: String,
    tokenizer: Arc<Tokenizer>,
    settings: Value,
    reports: Reports,
    /// If any, the only fields of a last result. `a/b` is a field within a field.
    wanted: Vec<String>,
}

impl Results {
    fn piece(
        &self,
        index: usize,
        text: &str,
        tokens: &[u32],
        chances: &[kiln_text::sample::Probabilities],
    ) -> Value {
        let mut result =
            json!({ "index": index, "content": text, "tokens": tokens, "stop": false });
        if !chances.is_empty() {
            result["completion_probabilities"] =
                logprobs::entries(&self.tokenizer, tokens, chances).into();
        }
        result
    }

    fn last(&self, mut result: Value, finish: &Finish) -> Value {
        let (kind, word) = match &finish.reason {
            Reason::EndOfTurn | Reason::ToolCalls => ("eos", ""),
            Reason::StopString(word) => ("word", word.as_str()),
            Reason::Limit | Reason::ContextFull | Reason::Cancelled => ("limit", ""),
        };
        let usage = finish.usage;
        let ending = json!({
            "stop": true,
            "stop_type": kind,
            "stopping_word": word,
            "truncated": usage.dropped > 0 || finish.reason == Reason::ContextFull,
            "model": self.model,
            "tokens_predicted": usage.generated,
            "tokens_evaluated": usage.prompt,
            "tokens_cached": usage.cached,
            "generation_settings": self.settings,
            "timings": timings::to_json(&usage, &finish.timings),
        });
        http::merge(&mut result, ending);
        let pick =
            |path: &String| Some((path.clone(), result.pointer(&format!("/{path}"))?.clone()));
        match self.wanted.is_empty() {
            true => result,
            false => self.wanted.iter().filter_map(pick).collect(),
        }
    }
}

impl Encoder for Results {
    fn event(&mut self, event: Event, out: &mut Frames) {
        let report = self.reports.follow(&event);
        let mut result = match event {
            Event::Prefill { choice, .. } if report.is_some() => self.piece(choice, "", &[], &[]),
            Event::Output {
                choice,
                parts,
                tokens,
                logprobs,
            } => self.piece(choice, &generation::text_of(&parts), &tokens, &logprobs),
            Event::Finished { choice, finish } => {
                self.last(self.piece(choice, "", &[], &[]), &finish)
            }
            _ => return,
        };
        if let Some((name, report)) = report {
            result[name] = report;
        }
        out.data(result);
    }

    fn fail(&mut self, error: ApiError, out: &mut Frames) {
        out.data(error.to_json(Dialect::Llama));
    }
}
