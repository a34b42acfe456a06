//! `/v1/chat/completions` and `/v1/completions`

use axum::extract::State;
use kiln_engine::Prompt;
use kiln_wire::openai::{ChunkEncoder, Endpoint, conversation};
use serde_json::json;

use crate::generation::Generation;
use crate::http::{self, ApiResult, JsonBody};
use crate::{SharedState, blocking, fields, stream};

pub async fn create<E: Endpoint>(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let (endpoint, options) = E::parse(&body)?;
    let model = server.models.lease_for(&body).await?;
    let started = Generation::start_with(&server, model, |engine| endpoint.prepare(engine)).await;
    let (mut generation, format) = started.map_err(|error| fields::name_grammar(&body, error))?;
    let mut chunks = ChunkEncoder::new(
        format,
        generation.choices(),
        options,
        generation.model.name(),
    );
    Ok(match chunks.is_stream() {
        true => stream::respond(generation, chunks),
        false => http::json(chunks.whole(&generation.complete().await?)),
    })
}

pub async fn count_tokens(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let prompt = Prompt::Chat(conversation(&body)?);
    let model = server.models.lease_for(&body).await?;
    let tokens = blocking(move || model.engine().encode(&prompt)).await??;
    Ok(http::json(
        json!({ "object": "response.input_tokens", "input_tokens": tokens.len() }),
    ))
}
