//! The fields that mean the same in several APIs.

use kiln_base::quoted;
use kiln_engine::compile::AdapterScales;
use kiln_engine::{MAX_CHOICES, Overflow, Request};
use kiln_text::{Conversation, Grammar, Message, sample};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::logprobs;
use crate::{ApiError, ApiResult, Body, TextOr};

/// The fields of llama.cpp and vLLM that Kiln cannot honour, each group with its remedy.
#[rustfmt::skip]
const REFUSED: &[(&str, &str)] = &[
    ("n_indent t_max_predict_ms", "end a reply with max_tokens or stop"),
    ("adaptive_target use_beam_search post_sampling_probs", "leave it out"),
    ("prompt_logprobs", "use echo and logprobs, in /v1/completions"),
    ("grammar_lazy grammar_triggers", "give tools, or a grammar for the whole reply"),
    ("guided_json guided_regex guided_choice guided_grammar structured_outputs",
        "use response_format, json_schema or grammar"),
    ("image_data multimodal_data", "give the prompt as an object, with prompt_string and multimodal_data"),
];

/// Reads all of a request but its prompt. llama.cpp takes its own fields in OpenAI's and
/// Anthropic's requests too, and clients rely on that.
pub fn request(body: &Body) -> ApiResult<Request> {
    body.refuse(REFUSED)?;
    let mut sampling: sample::Settings = body.parse()?;
    sampling.n_probs = logprobs::alternatives(body, "n_probs")?.filter(|&count| count > 0);
    sampling.repeat_penalty = sampling.repeat_penalty.or(body.get("repetition_penalty")?);
    let max_tokens = first_limit(
        body,
        "max_completion_tokens max_output_tokens max_tokens n_predict",
    )?;
    let choices = body.get("n")?.or(body.get("n_cmpl")?).unwrap_or(1);
    if !(1..=MAX_CHOICES).contains(&choices) {
        return Err(ApiError::invalid(
            "n",
            format!("n cannot be {choices}; use 1 to {MAX_CHOICES}"),
        ));
    }
    Ok(Request {
        sampling,
        max_tokens,
        choices,
        min_tokens: body.get("min_tokens")?.unwrap_or(0),
        stop: strings(body, "stop")?,
        stop_tokens: body.get("stop_token_ids")?.unwrap_or_default(),
        reasoning_budget: reasoning_budget(body)?,
        reasoning_budget_message: body.get("reasoning_budget_message")?,
        adapter_scales: (body.get::<Vec<_>>("lora")?.filter(|list| !list.is_empty()))
            .map(|list| adapter_scales(&list))
            .transpose()?,
        // -1 leaves the choice to the server.
        slot: body
            .get::<i64>("id_slot")?
            .and_then(|id| id.try_into().ok()),
        grammar: grammar(body)?,
        no_cache: body.get("cache_prompt")? == Some(false),
        ..Request::default()
    })
}

/// Far more than any model is given.
const MAX_ADAPTERS: usize = 1024;

#[derive(Deserialize)]
pub struct AdapterScale {
    id: usize,
    scale: f32,
}

/// Gives a scale to each adapter up to the last one in `list`. Those that it leaves out get 0.
pub fn adapter_scales(list: &[AdapterScale]) -> ApiResult<AdapterScales> {
    let mut scales = Vec::new();
    for &AdapterScale { id, scale } in list {
        if id >= MAX_ADAPTERS || !scale.is_finite() {
            return Err(unknown_adapter());
        }
        scales.resize(scales.len().max(id + 1), 0.0);
        scales[id] = scale;
    }
    Ok(scales.into())
}

pub fn unknown_adapter() -> ApiError {
    ApiError::invalid(
        "lora",
        "give ids that /lora-adapters lists, each with a finite scale",
    )
}

/// Reads the limit in the first of the fields `names` that has one.
fn first_limit(body: &Body, names: &str) -> ApiResult<Option<usize>> {
    (names.split(' ')).try_fold(None, |found, name| Ok(found.or(token_limit(body, name)?)))
}

/// Reads the limit on reasoning, under its names in llama.cpp, vLLM and Anthropic's API.
fn reasoning_budget(body: &Body) -> ApiResult<Option<usize>> {
    let own = "reasoning_budget_tokens thinking_budget_tokens thinking_token_budget";
    match first_limit(body, own)? {
        None if body.at("thinking").is_object() => token_limit(body, "thinking.budget_tokens"),
        budget => Ok(budget),
    }
}

/// Reads a limit on generated tokens. -1 means no limit, and so does Ollama's -2.
pub fn token_limit(body: &Body, field: &str) -> ApiResult<Option<usize>> {
    match body.get::<i128>(field)? {
        None | Some(-2..0) => Ok(None),
        Some(count @ 0..) => Ok(Some(count.try_into().unwrap_or(usize::MAX))),
        Some(count) => Err(ApiError::invalid(
            field,
            format!("{field} cannot be {count}; use 0 or more"),
        )),
    }
}

pub fn strings(body: &Body, field: &str) -> ApiResult<Vec<String>> {
    let given: TextOr<String> = body.get(field)?.unwrap_or_default();
    Ok(given.into_list(|text| text))
}

/// Refuses `n` over 1, for an API whose replies have no place for a second choice.
pub fn single(request: Request) -> ApiResult<Request> {
    match request.choices {
        ..=1 => Ok(request),
        _ => Err(ApiError::invalid(
            "n",
            "this API gives one reply; use /v1/chat/completions",
        )),
    }
}

/// With truncation, the engine may cut the prompt, and shift the context under a long reply.
pub fn truncation(is_wanted: bool) -> Overflow {
    match is_wanted {
        true => Overflow::Shift { keep: Some(0) },
        false => Overflow::Stop,
    }
}

