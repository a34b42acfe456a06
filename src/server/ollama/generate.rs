//! `/api/chat` and `/api/generate`

use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use kiln_base::Error;
use kiln_engine::{Engine, Prompt, Request};
use kiln_text::{ChatTemplate, Conversation, Infill, MEDIA_MARKER, Message, Part};
use serde_json::json;

use super::options;
use super::reply::{OllamaEndpoint, ReplyBuilder};
use crate::generation::Generation;
use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::models::KeepAlive;
use crate::parts::InlineMedia;
use crate::{SharedState, blocking, fields, inputs, openai, stream};

pub async fn chat(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    let messages: Vec<Message> = body.get("messages")?.unwrap_or_default();
    body.refuse(&[("images", "put them in their message")])?;
    if messages.is_empty() {
        return load_or_unload(&server, &body, OllamaEndpoint::Chat).await;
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
    let text = |field| body.get::<String>(field).map(Option::unwrap_or_default);
    let images: Vec<InlineMedia> = body.get("images")?.unwrap_or_default();
    let (mut message, has_images) = (Message::new("user", text("prompt")?), !images.is_empty());
    message.place_images(images.into_iter().map(|image| image.0).collect());
    let mut fields = GenerateFields {
        suffix: text("suffix")?,
        system: text("system")?,
        template: text("template")?,
        context: body.get("context")?,
        is_raw: body.flag("raw")?,
        conversation: fields::conversation(&body, "prompt", vec![message])?,
    };
    if has_images {
        body.refuse(&[("suffix", "send either it or images")])?;
    }
    if fields.message().content.is_empty() && fields.suffix.is_empty() && !has_images {
        return load_or_unload(&server, &body, OllamaEndpoint::Generate).await;
    } else if fields.is_raw {
        let no_place = "a raw prompt has no place for it";
        body.refuse(&[("system template context", no_place)])?;
    }
    options::set_thinking(&body, &mut fields.conversation)?;
    let build = |engine: &Engine, request| fields.into_request(engine, request);
    let field = if has_images { "images" } else { "prompt" };
    let response = respond(&server, &body, OllamaEndpoint::Generate, build).await;
    response.map_err(|error| error.renaming("messages", field))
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
    fn message(&self) -> &Message {
        &self.conversation.messages[0]
    }

    fn into_request(self, engine: &Engine, request: Request) -> ApiResult<Request> {
        let (tokenizer, text) = (engine.tokenizer(), self.message().content.clone());
        let invalid = |field| move |error| ApiError::invalid(field, fault_of(error));
        let own = (!self.template.is_empty()).then(|| ChatTemplate::go(&self.template));
        let own = own.transpose().map_err(invalid("template"))?;
        let earlier = self.context.clone().unwrap_or_default();
        tokenizer.check(&earlier).map_err(invalid("context"))?;

        let defaults = engine.defaults();
        let system = Some(self.system.clone()).filter(|it| !it.is_empty());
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
            _ if self.is_raw || !is_chat => match (tokenizer.decode(&earlier)?, self.message()) {
                (earlier, message) if message.media.is_empty() => Prompt::Text(earlier + &text),
                (earlier, message) => Prompt::Parts(
                    [vec![Part::Markup(earlier)], message.parts(Part::Markup)].concat(),
                ),
            },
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
    let generation = Generation::start_with(server, model, |engine| {
        Ok((vec![build(engine, request)?], ()))
    });
    let (mut generation, ()) = generation.await.map_err(|error| {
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
            Part::Markup(text) | Part::Text(text) => text,
            Part::Media(_) => MEDIA_MARKER,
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
