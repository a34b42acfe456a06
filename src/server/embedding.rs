//! Embeddings and scores, for every API that has them.

use kiln_engine::models::Pooling;
use kiln_engine::{EmbedInput, EmbedRequest, Embeddings, Engine, Truncation};
use kiln_text::EncodeOptions;
use tokio::sync::oneshot;

use super::http::{ApiError, ApiResult, JsonBody};
use super::inputs::TextOrTokens;
use super::models::Lease;
use super::{blocking, fields};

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
        truncate: None,
        dimensions: None,
    })
}

/// Refuses a model that gives a row for each token, for an API that has no place for those.
pub fn check_pooled(model: &Lease) -> ApiResult<()> {
    let fault = "it does not pool, and this API has one vector for each text; use /embeddings";
    match model.engine().info().pooling {
        Some(Pooling::None) => Err(ApiError::invalid("model", fault)),
        _ => Ok(()),
    }
}

/// Reads how an input that is too long is cut: `truncate`, as a flag or in Cohere's words, with the
/// direction of Text Embeddings Inference, or vLLM's `truncate_prompt_tokens` and its side.
pub fn truncation(body: &JsonBody, by_default: bool) -> ApiResult<Option<Truncation>> {
    const VLLM: &str = "truncate_prompt_tokens";
    body.refuse(&[("lora", "embeddings use the adapters as they were loaded")])?;
    let says = |field, word: &str| {
        body.at(field)
            .as_str()
            .is_some_and(|it| it.eq_ignore_ascii_case(word))
    };
    let is_wanted = match ["none", "end", "start"].map(|word| says("truncate", word)) {
        [true, ..] => false,
        [_, false, false] => {
            (body.get("truncate")?).unwrap_or(by_default || !body.at(VLLM).is_null())
        }
        _ => true,
    };
    Ok(is_wanted.then_some(Truncation {
        tokens: fields::token_limit(body, VLLM)?,
        drops_start: says("truncate", "start")
            || says("truncation_direction", "left")
            || says("truncation_side", "left"),
    }))
}

/// Reads llama.cpp's `embd_normalize`, in which 2 is the Euclidean norm and -1 is none.
pub fn normalizes(body: &JsonBody) -> ApiResult<bool> {
    match body.get::<i64>("embd_normalize")? {
        None | Some(2) => Ok(true),
        Some(-1) => Ok(false),
        Some(_) => Err(ApiError::invalid("embd_normalize", "use 2, or -1 for none")),
    }
}
