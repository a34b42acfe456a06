//! `/v1/models`, with the fields that OpenAI's and Anthropic's clients each require.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use kiln_base::media::MediaKind;
use serde_json::{Value, json};

use crate::SharedState;
use crate::http::{self, ApiError, ApiResult};
use crate::models::ModelCard;

pub async fn list(State(server): State<SharedState>) -> ApiResult {
    let cards = server
        .models
        .with_catalog(|catalog| catalog.cards())
        .await?;
    let data: Value = cards
        .iter()
        .map(|(name, card)| describe(&server, name, card))
        .collect();
    let (first, last) = (cards.first().map(|it| &it.0), cards.last().map(|it| &it.0));
    Ok(http::json(json!({
        "object": "list",
        "data": data,
        "has_more": false,
        "first_id": first,
        "last_id": last,
    })))
}

pub async fn retrieve(
    State(server): State<SharedState>,
    name: Result<Path<String>, PathRejection>,
) -> ApiResult {
    let Path(name) = name.map_err(|_| ApiError::invalid("model", "the name is not UTF-8"))?;
    let (entry, card) = server.models.card(Some(name)).await?;
    Ok(http::json(describe(&server, &entry.name, &card)))
}

fn describe(server: &SharedState, name: &str, card: &ModelCard) -> Value {
    server.models.with_engine(name, |engine| {
        let context = card.context(engine);
        let media = card.media(engine).into_iter().map(MediaKind::name);
        let inputs = Vec::from_iter(["text"].into_iter().chain(media));
        json!({
            "id": name,
            "object": "model",
            "created": card.modified.timestamp(),
            "owned_by": "kiln",
            "type": "model",
            "display_name": name,
            "created_at": card.modified.to_rfc3339(),
            "lifecycle": "active",
            "max_input_tokens": context,
            // Agents learn when to compact from vLLM's `max_model_len` or llama.cpp's `meta.n_ctx`.
            "max_model_len": context,
            "meta": {
                "n_ctx": context,
                "n_ctx_train": card.trained_context,
                "n_params": card.parameters,
                "size": card.bytes,
                "capabilities": card.capabilities(engine),
            },
            "architecture": { "input_modalities": inputs, "output_modalities": ["text"] },
            "status": { "value": if engine.is_some() { "loaded" } else { "unloaded" } },
        })
    })
}
