//! Ollama's API.

mod embed;
mod generate;
mod models;
mod options;
mod pull;
mod reply;

use axum::Router;
use axum::routing::{get, post};
use serde_json::json;

use super::{SharedState, http};

/// The release of Ollama whose API this follows. Clients enable features according to it.
const VERSION: &str = "0.13.0";

pub fn routes() -> Router<SharedState> {
    let version =
        async || http::json(json!({ "version": VERSION, "kiln": env!("CARGO_PKG_VERSION") }));
    Router::new()
        .route("/api/chat", post(generate::chat))
        .route("/api/generate", post(generate::generate))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embed_one))
        .route("/api/tags", get(models::tags))
        .route("/api/show", post(models::show))
        .route("/api/ps", get(models::running))
        .route("/api/pull", post(pull::pull))
        .route("/api/version", get(version))
}
