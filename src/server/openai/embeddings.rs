//! `/v1/embeddings`, and `/v1/rerank` as Jina, Cohere and llama.cpp have it.

use axum::extract::State;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use kiln_engine::{EmbedInput, EmbedRequest};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::{self, ApiError, ApiResult, JsonBody};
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
    let normalize = embedding::normalizes(&body)?;
    let model = server.models.lease_for(&body).await?;
    let embeddings = embedding::embed(&model, move |engine| {
        Ok(EmbedRequest {
            dimensions,
            normalize,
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

fn usage(tokens: usize) -> Value {
    json!({ "prompt_tokens": tokens, "total_tokens": tokens })
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with a text")]
enum Document {
    Text(String),
    Object { text: String },
}

/// Each pair holds a copy of the query, so the total size of the copies is limited.
const MAX_TOTAL_QUERY_BYTES: usize = 64 << 20;

/// With `texts` in place of `documents`, it answers as Text Embeddings Inference does.
pub async fn rerank(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let is_tei = !body.at("texts").is_null();
    let field = if is_tei { "texts" } else { "documents" };
    let query: String = body.require("query")?;
    let text = |(Document::Text(text) | Document::Object { text })| text;
    let documents: Vec<_> = body
        .require::<Vec<_>>(field)?
        .into_iter()
        .map(text)
        .collect();
    embedding::check_count(field, documents.len())?;
    if query.len() * documents.len() > MAX_TOTAL_QUERY_BYTES {
        return Err(ApiError::invalid(
            "query",
            "it is too long for so many documents; send fewer",
        ));
    }
    let top_n = body.get("top_n")?.unwrap_or(usize::MAX);
    let returns_text = body.flag("return_documents")? || body.flag("return_text")?;
    let pair = |document: &String| EmbedInput::Pair {
        query: query.clone(),
        document: document.clone(),
    };
    let request = EmbedRequest {
        inputs: documents.iter().map(pair).collect(),
        normalize: false,
        truncate: body.flag("truncate")?,
        dimensions: None,
    };
    let model = server.models.lease_for(&body).await?;
    let scores = embedding::embed(&model, |_| Ok(request)).await?;

    let mut ranked: Vec<_> = scores
        .rows
        .iter()
        .map(|row| model.engine().relevance(row))
        .enumerate()
        .collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let result =
        |(index, score): (usize, f32)| match (is_tei, returns_text.then(|| &documents[index])) {
            (true, text) => json!({ "index": index, "score": score, "text": text }),
            (false, None) => json!({ "index": index, "relevance_score": score }),
            (false, text) => {
                json!({ "index": index, "relevance_score": score, "document": { "text": text } })
            }
        };
    let results: Value = ranked.into_iter().take(top_n).map(result).collect();
    Ok(http::json(match is_tei {
        true => results,
        false => {
            let usage = usage(scores.tokens);
            json!({ "object": "list", "model": model.name(), "results": results, "usage": usage })
        }
    }))
}
