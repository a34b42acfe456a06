//! Ranking, as Jina, llama.cpp, Cohere and Text Embeddings Inference each have it.

use axum::extract::State;
use kiln_engine::{EmbedInput, EmbedRequest, Engine, Truncation};
use kiln_text::EncodeOptions;
use serde::Deserialize;
use serde_json::{Value, json};

use super::embeddings::usage;
use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::{SharedState, embedding, new_id};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with a text")]
enum Document {
    Text(String),
    Object { text: String },
}

/// Each pair holds a copy of the query, so the total size of the copies is limited.
const MAX_TOTAL_QUERY_BYTES: usize = 64 << 20;

pub async fn create(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    rank(&server, &body, embedding::truncation(&body, false)?).await
}

/// Cohere's clients count on long documents being cut.
pub async fn cohere(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    rank(&server, &body, embedding::truncation(&body, true)?).await
}

/// With `texts` in place of `documents`, it answers as Text Embeddings Inference does.
async fn rank(server: &SharedState, body: &JsonBody, truncate: Option<Truncation>) -> ApiResult {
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
    let (texts, most_tokens) = (documents.clone(), body.get("max_tokens_per_doc")?);
    let model = server.models.lease_for(body).await?;
    let scores = embedding::embed(&model, move |engine| {
        let pair = |text| {
            let (query, document) = (query.clone(), first_tokens(engine, text, most_tokens)?);
            Ok(EmbedInput::Pair { query, document })
        };
        Ok(EmbedRequest {
            inputs: texts.into_iter().map(pair).collect::<ApiResult<_>>()?,
            normalize: false,
            truncate,
            dimensions: None,
        })
    });
    let scores = scores.await?;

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
            json!({
                "id": new_id("rerank-"),
                "object": "list",
                "model": model.name(),
                "results": results,
                "usage": usage,
                "meta": { "tokens": { "input_tokens": scores.tokens } },
            })
        }
    }))
}

/// Cuts a text to at most `most` tokens.
fn first_tokens(engine: &Engine, mut text: String, most: Option<usize>) -> ApiResult<String> {
    let Some(most) = most.filter(|&most| most < text.len().min(engine.info().context)) else {
        return Ok(text);
    };
    let tokenizer = engine.tokenizer();
    text.truncate(
        tokenizer
            .excess(&text, most)
            .map_or(text.len(), |excess| excess.prefix),
    );
    let options = EncodeOptions {
        add_special: false,
        parse_special: false,
    };
    Ok(match tokenizer.encode(text.as_bytes(), options)? {
        tokens if tokens.len() > most => tokenizer.decode(&tokens[..most])?,
        _ => text,
    })
}
