//! `/api/tags`, `/api/show` and `/api/ps`

use std::time::{Duration, Instant};

use axum::extract::State;
use kiln_formats::gguf::TensorInfo;
use kiln_store::Modelfile;
use kiln_text::ChatTemplate;
use serde_json::{Value, json};

use super::options::model_name;
use crate::SharedState;
use crate::http::{self, ApiResult, JsonBody};
use crate::models::{ModelCard, ServedModel};

/// The format has no "never", so Ollama too gives a far date.
const FAR_FUTURE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub async fn tags(State(server): State<SharedState>) -> ApiResult {
    let cards = server
        .models
        .with_catalog(|catalog| catalog.cards())
        .await?;
    let models: Value = cards
        .iter()
        .map(|(name, card)| {
            let mut model = summary(name, card);
            let capabilities = server.models.with_engine(name, |it| card.capabilities(it));
            model["capabilities"] = capabilities.into();
            model
        })
        .collect();
    Ok(http::json(json!({ "models": models })))
}

pub async fn show(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let (entry, card) = server.models.card(model_name(&body)?).await?;
    let read = |engine: Option<&_>| (card.capabilities(engine), card.context(engine));
    let (capabilities, context) = server.models.with_engine(&entry.name, read);
    let ServedModel {
        files,
        settings,
        template,
        ..
    } = &card.served;

    // Clients learn how long a prompt may be from one of these two places.
    let (mut info, mut served) = (card.keys.clone(), settings.clone());
    info.insert(
        format!("{}.context_length", card.architecture),
        context.into(),
    );
    served.parameters.insert("num_ctx".into(), context.into());
    info.insert("general.parameter_count".into(), card.parameters.into());
    let parameters = served
        .parameter_values()
        .map(|(name, value)| format!("{name:30} {value}"));
    let license = match &settings.license[..] {
        [] => card
            .keys
            .get("general.license")
            .and_then(Value::as_str)
            .unwrap_or_default()
            .into(),
        texts => texts.join("\n"),
    };
    let mut shown = json!({
        "modified_at": card.modified.to_rfc3339(),
        "modelfile": Modelfile::of(files, settings.clone()).to_string(),
        "parameters": Vec::from_iter(parameters).join("\n"),
        "template": template.as_ref().map_or("", ChatTemplate::source),
        "license": license,
        "details": details(&card),
        "model_info": info,
        "capabilities": capabilities,
    });
    let optional = [
        ("system", json!(settings.system)),
        ("renderer", json!(settings.renderer)),
        ("parser", json!(settings.parser)),
        ("requires", json!(settings.requires)),
        (
            "messages",
            json!(Some(&settings.messages).filter(|it| !it.is_empty())),
        ),
    ];
    http::merge(
        &mut shown,
        optional
            .into_iter()
            .filter(|(_, it)| !it.is_null())
            .collect(),
    );
    if body.flag("verbose")? {
        let tensor =
            |it: &TensorInfo| json!({ "name": it.name, "type": it.format.name, "shape": it.dims });
        shown["tensors"] = card.tensors.iter().map(tensor).collect();
    }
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
        "parent_model": card.served.settings.parent.as_deref().unwrap_or_default(),
        "format": "gguf",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": size,
        "quantization_level": card.quantisation,
    })
}
