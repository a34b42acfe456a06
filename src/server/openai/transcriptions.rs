//! `/v1/audio/transcriptions`

use axum::extract::State;
use axum::response::IntoResponse;
use kiln_base::media::{Media, MediaKind};
use kiln_engine::transcription::{Transcript, TranscriptionRequest};
use kiln_engine::{Event, Finish, Overflow, Reason, Request, media};
use kiln_text::sample::Seed;
use serde_json::{Value, json};

use crate::completion::text_of;
use crate::generation::Generation;
use crate::http::{self, ApiError, ApiResult, Dialect, Form};
use crate::models::LeaseRequest;
use crate::stream::{self, Frames, StreamEncoder};
use crate::{SharedState, blocking};

const NO_TIMES: &str = "these models give no timestamps";

#[derive(Clone, Copy, PartialEq)]
enum ResponseFormat {
    Json,
    Text,
    VerboseJson,
}

pub async fn create(State(server): State<SharedState>, mut form: Form) -> ApiResult {
    let format = response_format(&form)?;
    let is_stream = form.parse("stream", "true or false")?.unwrap_or(false);
    let mut request = Request {
        overflow: Some(Overflow::Stop),
        ..Request::default()
    };
    request.sampling.temperature = form.parse("temperature", "a number")?.or(Some(0.0));
    request.sampling.seed = form.parse("seed", "a whole number")?.map(Seed);
    let task = TranscriptionRequest {
        sound: sound(&mut form)?,
        language: (form.text("language")?.filter(|&it| it != "auto")).map(Into::into),
        hint: form.text("prompt")?.unwrap_or_default().into(),
    };
    let lease_request = LeaseRequest {
        name: form.text("model")?.map(Into::into),
        ..LeaseRequest::default()
    };
    let model = server.models.lease(lease_request).await?;
    let (lease, needs_seconds) = (model.clone(), format == ResponseFormat::VerboseJson);
    let prepare = move || {
        let seconds = needs_seconds.then(|| task.seconds()).transpose();
        let seconds = seconds.map_err(|error| ApiError::from(error).in_field("file"))?;
        ApiResult::Ok((task.prepare(lease.engine())?, seconds))
    };
    let ((prompt, transcript), seconds) = blocking(prepare).await??;
    let mut generation = Generation::start(&server, model, Request { prompt, ..request })
        .await
        .map_err(|error| {
            error
                .renaming("prompt", "file")
                .renaming("messages", "file")
        })?;
    let mut reply = TranscriptBuilder {
        transcript,
        finish: None,
    };
    if is_stream {
        return Ok(stream::respond(generation, reply));
    }
    generation.for_each(|event| _ = reply.absorb(event)).await?;
    let mut result = reply.result()?;
    if format == ResponseFormat::Text {
        let cut = result.get("truncated").map(|_| [("x-truncated", "true")]);
        return Ok((cut, format!("{}\n", reply.transcript.text)).into_response());
    } else if let Some(seconds) = seconds {
        let language = reply.transcript.language.unwrap_or_default().to_lowercase();
        let details = json!({
            "task": "transcribe", "language": language, "duration": seconds, "segments": [],
            "usage": { "type": "duration", "seconds": seconds.ceil() },
        });
        http::merge(&mut result, details);
    }
    Ok(http::json(result))
}

/// Reads the format, and refuses what the answer could not have.
fn response_format(form: &Form) -> ApiResult<ResponseFormat> {
    for (name, reason) in [
        ("timestamp_granularities", NO_TIMES),
        ("include", "a transcript comes without log-probabilities"),
    ] {
        if form
            .text(name)?
            .or(form.text(&format!("{name}[]"))?)
            .is_some()
        {
            return Err(ApiError::invalid(name, format!("{reason}; leave it out")));
        }
    }
    let remedy = "use json, text or verbose_json";
    let fault = match form.text("response_format")? {
        None | Some("json") => return Ok(ResponseFormat::Json),
        Some("text") => return Ok(ResponseFormat::Text),
        Some("verbose_json") => return Ok(ResponseFormat::VerboseJson),
        Some("srt" | "vtt" | "diarized_json") => format!("{NO_TIMES}; {remedy}"),
        Some(_) => remedy.into(),
    };
    Err(ApiError::invalid("response_format", fault))
}

fn sound(form: &mut Form) -> ApiResult<Media> {
    /// A file's name or address in place of its data is text, and no longer than this.
    const LONGEST_NAME: usize = 4096;
    let invalid = |fault: &str| ApiError::invalid("file", fault);
    let is_name = |it: &[u8]| (1..=LONGEST_NAME).contains(&it.len()) && it.is_ascii();
    let no_data = || invalid("a URL or a path is never fetched or opened; upload the data itself");
    let Some(bytes) = form.take("file") else {
        return Err(invalid(
            "file is required; upload the sound's data, not its URL or path",
        ));
    };
    match media::identify(bytes.to_vec()) {
        Ok(sound) if sound.kind == MediaKind::Audio => Ok(sound),
        Ok(_) => Err(invalid("it is a picture; upload a sound")),
        Err(_) if is_name(&bytes) => Err(no_data()),
        Err(error) => Err(invalid(&error.to_string())),
    }
}

struct TranscriptBuilder {
    transcript: Transcript,
    finish: Option<Finish>,
}

impl TranscriptBuilder {
    /// Returns what the event adds to the transcript.
    fn absorb(&mut self, event: Event) -> &str {
        match event {
            Event::Output { parts, .. } => self.transcript.push(&text_of(&parts)),
            Event::Finished { finish, .. } => {
                self.finish = Some(finish);
                self.transcript.flush()
            }
            _ => "",
        }
    }

    /// The API has no reason for an end, so a client would take a part of a transcript for all of it.
    fn result(&self) -> ApiResult<Value> {
        let mut result = json!({ "text": self.transcript.text });
        if let Some(Finish { reason, usage, .. }) = &self.finish {
            if *reason == Reason::ContextFull {
                let fault = "the context was full before the transcript's end; split the sound";
                return Err(ApiError::invalid("file", fault));
            } else if *reason == Reason::Limit {
                result["truncated"] = true.into();
            }
            result["usage"] = json!({
                "type": "tokens",
                "input_tokens": usage.prompt,
                "output_tokens": usage.generated,
                "total_tokens": usage.prompt + usage.generated,
            });
        }
        Ok(result)
    }
}

impl StreamEncoder for TranscriptBuilder {
    fn event(&mut self, event: Event, out: &mut Frames) {
        let delta = self.absorb(event);
        if !delta.is_empty() {
            out.data(json!({ "type": "transcript.text.delta", "delta": delta }));
        }
    }

    fn end(&mut self, out: &mut Frames) {
        match self.result() {
            Ok(mut result) => {
                result["type"] = "transcript.text.done".into();
                out.data(result);
                out.data("[DONE]");
            }
            Err(error) => self.fail(error, out),
        }
    }

    fn fail(&mut self, error: ApiError, out: &mut Frames) {
        out.data(error.to_json(Dialect::OpenAi));
    }
}
