//! `/api/chat` and `/api/generate`

use std::time::Instant;

use axum::extract::State;
use kiln_engine::{Engine, Prompt, Request};
use kiln_text::{Infill, Message};

use super::options;
use super::reply::{OllamaEndpoint, ReplyBuilder};
use crate::generation::Generation;
use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::models::KeepAlive;
use crate::{SharedState, fields, inputs, openai, stream};

pub async fn chat(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let mut messages: Vec<Message> = body.get("messages")?.unwrap_or_default();
    if messages.is_empty() {
        return load_or_unload(&server, &body, OllamaEndpoint::Chat).await;
    }
    for (at, message) in messages.iter_mut().enumerate() {
        if body.at("messages")[at]["images"][0].is_null() {
            continue;
        } else if message.role != "tool" {
            return Err(ApiError::invalid(
                format!("messages[{at}].images"),
                fields::TEXT_ONLY,
            ));
        }
        message.content += &format!("\n{}", kiln_text::media_note("image"));
    }
    let mut conversation = fields::conversation(&body, "messages", messages)?;
    conversation.tools = openai::tools(&body)?;
    options::set_thinking(&body, &mut conversation)?;
    let prompt = Prompt::Chat(conversation);
    respond(&server, &body, OllamaEndpoint::Chat, |_, request| {
        Ok(Request { prompt, ..request })
    })
    .await
}

#[rustfmt::skip]
const REFUSED: &[(&str, &str)] = &[
    ("images", fields::TEXT_ONLY),
    ("template", "format the prompt yourself, and set raw"),
    ("context", "keep a conversation with /api/chat"),
];

pub async fn generate(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    body.refuse(REFUSED)?;
    let text = |field| body.get::<String>(field).map(Option::unwrap_or_default);
    let (prompt, suffix, system) = (text("prompt")?, text("suffix")?, text("system")?);
    if prompt.is_empty() && suffix.is_empty() {
        return load_or_unload(&server, &body, OllamaEndpoint::Generate).await;
    }
    let (is_raw, has_system) = (body.flag("raw")?, !system.is_empty());
    if is_raw && has_system {
        return Err(ApiError::invalid(
            "system",
            "a raw prompt has no place for it",
        ));
    }
    let system = has_system.then(|| Message::new("system", system));
    let messages = system
        .into_iter()
        .chain([Message::new("user", &prompt)])
        .collect();
    let mut conversation = fields::conversation(&body, "prompt", messages)?;
    options::set_thinking(&body, &mut conversation)?;
    let build = move |engine: &Engine, request| {
        if !suffix.is_empty() {
            return inputs::infill_request(
                engine,
                Infill {
                    prefix: prompt,
                    suffix,
                    ..Infill::default()
                },
                request,
            );
        }
        let prompt = match is_raw || (engine.template().is_none() && !has_system) {
            true => Prompt::Text(prompt),
            false => Prompt::Chat(conversation),
        };
        Ok(Request { prompt, ..request })
    };
    respond(&server, &body, OllamaEndpoint::Generate, build).await
}

async fn respond(
    server: &SharedState,
    body: &JsonBody,
    endpoint: OllamaEndpoint,
    build: impl FnOnce(&Engine, Request) -> ApiResult<Request> + Send + 'static,
) -> ApiResult {
    let (arrived, request) = (Instant::now(), options::request(body)?);
    let is_stream = body.get("stream")?.unwrap_or(true);
    let model = server.models.lease(options::lease_request(body)?).await?;
    let mut reply = ReplyBuilder::new(endpoint, &model, arrived);
    let context = request.context;
    let generation =
        Generation::start_with(server, model, |engine| Ok(vec![build(engine, request)?]));
    let mut generation = generation.await.map_err(|error| {
        fields::name_grammar(body, error.naming_context(context, "options.num_ctx"))
    })?;
    if is_stream {
        return Ok(stream::respond(generation, reply));
    }
    generation.for_each(|event| reply.absorb(event)).await?;
    Ok(http::json(reply.final_line()))
}

/// A request with no prompt loads its model, or unloads it if `keep_alive` is 0.
async fn load_or_unload(
    server: &SharedState,
    body: &JsonBody,
    endpoint: OllamaEndpoint,
) -> ApiResult {
    let mut lease_request = options::lease_request(body)?;
    let entry = server.models.find(lease_request.name.clone()).await?;
    let reason = if lease_request.keep_alive == Some(KeepAlive::from_seconds(0.0)) {
        lease_request.context = None;
        drop(server.models.lease_loaded(&entry, &lease_request));
        server.models.unload_expired().await;
        "unload"
    } else {
        server.models.lease(lease_request).await?;
        "load"
    };
    let mut line = endpoint.line(&entry.name, Default::default());
    (line["done"], line["done_reason"]) = (true.into(), reason.into());
    Ok(http::json(line))
}
