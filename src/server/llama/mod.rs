//! llama.cpp's own endpoints.

mod completion;

mod tokens;

use axum::Router;
use axum::extract::{RawQuery, State};
use axum::routing::{get, post};
use kiln_engine::{EmbedRequest, Engine};
use kiln_text::sample;
use serde_json::{Value, json};

use super::http::{self, ApiError, ApiResult, JsonBody};
use super::models::LeaseRequest;
use super::{SharedState, embedding, inputs};

pub fn routes() -> Router<SharedState> {
    Router::new()
        .route("/completion", post(completion::complete))
        .route("/completions", post(completion::complete))
        .route("/infill", post(completion::infill))
        .route("/embedding", post(embed))
        .route("/embeddings", post(embed))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/apply-template", post(tokens::apply_template))
        .route("/props", get(props))
}

/// These routes need no API key.
pub fn health_routes() -> Router<SharedState> {
    let health = get(async |State(server): State<SharedState>| {
        server
            .models
            .health()
            .map(|()| http::json(json!({ "status": "ok" })))
    });
    Router::new()
        .route("/health", health.clone())
        .route("/v1/health", health)
}

async fn embed(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let field = if body.at("input").is_null() {
        "content"
    } else {
        "input"
    };
    let (inputs, normalize) = (inputs::list(&body, field)?, embedding::normalizes(&body)?);
    let dimensions = body.get("dimensions")?;
    let model = server.models.lease_for(&body).await?;
    let build = move |engine: &Engine| {
        Ok(EmbedRequest {
            dimensions,
            normalize,
            ..embedding::request(engine, &inputs)?
        })
    };
    let rows = embedding::embed(&model, build)
        .await?
        .rows
        .into_iter()
        .enumerate();
    Ok(http::json(
        rows.map(|(index, row)| json!({ "index": index, "embedding": [row] }))
            .collect::<Value>(),
    ))
}

async fn props(State(server): State<SharedState>, RawQuery(query): RawQuery) -> ApiResult {
    let parameter = |name| http::query_value(query.as_deref()?, name);
    let (entry, card) = server.models.card(parameter("model")).await?;
    let describe = |engine: &Engine| {
        let (info, tokenizer) = (engine.info(), engine.tokenizer());
        let spell = |key| {
            let bytes = engine
                .metadata()
                .require(key)
                .map(|id| tokenizer.token_bytes(id));
            String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
        };
        let params = settings(engine, sample::Settings::default(), None);
        http::json(json!({
            "default_generation_settings": { "params": params, "n_ctx": info.context },
            "total_slots": info.parallel,
            "model_alias": entry.name,
            "model_ftype": card.quantisation,
            "model_path": entry.path.to_string_lossy(),
            "modalities": { "vision": false, "audio": false, "video": false },
            "chat_template": engine.template().map_or("", |template| template.source()),
            "bos_token": spell("tokenizer.ggml.bos_token_id"),
            "eos_token": spell("tokenizer.ggml.eos_token_id"),
            "build_info": concat!("kiln-", env!("CARGO_PKG_VERSION")),
            "device": info.device,
        }))
    };
    if parameter("autoload").is_some_and(|it| it == "false") {
        let unloaded = || ApiError::invalid("model", "it is not loaded, and autoload is false");
        return server
            .models
            .with_engine(&entry.name, |engine| engine.map(describe))
            .ok_or_else(unloaded);
    }
    let name = Some(entry.name.clone());
    Ok(describe(
        server
            .models
            .lease(LeaseRequest {
                name,
                ..LeaseRequest::default()
            })
            .await?
            .engine(),
    ))
}

/// The settings that a request runs with, once the model's and Kiln's defaults are filled in.
fn settings(engine: &Engine, sampling: sample::Settings, max_tokens: Option<usize>) -> Value {
    let defaults = engine.defaults();
    let mut settings = json!(
        sampling
            .or(&defaults.sampling)
            .or(&sample::Settings::defaults())
    );
    let limit = max_tokens
        .or(defaults.max_tokens)
        .map_or(json!(-1), Value::from);
    (settings["n_predict"], settings["max_tokens"]) = (limit.clone(), limit);
    settings
}
