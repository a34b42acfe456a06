//! `/tokenize`, `/detokenize` and `/apply-template`

use axum::extract::State;
use axum::http::StatusCode;
use kiln_engine::Prompt;
use kiln_engine::media::is_media;
use kiln_text::EncodeOptions;
use serde_json::{Value, json};

use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::inputs::TextOrTokens;
use crate::{SharedState, blocking, openai};

enum TokenizeInput {
    Text(TextOrTokens),
    Chat(Box<Prompt>),
}

/// vLLM's clients and router send `prompt` or `messages`, and get the tokens that a completion
/// would see.
pub async fn tokenize(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let is_vllm = body.at("content").is_null() && !body.at("prompt").is_null();
    let input = match body.at("messages").is_null() {
        true => TokenizeInput::Text(body.require(if is_vllm { "prompt" } else { "content" })?),
        false => TokenizeInput::Chat(Prompt::Chat(openai::conversation(&body)?).into()),
    };
    let add_special = body.get("add_special")?.or(body.get("add_special_tokens")?);
    let options = EncodeOptions {
        add_special: add_special.unwrap_or(is_vllm),
        parse_special: body.get("parse_special")?.unwrap_or(true),
    };
    let with_pieces = body.flag("with_pieces")?;
    let model = server.models.lease_for(&body).await?;
    let work = move || {
        let (engine, tokenizer) = (model.engine(), model.engine().tokenizer());
        let tokens = match input {
            TokenizeInput::Text(text) => text.encode(engine, options)?,
            TokenizeInput::Chat(prompt) => match engine.encode(&prompt)? {
                tokens if tokens.iter().copied().any(is_media) => {
                    let fault = "a picture or a sound has no token ids; count its tokens with \
                                 /v1/chat/completions/input_tokens";
                    return Err(ApiError::invalid("messages", fault));
                }
                tokens => tokens,
            },
        };
        (tokenizer.check(&tokens)).map_err(|error| {
            ApiError::from_error(StatusCode::BAD_REQUEST, error).in_field("content")
        })?;
        let describe =
            |&id: &u32| match with_pieces.then(|| String::from_utf8(tokenizer.token_bytes(id))) {
                None => json!(id),
                Some(Ok(text)) => json!({ "id": id, "piece": text }),
                Some(Err(fragment)) => json!({ "id": id, "piece": fragment.as_bytes() }),
            };
        // Tokens are serialised one by one, since a JSON tree of millions would take many times the
        // memory of its text.
        let items: Vec<_> = tokens.iter().map(|id| describe(id).to_string()).collect();
        let (items, count, context) = (items.join(","), tokens.len(), engine.info().context);
        Ok(http::json(format!(
            r#"{{"tokens":[{items}],"count":{count},"max_model_len":{context}}}"#
        )))
    };
    blocking(work).await?
}

pub async fn detokenize(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let tokens: Vec<u32> = body.require("tokens")?;
    let model = server.models.lease_for(&body).await?;
    let work = move || {
        let content = model.engine().tokenizer().decode(&tokens);
        let content = content.map_err(|error| {
            ApiError::from_error(StatusCode::BAD_REQUEST, error).in_field("tokens")
        })?;
        Ok(http::json(json!({ "content": content })))
    };
    blocking(work).await?
}

/// The prompt has a marker for each file, so that `/completion` takes it with the same files.
pub async fn apply_template(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let conversation = openai::conversation(&body)?;
    let model = server.models.lease_for(&body).await?;
    let prompt = blocking(move || model.engine().render(conversation)).await??;
    Ok(http::json(Value::from_iter([("prompt", prompt)])))
}
