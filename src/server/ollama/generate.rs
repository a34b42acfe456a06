//! `/api/chat` and `/api/generate`

use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use kiln_base::Error;
use kiln_engine::{Engine, Prompt, Request};
use kiln_text::{ChatTemplate, Conversation, Infill, Message};
use serde_json::json;

use super::options;
use super::reply::{OllamaEndpoint, ReplyBuilder};
use crate::generation::Generation;
use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::models::KeepAlive;
use crate::{SharedState, blocking, fields, inputs, openai, stream};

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

pub async fn generate(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    body.refuse(&[("images", fields::TEXT_ONLY)])?;
    let text = |field| body.get::<String>(field).map(Option::unwrap_or_default);
    let mut fields = GenerateFields {
        suffix: text("suffix")?,
        system: text("system")?,
        template: text("template")?,
        context: body.get("context")?,
        is_raw: body.flag("raw")?,
        conversation: fields::conversation(
            &body,
            "prompt",
            vec![Message::new("user", text("prompt")?)],
        )?,
    };
    if fields.prompt().is_empty() && fields.suffix.is_empty() {
        return load_or_unload(&server, &body, OllamaEndpoint::Generate).await;
    } else if fields.is_raw {
        let no_place = "a raw prompt has no place for it";
        body.refuse(&[("system template context", no_place)])?;
    }
    options::set_thinking(&body, &mut fields.conversation)?;
    let build = |engine: &Engine, request| fields.into_request(engine, request);
    respond(&server, &body, OllamaEndpoint::Generate, build).await
}

struct GenerateFields {
    /// It has the prompt as its only message.
    conversation: Conversation,
    suffix: String,
    system: String,
    template: String,
    /// The tokens that an earlier reply returned.
    context: Option<Vec<u32>>,
    is_raw: bool,
}

impl GenerateFields {
    fn prompt(&self) -> &str {
        &self.conversation.messages[0].content
    }

    fn into_request(self, engine: &Engine, request: Request) -> ApiResult<Request> {
        let (tokenizer, text) = (engine.tokenizer(), self.prompt().to_owned());
        let invalid = |field| move |error| ApiError::invalid(field, fault_of(error));
        let own = (!self.template.is_empty()).then(|| ChatTemplate::go(&self.template));
        let own = own.transpose().map_err(invalid("template"))?;
        let earlier = self.context.clone().unwrap_or_default();
        tokenizer.check(&earlier).map_err(invalid("context"))?;

        let defaults = engine.defaults();
        let system = Some(self.system).filter(|it| !it.is_empty());
        let template = own.as_ref().or(engine.template());
        // Without a format of its own, the model continues the text.
        let has_format = template.is_some_and(|it| !it.is_assumed() && !it.is_passthrough());
        let has_opening = defaults.system.is_some() || !defaults.messages.is_empty();
        let is_chat = has_format || system.is_some() || has_opening && template.is_some();
        let prompt = match own {
            Some(own) if !self.suffix.is_empty() => {
                Prompt::Tokens(own.fill_in(tokenizer, &text, &self.suffix)?)
            }
            None if !self.suffix.is_empty() => {
                let infill = Infill {
                    prefix: text,
                    suffix: self.suffix,
                    ..Infill::default()
                };
                return inputs::infill_request(engine, infill, request);
            }
            _ if self.is_raw || !is_chat => Prompt::Text(tokenizer.decode(&earlier)? + &text),
            own => {
                let system = system.or_else(|| defaults.system.clone());
                let mut messages = Vec::from_iter(system.map(|it| Message::new("system", it)));
                // The earlier tokens already begin with the model's messages.
                messages.extend_from_slice(if self.context.is_none() {
                    &defaults.messages
                } else {
                    &[]
                });
                Prompt::Chat(Conversation {
                    messages: [messages, self.conversation.messages].concat(),
                    template: own.map(Arc::new),
                    is_complete: true,
                    earlier_tokens: earlier,
                    ..self.conversation
                })
            }
        };
        Ok(Request { prompt, ..request })
    }
}

/// The error without a remedy that names one of the server's settings.
fn fault_of(error: Error) -> String {
    error
        .cause()
        .map_or_else(|| error.to_string(), |cause| format!("{cause}; correct it"))
}

async fn respond(
    server: &SharedState,
    body: &JsonBody,
    endpoint: OllamaEndpoint,
    build: impl FnOnce(&Engine, Request) -> ApiResult<Request> + Send + 'static,
) -> ApiResult {
    let (arrived, mut request) = (Instant::now(), options::request(body)?);
    let shifting = options::Shifting::read(body, server.ollama.is_stand_in)?;
    let is_stream = body.get("stream")?.unwrap_or(true);
    let model = server.models.lease(options::lease_request(body)?).await?;
    request.overflow = shifting.overflow(model.engine().defaults());
    if body.flag("_debug_render_only")? {
        let mut line = endpoint.line(model.name(), Default::default());
        let render = move || render(model.engine(), build(model.engine(), request)?.prompt);
        line["_debug_info"] = json!({ "rendered_template": blocking(render).await?? });
        return Ok(http::json(line));
    }
    let mut reply = ReplyBuilder::new(endpoint, &model, arrived);
    let context = request.context;
    let generation =
        Generation::start_with(server, model, |engine| Ok(vec![build(engine, request)?]));
    let mut generation = generation.await.map_err(|error| {
        fields::name_grammar(body, error.naming_context(context, "options.num_ctx"))
    })?;
    if matches!(endpoint, OllamaEndpoint::Generate) && !body.flag("raw")? {
        reply.report_context(generation.prompt());
    }
    if is_stream {
        return Ok(stream::respond(generation, reply));
    }
    generation.for_each(|event| reply.absorb(event)).await?;
    Ok(http::json(reply.final_line()))
}

fn render(engine: &Engine, prompt: Prompt) -> ApiResult<String> {
    let tokenizer = engine.tokenizer();
    Ok(match prompt {
        Prompt::Chat(conversation) => engine.render(conversation)?,
        Prompt::Text(text) => text,
        Prompt::Parts(parts) => String::from_iter(parts.iter().map(|part| match part {
            kiln_text::Part::Markup(text) | kiln_text::Part::Text(text) => text,
            kiln_text::Part::Media(_) => kiln_text::MEDIA_MARKER,
        })),
        Prompt::Tokens(tokens) => tokenizer.decode(tokenizer.without_added_bos(&tokens))?,
    })
}

/// A request with no prompt loads its model, or unloads it if `keep_alive` is 0.
async fn load_or_unload(
    server: &SharedState,
    body: &JsonBody,
    endpoint: OllamaEndpoint,
) -> ApiResult {
    let lease_request = options::lease_request(body)?;
    let entry = server.models.find(lease_request.name.clone()).await?;
    let reason = if lease_request.keep_alive == Some(KeepAlive::from_seconds(0.0)) {
        server.models.unload(&entry.name).await;
        "unload"
    } else {
        server.models.lease(lease_request).await?;
        "load"
    };
    let mut line = endpoint.line(&entry.name, Default::default());
    (line["done"], line["done_reason"]) = (true.into(), reason.into());
    Ok(http::json(line))
}
