//! Embeddings and scores, for every API that has them.

use kiln_engine::{EmbedInput, EmbedRequest, Embeddings, Engine};
use kiln_text::EncodeOptions;
use tokio::sync::oneshot;

use super::blocking;
use super::http::{Answer, ApiError, Body};
use super::inputs::Mixed;
use super::models::Lease;

/// OpenAI's limit.
pub const MAX_INPUTS: usize = 2048;

/// `build` runs on the thread that goes on to tokenize. Dropping the future stops the work.
pub async fn embed(
    model: &Lease,
    build: impl FnOnce(&Engine) -> Answer<EmbedRequest> + Send + 'static,
) -> Answer<Embeddings> {
    let ((sender, result), lease) = (oneshot::channel(), model.clone());
    let submit = move || {
        let request = build(lease.engine())?;
        check_count("input", request.inputs.len())?;
        Answer::Ok(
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

pub fn check_count(field: &str, count: usize) -> Answer<()> {
    match count {
        1..=MAX_INPUTS => Ok(()),
        _ => Err(ApiError::invalid(
            field,
            format!("give 1 to {MAX_INPUTS} texts, not {count}"),
        )),
    }
}

/// Of length 1, and never cut short, until the caller says otherwise.
pub fn request(engine: &Engine, inputs: &[Mixed]) -> Answer<EmbedRequest> {
    let options = EncodeOptions {
        add_special: true,
        parse_special: false,
    };
    let input = |input: &Mixed| match input.as_text() {
        Some(text) => Ok(EmbedInput::Text(text.into())),
        None => input.encode(engine, options).map(EmbedInput::Tokens),
    };
    Ok(EmbedRequest {
        inputs: inputs.iter().map(input).collect::<Answer<_>>()?,
        normalize: true,
        truncate: false,
        dimensions: None,
    })
}

/// llama.cpp's field, in which 2 is the Euclidean norm and -1 is none.
pub fn normalizes(body: &Body) -> Answer<bool> {
    match body.get::<i64>("embd_normalize")? {
        None | Some(2) => Ok(true),
        Some(-1) => Ok(false),
        Some(_) => Err(ApiError::invalid("embd_normalize", "use 2, or -1 for none")),
    }
}
