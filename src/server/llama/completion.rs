//! `/completion` and `/infill`

use std::sync::Arc;

use axum::extract::State;
use kiln_engine::{Engine, Event, Finish, Overflow, Reason, Request};
use kiln_text::{Infill, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::completion::{Completion, text_of};
use crate::generation::Generation;
use crate::http::{self, ApiError, ApiResult, Dialect, JsonBody};
use crate::inputs::{self, TextOrTokens};
use crate::stream::{self, Frames, StreamEncoder};
use crate::timings::{self, StreamReports};
use crate::{SharedState, fields, logprobs};

const MAX_RESPONSE_FIELDS: usize = 64;

pub async fn complete(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let request = fields::request(&body)?;
    let prompts = inputs::prompts(&body, &request)?;
    let build = move |engine: &Engine, request: Request| {
        let one = |it: &TextOrTokens| {
            Ok(Request {
                prompt: it.to_prompt(engine)?,
                ..request.clone()
            })
        };
        prompts.iter().map(one).collect()
    };
    respond(&server, &body, request, build).await
}

pub async fn infill(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    #[derive(Deserialize)]
    struct ExtraFile {
        filename: Option<String>,
        text: String,
    }
    let files = body
        .get::<Vec<ExtraFile>>("input_extra")?
        .into_iter()
        .flatten();
    let infill = Infill {
        prefix: body.require("input_prefix")?,
        suffix: body.require("input_suffix")?,
        middle: body.get("prompt")?.unwrap_or_default(),
        extra: files
            .map(|file| (file.filename.unwrap_or("tmp".into()), file.text))
            .collect(),
        ..Infill::default()
    };
    let build =
        |engine: &Engine, request| Ok(vec![inputs::infill_request(engine, infill, request)?]);
    respond(&server, &body, fields::request(&body)?, build).await
}

async fn respond(
    server: &SharedState,
    body: &JsonBody,
    mut request: Request,
    build: impl FnOnce(&Engine, Request) -> ApiResult<Vec<Request>> + Send + 'static,
) -> ApiResult {
    let (is_stream, returns_tokens) = (body.flag("stream")?, body.flag("return_tokens")?);
    let (reports, response_fields) = (StreamReports::new(body)?, response_fields(body)?);
    let keep = body.get::<i64>("n_keep")?;
    let model = server.models.lease_for(body).await?;
    // As in llama.cpp, `n_keep` applies only if the server has context shifting turned on.
    if let (Some(keep), Overflow::Shift { .. }) = (keep, model.engine().defaults().overflow) {
        request.overflow = Some(Overflow::Shift {
            keep: keep.try_into().ok(),
        });
    }
    let mut settings =
        super::settings(model.engine(), request.sampling.clone(), request.max_tokens);
    settings["stop"] = json!(request.stop);
    let generation =
        Generation::start_with(server, model, |engine| Ok((build(engine, request)?, ())));
    let (mut generation, ()) = generation
        .await
        .map_err(|error| fields::name_grammar(body, error))?;
    let results = CompletionEncoder {
        model: generation.model.name().into(),
        tokenizer: generation.tokenizer(),
        settings,
        reports,
        has_new_line: vec![false; generation.choices()],
        response_fields,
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
            ..
        } = completion;
        let mut result = results.partial_result(index, &message.content, &tokens, &logprobs);
        if !returns_tokens {
            result["tokens"] = json!([]);
        }
        results.final_result(result, &finish, message.content.contains('\n'))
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

/// Reads `response_fields`. Their number is limited, because each copies a part of the result.
fn response_fields(body: &JsonBody) -> ApiResult<Vec<String>> {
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

struct CompletionEncoder {
    model: String,
    tokenizer: Arc<Tokenizer>,
    settings: Value,
    reports: StreamReports,
    /// Whether each choice of a stream has had a line break.
    has_new_line: Vec<bool>,
    /// If this is not empty, the final result has only these fields. `a/b` names a nested field.
    response_fields: Vec<String>,
}

impl CompletionEncoder {
    fn partial_result(
        &self,
        index: usize,
        text: &str,
        tokens: &[u32],
        probabilities: &[kiln_text::sample::Probabilities],
    ) -> Value {
        let mut result =
            json!({ "index": index, "content": text, "tokens": tokens, "stop": false });
        if !probabilities.is_empty() {
            result["completion_probabilities"] =
                logprobs::entries(&self.tokenizer, tokens, probabilities).into();
        }
        result
    }

    fn final_result(&self, mut result: Value, finish: &Finish, has_new_line: bool) -> Value {
        let (kind, word) = match &finish.reason {
            Reason::EndOfTurn | Reason::ToolCalls => ("eos", ""),
            Reason::StopString(word) => ("word", word.as_str()),
            Reason::Limit | Reason::ContextFull | Reason::Cancelled => ("limit", ""),
        };
        let usage = finish.usage;
        let ending = json!({
            "stop": true,
            "id_slot": finish.slot.map_or(-1, |id| id as i64),
            "has_new_line": has_new_line,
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
        match self.response_fields.is_empty() {
            true => result,
            false => self.response_fields.iter().filter_map(pick).collect(),
        }
    }
}

impl StreamEncoder for CompletionEncoder {
    fn event(&mut self, event: Event, out: &mut Frames) {
        let reports = self.reports.follow(&event);
        let mut result = match event {
            Event::Prefill { choice, .. } if !reports.is_empty() => {
                self.partial_result(choice, "", &[], &[])
            }
            Event::Output {
                choice,
                parts,
                tokens,
                logprobs,
            } => {
                let text = text_of(&parts);
                self.has_new_line[choice] |= text.contains('\n');
                self.partial_result(choice, &text, &tokens, &logprobs)
            }
            Event::Finished { choice, finish } => self.final_result(
                self.partial_result(choice, "", &[], &[]),
                &finish,
                self.has_new_line[choice],
            ),
            _ => return,
        };
        for (name, report) in reports {
            result[name] = report;
        }
        out.data(result);
    }

    fn fail(&mut self, error: ApiError, out: &mut Frames) {
        out.data(error.to_json(Dialect::Llama));
    }
}