/// The places where the APIs put an object such as `{"type": "json_schema", "schema": ...}`.
const FORMATS: [&str; 4] = [
    "response_format",
    "text.format",
    "output_config.format",
    "output_format",
];

fn grammar(body: &Body) -> ApiResult<Option<Grammar>> {
    let gbnf = body
        .get::<String>("grammar")?
        .filter(|text| !text.is_empty());
    let mut given = vec![
        gbnf.map(Grammar::Gbnf),
        body.get("json_schema")?.map(Grammar::LenientJsonSchema),
    ];
    for field in FORMATS {
        given.push(format(body, field)?);
    }
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (grammar, None) => Ok(grammar),
        _ => Err(ApiError::invalid(
            "grammar",
            "give only one of a grammar, a schema and a format",
        )),
    }
}

fn format(body: &Body, field: &str) -> ApiResult<Option<Grammar>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "snake_case")]
    enum ResponseFormatType {
        Text,
        JsonObject,
        JsonSchema,
    }
    #[derive(Deserialize)]
    struct ResponseFormat {
        r#type: ResponseFormatType,
        schema: Option<Value>,
        strict: Option<bool>,
        json_schema: Option<Map<String, Value>>,
    }
    let Some(format) = body.get::<ResponseFormat>(field)? else {
        return Ok(None);
    };
    let inner_strict = format
        .json_schema
        .as_ref()
        .and_then(|it| it.get("strict")?.as_bool());
    let is_strict = inner_strict.or(format.strict) == Some(true);
    let wrapped = format.json_schema.and_then(|mut it| it.remove("schema"));
    match (format.r#type, wrapped.or(format.schema)) {
        (ResponseFormatType::Text, _) => Ok(None),
        (_, Some(schema)) if is_strict => Ok(Some(Grammar::JsonSchema(schema))),
        (_, Some(schema)) => Ok(Some(Grammar::LenientJsonSchema(schema))),
        (ResponseFormatType::JsonObject, None) => Ok(Some(any_object())),
        (ResponseFormatType::JsonSchema, None) => Err(ApiError::invalid(
            field,
            "the type json_schema needs a schema",
        )),
    }
}

pub fn any_object() -> Grammar {
    Grammar::JsonSchema(json!({ "type": "object" }))
}

/// Attributes the engine's error about a grammar to the field that the grammar came from.
pub fn name_grammar(body: &Body, error: ApiError) -> ApiError {
    let mut fields = ["json_schema", "format"]
        .into_iter()
        .chain(FORMATS)
        .chain(["grammar", "tools"]);
    let field = fields.find(|field| !body.at(field).is_null());
    error.renaming("grammar", field.unwrap_or("grammar"))
}

/// Turns reasoning on or off through the argument that chat templates read, unless it is set.
pub fn set_thinking(conversation: &mut Conversation, is_on: bool) {
    (conversation.arguments.entry("enable_thinking")).or_insert(is_on.into());
}

pub fn set_effort(conversation: &mut Conversation, effort: Option<String>) {
    if let Some(effort) = effort {
        set_thinking(conversation, effort != "none");
        if effort != "none" {
            conversation
                .arguments
                .insert("reasoning_effort".into(), effort.into());
        }
    }
}

/// Builds a conversation, with the options that llama.cpp adds to every chat API.
pub fn conversation(
    body: &Body,
    field: &str,
    mut messages: Vec<Message>,
) -> ApiResult<Conversation> {
    if messages.is_empty() {
        return Err(ApiError::invalid(field, "give at least one message"));
    }
    for message in messages
        .iter_mut()
        .filter(|message| message.role == "system")
    {
        normalize_billing_header(&mut message.content);
    }
    // A call's arguments are JSON within JSON, so reading the body has not mended them.
    for call in messages
        .iter_mut()
        .flat_map(|message| &mut message.tool_calls)
    {
        let mut json = std::mem::take(&mut call.arguments).into_bytes();
        crate::mend_surrogates(&mut json);
        call.arguments = String::from_utf8_lossy(&json).into();
    }
    let mut conversation = Conversation {
        messages,
        arguments: body.get("chat_template_kwargs")?.unwrap_or_default(),
        raw_reasoning: body.at("reasoning_format") == "none",
        ..Conversation::default()
    };
    if reasoning_budget(body)? == Some(0) {
        set_thinking(&mut conversation, false);
    }
    Ok(conversation)
}

/// Claude Code begins its system prompt with a line whose `cch` differs in every request, so no
/// two would share a prefix. It means nothing to a model. llama.cpp does the same about it.
fn normalize_billing_header(system: &mut String) {
    let header = system
        .lines()
        .next()
        .filter(|line| line.starts_with("x-anthropic-billing-header:"));
    if let Some((before, after)) = header.and_then(|line| line.split_once("cch="))
        && let Some(length) = after.find(';')
    {
        let start = before.len() + "cch=".len();
        system.replace_range(start..start + length, "fffff");
    }
}

/// Kiln cannot run a provider's own tools, and agents offer some in every request.
pub fn skip_hosted_tool(kind: &str) {
    tracing::info!("skipped a hosted tool of the type {}", quoted(kind));
}

/// Skips a tool of an unknown type. One that has a `function` is refused instead, because it is the
/// client's own tool under a wrong type, and must not be dropped silently.
pub fn skip_declared_tool(field: &str, kind: &str, has_function: bool) -> ApiResult<()> {
    if has_function {
        let fault = format!(
            "a tool of the type {} cannot have a function; declare it in this API's form",
            quoted(kind)
        );
        return Err(ApiError::invalid(field, fault));
    }
    skip_hosted_tool(kind);
    Ok(())
}
