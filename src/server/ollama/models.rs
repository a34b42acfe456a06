//! `/api/tags`, `/api/show` and `/api/ps`

use std::time::{Duration, Instant};

use axum::extract::State;
use serde_json::{Value, json};

use crate::SharedState;
use crate::http::{self, ApiResult, JsonBody};
use crate::models::ModelCard;

/// The format has no "never", so Ollama too gives a far date.
const FAR_FUTURE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub async fn tags(State(server): State<SharedState>) -> ApiResult {
    let cards = server
        .models
        .with_catalog(|catalog| catalog.cards())
        .await?;
    let models: Value = cards
        .iter()
        .map(|(name, card)| summary(name, card))
        .collect();
    Ok(http::json(json!({ "models": models })))
}

pub async fn show(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let (entry, card) = server
        .models
        .card(body.get("model")?.or(body.get("name")?))
        .await?;
    let mut info = card.keys.clone();
    info.insert("general.parameter_count".into(), card.parameters.into());
    let mut shown = json!({
        "modified_at": card.modified.to_rfc3339(),
        "template": card.template,
        "license": card.keys.get("general.license").and_then(Value::as_str).unwrap_or_default(),
        "details": details(&card),
        "model_info": info,
    });
    server.models.with_engine(&entry.name, |engine| {
        shown["capabilities"] = card.capabilities(engine).into();
        // A client learns from this how long a prompt may be.
        shown["parameters"] = engine
            .map(|it| format!("num_ctx {}", it.info().context))
            .unwrap_or_default()
            .into();
    });
    Ok(http::json(shown))
}

pub async fn running(State(server): State<SharedState>) -> ApiResult {
    let loaded = server
        .models
        .each_loaded(|it| (it.entry.clone(), it.engine().info().clone(), it.expires()));
    let models = server.models.with_catalog(move |catalog| {
        let describe = |(entry, info, expires): (_, kiln_engine::EngineInfo, Option<Instant>)| {
            let card = catalog.card(&entry)?;
            let mut model = summary(&entry.name, &card);
            let left = expires.map_or(FAR_FUTURE, |time| time - Instant::now());
            let state = json!({
                "size": info.memory,
                "size_vram": if info.device.starts_with("CPU") { 0 } else { info.memory },
                "context_length": info.context,
                "expires_at": (chrono::Utc::now() + left).to_rfc3339(),
            });
            http::merge(&mut model, state);
            Ok(model)
        };
        loaded
            .into_iter()
            .map(describe)
            .collect::<ApiResult<Value>>()
    });
    Ok(http::json(json!({ "models": models.await? })))
}

fn summary(name: &str, card: &ModelCard) -> Value {
    json!({
        "name": name,
        "model": name,
        "modified_at": card.modified.to_rfc3339(),
        "size": card.bytes,
        "digest": card.digest,
        "details": details(card),
    })
}

fn details(card: &ModelCard) -> Value {
    let size = match card.parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count @ 1e6.. => format!("{:.0}M", count / 1e6),
        count => format!("{:.0}K", count / 1e3),
    };
    json!({
        "parent_model": "",
        "format": "gguf",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": size,
        "quantization_level": card.quantisation,
    })
}
