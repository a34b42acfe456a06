//! OpenAI's API, with the fields that llama.cpp adds to it.

mod batch;
mod completions;
mod embeddings;
mod models;
mod rerank;
mod responses;
mod transcriptions;

use axum::Router;
use axum::routing::{get, post};
use kiln_wire::openai::{ChatCompletion, TextCompletion};

use super::SharedState;

pub use batch::{BatchFailure, BatchRequest, batch_result};
pub use kiln_wire::openai::{conversation, tools};
pub use responses::ResponseStore;

pub fn routes() -> Router<SharedState> {
    let common = Router::new()
        .route(
            "/chat/completions",
            post(completions::create::<ChatCompletion>),
        )
        .route(
            "/chat/completions/input_tokens",
            post(completions::count_tokens),
        )
        .route(
            "/responses/{id}",
            get(responses::retrieve).delete(responses::delete),
        )
        .route("/responses", post(responses::create))
        .route("/responses/input_tokens", post(responses::count_tokens))
        .route("/audio/transcriptions", post(transcriptions::create))
        .route("/rerank", post(rerank::create))
        .route("/reranking", post(rerank::create))
        .route("/models", get(models::list));
    // Without `/v1`, `/completions` and `/embeddings` are llama.cpp's own.
    let versioned = Router::new()
        .route("/completions", post(completions::create::<TextCompletion>))
        .route("/embeddings", post(embeddings::create))
        .route("/models/{*name}", get(models::retrieve));
    let routes = common.clone().nest("/v1", versioned.merge(common));
    routes.route("/v2/rerank", post(rerank::cohere))
}
