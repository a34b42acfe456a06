//! `/api/embed`, and the older `/api/embeddings`

use std::time::Instant;

use axum::extract::State;
use kiln_engine::{EmbedInput, EmbedRequest, Embeddings};
use serde_json::json;

use super::options;
use super::reply::nanoseconds;
use crate::http::{self, ApiResult, JsonBody};
use crate::models::Lease;
use crate::{SharedState, embedding, fields};

pub async fn embed(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let (arrived, request) = (Instant::now(), request(&body, "input")?);
    let model = server.models.lease(options::lease_request(&body)?).await?;
    let load_time = arrived.elapsed();
    let Embeddings { rows, tokens } = run(&model, request).await?;
    Ok(http::json(json!({
        "model": model.name(),
        "embeddings": rows,
        "total_duration": nanoseconds(arrived.elapsed()),
        "load_duration": nanoseconds(load_time),
        "prompt_eval_count": tokens,
    })))
}

/// Unlike `/api/embed`, this endpoint does not normalise its vector.
pub async fn embed_one(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    body.get::<String>("prompt")?;
    let request = EmbedRequest {
        normalize: false,
        ..request(&body, "prompt")?
    };
    let model = server.models.lease(options::lease_request(&body)?).await?;
    Ok(http::json(
        json!({ "embedding": run(&model, request).await?.rows.concat() }),
    ))
}

fn request(body: &JsonBody, field: &str) -> ApiResult<EmbedRequest> {
    let texts = if body.at(field) == "" {
        Vec::new()
    } else {
        fields::strings(body, field)?
    };
    Ok(EmbedRequest {
        inputs: texts.into_iter().map(EmbedInput::Text).collect(),
        normalize: true,
        // Truncation is this API's documented default, which its clients rely on.
        truncate: body.get("truncate")?.unwrap_or(true).then(Default::default),
        dimensions: body.get("dimensions")?.filter(|&count| count > 0),
    })
}

/// With no input, a request only loads the model.
async fn run(model: &Lease, request: EmbedRequest) -> ApiResult<Embeddings> {
    embedding::check_pooled(model)?;
    match request.inputs.is_empty() {
        true => Ok(Embeddings {
            rows: Vec::new(),
            tokens: 0,
        }),
        false => embedding::embed(model, |_| Ok(request)).await,
    }
}
