//! Anthropic's Messages API.

mod input;
mod output;

use axum::Router;
use axum::extract::State;
use axum::routing::post;
use kiln_engine::Prompt;
use kiln_text::Conversation;
use serde_json::json;

use super::generation::Generation;
use super::http::{self, ApiError, ApiResult, JsonBody};
use super::models::Lease;
use super::{SharedState, blocking, fields, stream};
use output::MessageBuilder;

pub fn routes() -> Router<SharedState> {
    Router::new()
        .route("/v1/messages", post(create))
        .route("/v1/messages/count_tokens", post(count_tokens))
}

async fn create(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let (mut request, is_stream) = (
        fields::single(fields::request(&body)?)?,
        body.flag("stream")?,
    );
    request
        .stop
        .extend(fields::strings(&body, "stop_sequences")?);
    let conversation = input::conversation(&body)?;
    let model = server.models.lease_for(&body).await?;
    request.prompt = prompt(conversation, &model);
    let name_field =
        |error: ApiError| fields::name_grammar(&body, error.renaming("stop", "stop_sequences"));
    let mut generation = Generation::start(&server, model, request)
        .await
        .map_err(name_field)?;
    let mut reply = MessageBuilder::new(&generation);
    if is_stream {
        return Ok(stream::respond(generation, reply));
    }
    generation
        .for_each(|event| reply.absorb(event, |_| ()))
        .await?;
    Ok(http::json(reply.message))
}

async fn count_tokens(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let conversation = input::conversation(&body)?;
    let model = server.models.lease_for(&body).await?;
    let tokens = blocking(move || model.engine().encode(&prompt(conversation, &model))).await??;
    Ok(http::json(json!({ "input_tokens": tokens.len() })))
}

/// Turns reasoning off by default, because Anthropic's models think only when asked to, and its
/// clients expect the text in `content[0]`.
fn prompt(mut conversation: Conversation, model: &Lease) -> Prompt {
    if !model
        .engine()
        .defaults()
        .arguments
        .contains_key("enable_thinking")
    {
        fields::set_thinking(&mut conversation, false);
    }
    Prompt::Chat(conversation)
}
