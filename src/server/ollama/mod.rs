//! Ollama's API.

mod embed;
mod generate;
mod manage;
mod models;
mod options;
mod reply;
mod task;
mod upload;

use axum::Router;
use axum::routing::{delete, get, post};
use serde_json::json;

use super::{SharedState, http};

pub use manage::{pull_model, require_pull};
pub use options::parse_duration;
pub use task::task_permit;

/// The release of Ollama whose source this follows. Clients enable features according to it.
const VERSION: &str = "0.33.0";

#[derive(Default)]
pub struct OllamaOptions {
    pub allow_pull: bool,
    /// Whether clients may create, copy and delete models.
    pub allow_manage: bool,
    /// The most bytes that uploads may take while they wait to become models.
    pub upload_limit: u64,
    /// Whether the server stands in for Ollama. Its root then answers as Ollama's does, and this API
    /// drops the oldest turns of a conversation that is too long.
    pub is_stand_in: bool,
}

pub fn routes() -> Router<SharedState> {
    let version =
        async || http::json(json!({ "version": VERSION, "kiln": env!("CARGO_PKG_VERSION") }));
    let status = async || http::json(json!({ "cloud": { "disabled": true, "source": "none" } }));
    Router::new()
        .route("/api/chat", post(generate::chat))
        .route("/api/generate", post(generate::generate))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embed_one))
        .route("/api/tags", get(models::tags))
        .route("/api/show", post(models::show))
        .route("/api/ps", get(models::running))
        .route("/api/version", get(version))
        .route("/api/status", get(status))
}

/// The routes that change the store.
pub fn store_routes() -> Router<SharedState> {
    Router::new()
        .route("/api/pull", post(manage::pull))
        .route("/api/create", post(manage::create))
        .route("/api/copy", post(manage::copy))
        .route("/api/delete", delete(manage::delete))
        .route(
            "/api/blobs/{digest}",
            post(upload::receive).head(upload::exists),
        )
}
