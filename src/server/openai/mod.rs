//! OpenAI's API, with the fields that llama.cpp adds to it.

mod chat;
mod chunks;
mod completions;
mod embeddings;
mod models;
mod responses;

use axum::Router;
use axum::routing::{get, post};

use super::SharedState;

pub use chat::{conversation, tools};

pub fn routes() -> Router<SharedState> {
    let common = Router::new()
        .route("/chat/completions", post(chat::create))
        .route("/responses", post(responses::create))
        .route("/responses/input_tokens", post(responses::count_tokens))
        .route("/rerank", post(embeddings::rerank))
        .route("/reranking", post(embeddings::rerank))
        .route("/models", get(models::list));
    // Without `/v1`, `/completions` and `/embeddings` are llama.cpp's own.
    let versioned = Router::new()
        .route("/completions", post(completions::create))
        .route("/embeddings", post(embeddings::create))
        .route("/models/{*name}", get(models::retrieve));
    common.clone().nest("/v1", versioned.merge(common))
}
