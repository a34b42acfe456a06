//! `/v1/embeddings`

use axum::extract::State;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use kiln_engine::EmbedRequest;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::{self, ApiResult, JsonBody};
use crate::{SharedState, embedding, inputs};

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    Base64,
}

pub async fn create(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let (inputs, dimensions) = (inputs::list(&body, "input")?, body.get("dimensions")?);
    let is_base64 = body.get("encoding_format")? == Some(EncodingFormat::Base64);
    let (normalize, truncate) = (
        embedding::normalizes(&body)?,
        embedding::truncation(&body, false)?,
    );
    let model = server.models.lease_for(&body).await?;
    embedding::check_pooled(&model)?;
    let embeddings = embedding::embed(&model, move |engine| {
        Ok(EmbedRequest {
            dimensions,
            normalize,
            truncate,
            ..embedding::request(engine, &inputs)?
        })
    });
    let embeddings = embeddings.await?;
    let item = |(index, row): (usize, &Vec<f32>)| {
        let embedding = match is_base64 {
            true => {
                json!(STANDARD.encode(Vec::from_iter(row.iter().flat_map(|x| x.to_le_bytes()))))
            }
            false => json!(row),
        };
        json!({ "object": "embedding", "index": index, "embedding": embedding })
    };
    Ok(http::json(json!({
        "object": "list",
        "model": model.name(),
        "data": embeddings.rows.iter().enumerate().map(item).collect::<Value>(),
        "usage": usage(embeddings.tokens),
    })))
}

pub fn usage(tokens: usize) -> Value {
    json!({ "prompt_tokens": tokens, "total_tokens": tokens })
}
