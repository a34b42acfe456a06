//! Embeddings and scores, for every API that has them.

use kiln_engine::{EmbedInput, EmbedRequest, Embeddings, Engine};
use kiln_text::EncodeOptions;
use tokio::sync::oneshot;

use super::blocking;
use super::http::{ApiError, ApiResult, JsonBody};
use super::inputs::TextOrTokens;
use super::models::Lease;

/// The most inputs in one request. OpenAI has the same limit.
pub const MAX_INPUTS: usize = 2048;

/// Computes embeddings or scores. `build` may block, because it runs on the thread that goes on to
/// tokenize. Dropping the future cancels the work.
pub async fn embed(
    model: &Lease,
    build: impl FnOnce(&Engine) -> ApiResult<EmbedRequest> + Send + 'static,
) -> ApiResult<Embeddings> {
    let ((sender, result), lease) = (oneshot::channel(), model.clone());
    let submit = move || {
        let request = build(lease.engine())?;
        check_count("input", request.inputs.len())?;
        ApiResult::Ok(
            lease
                .engine()
                .embed(request, |rows| drop(sender.send(rows)))?,
        )
    };
    let _ticket = blocking(submit).await??;
    let stopped = |_| ApiError::internal("the engine stopped before the embeddings were done");
    let embeddings = result.await.map_err(stopped)??;
    tracing::info!(
        "{}: {} inputs of {} tokens in all",
        model.name(),
        embeddings.rows.len(),
        embeddings.tokens
    );
    Ok(embeddings)
}

pub fn check_count(field: &str, count: usize) -> ApiResult<()> {
    match count {
        1..=MAX_INPUTS => Ok(()),
        _ => Err(ApiError::invalid(
            field,
            format!("give 1 to {MAX_INPUTS} texts, not {count}"),
        )),
    }
}

/// Builds a request for unit-length vectors, without truncation. The caller may override both.
pub fn request(engine: &Engine, inputs: &[TextOrTokens]) -> ApiResult<EmbedRequest> {
    let options = EncodeOptions {
        add_special: true,
        parse_special: false,
    };
    let input = |input: &TextOrTokens| match input.as_text() {
        Some(text) => Ok(EmbedInput::Text(text.into())),
        None => input.encode(engine, options).map(EmbedInput::Tokens),
    };
    Ok(EmbedRequest {
        inputs: inputs.iter().map(input).collect::<ApiResult<_>>()?,
        normalize: true,
        truncate: false,
        dimensions: None,
    })
}

/// Reads llama.cpp's `embd_normalize`, in which 2 is the Euclidean norm and -1 is none.
pub fn normalizes(body: &JsonBody) -> ApiResult<bool> {
    match body.get::<i64>("embd_normalize")? {
        None | Some(2) => Ok(true),
        Some(-1) => Ok(false),
        Some(_) => Err(ApiError::invalid("embd_normalize", "use 2, or -1 for none")),
    }
}
