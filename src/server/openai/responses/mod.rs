//! `/v1/responses`. Nothing is stored, so each request carries its whole conversation.

mod input;
mod output;

use axum::extract::State;
use kiln_engine::Prompt;
use serde_json::json;

use crate::generation::Generation;
use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::{SharedState, blocking, fields, logprobs, stream};
use output::ResponseBuilder;

#[rustfmt::skip]
const REFUSED: &[(&str, &str)] = &[
    ("previous_response_id conversation prompt", "Kiln stores nothing, so send the whole input"),
    ("background", "use stream"),
];

pub async fn create(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    body.refuse(REFUSED)?;
    let (mut request, is_stream) = (
        fields::single(fields::request(&body)?)?,
        body.flag("stream")?,
    );
    let (conversation, tools) = input::conversation(&body)?;
    request.prompt = Prompt::Chat(conversation);
    let top = logprobs::alternatives(&body, "top_logprobs")?;
    let includes =
        fields::strings(&body, "include")?.contains(&"message.output_text.logprobs".into());
    request.sampling.n_probs = top.filter(|&count| count > 0).or(includes.then_some(0));
    request.overflow = match body.get::<String>("truncation")?.as_deref() {
        None => None,
        Some(choice @ ("auto" | "disabled")) => Some(fields::truncation(choice == "auto")),
        Some(_) => return Err(ApiError::invalid("truncation", "use auto or disabled")),
    };

    let model = server.models.lease_for(&body).await?;
    let name_field =
        |error: ApiError| fields::name_grammar(&body, error.renaming("messages", "input"));
    let mut generation = Generation::start(&server, model, request)
        .await
        .map_err(name_field)?;
    let mut response = ResponseBuilder::new(&body, &generation, tools);
    if is_stream {
        return Ok(stream::respond(generation, response));
    }
    generation
        .for_each(|event| response.absorb(event, &mut |_| ()))
        .await?;
    Ok(http::json(response.object))
}

pub async fn count_tokens(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    body.refuse(REFUSED)?;
    let prompt = Prompt::Chat(input::conversation(&body)?.0);
    let model = server.models.lease_for(&body).await?;
    let tokens = blocking(move || model.engine().encode(&prompt)).await??;
    Ok(http::json(
        json!({ "object": "response.input_tokens", "input_tokens": tokens.len() }),
    ))
}
