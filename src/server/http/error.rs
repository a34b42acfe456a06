//! A failed request, and how each API words one.

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use kiln_base::{Error, quoted};
use kiln_engine::Refusal;
use serde_json::{Value, json};

pub type Answer<T = Response> = Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The field at fault, as in `messages[2].content`.
    param: Option<String>,
    cause: Cause,
}

/// What clients tell apart by more than the status.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Cause {
    Other,
    Overflow { prompt: usize, context: usize },
    UnknownModel,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
    Llama,
    Ollama,
}

impl Dialect {
    pub fn of(request: &Request) -> Self {
        let is_anthropic = request.headers().contains_key("anthropic-version");
        match request.uri().path() {
            path if is_anthropic || path.starts_with("/v1/messages") => Self::Anthropic,
            path if path.starts_with("/api/") => Self::Ollama,
            "/chat/completions" | "/responses" => Self::OpenAi,
            path if path.starts_with("/v1/") => Self::OpenAi,
            _ => Self::Llama,
        }
    }
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self {
            status,
            message: message.to_string(),
            param: None,
            cause: Cause::Other,
        }
    }

    /// Only OpenAI's errors have a place for the field, so the message names it too.
    pub fn invalid(field: impl ToString, fault: impl ToString) -> Self {
        let (field, fault) = (field.to_string(), fault.to_string());
        let message = match fault.starts_with(&field) {
            true => fault,
            false => format!("{field}: {fault}"),
        };
        Self {
            param: Some(field),
            ..Self::new(StatusCode::BAD_REQUEST, message)
        }
    }

    pub fn unknown_model(name: &str) -> Self {
        let name = quoted(name);
        let message = format!("model {name} not found; /v1/models lists those of this server");
        Self {
            param: Some("model".into()),
            cause: Cause::UnknownModel,
            ..Self::new(StatusCode::NOT_FOUND, message)
        }
    }

    /// The same request may well succeed later.
    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// For an API that calls the field `new`.
    pub fn renaming(mut self, old: &str, new: &str) -> Self {
        if self.param.as_deref() == Some(old) {
            self.param = Some(new.into());
            if let Some(rest) = self.message.strip_prefix(old) {
                self.message = format!("{new}{rest}");
            }
        }
        self
    }

    /// For a request whose `field` set its own context, which the server's flag would not raise.
    pub fn naming_context(mut self, own: Option<usize>, field: &str) -> Self {
        if matches!(self.cause, Cause::Overflow { context, .. } if Some(context) == own) {
            self.message = self.message.replace("raise -c", &format!("raise {field}"));
        }
        self
    }

    /// A message about a bad request may quote it, so only the top-level field is logged.
    pub fn for_log(&self) -> String {
        match &self.param {
            _ if self.status.is_server_error() => format!(": {}", self.message),
            Some(field) => format!(" ({})", field.split(['.', '[']).next().unwrap_or_default()),
            None => String::new(),
        }
    }

    pub fn to_json(&self, dialect: Dialect) -> Value {
        match dialect {
            Dialect::OpenAi => json!({ "error": self.openai() }),
            Dialect::Anthropic => json!({ "type": "error", "error": self.anthropic() }),
            Dialect::Llama => json!({ "error": self.llama() }),
            Dialect::Ollama => json!({ "error": self.message }),
        }
    }

    fn openai(&self) -> Value {
        let (kind, code) = match (self.status.as_u16(), self.cause) {
            (_, Cause::Overflow { .. }) => {
                ("invalid_request_error", Some("context_length_exceeded"))
            }
            (_, Cause::UnknownModel) => ("invalid_request_error", Some("model_not_found")),
            (401, _) => ("invalid_request_error", Some("invalid_api_key")),
            (429, _) => ("rate_limit_error", Some("rate_limit_exceeded")),
            (500.., _) => ("server_error", Some("server_error")),
            _ => ("invalid_request_error", None),
        };
        // Some clients recognise an overflow by these words and not by the code.
        let message = match self.cause {
            Cause::Overflow { context, .. } => {
                format!(
                    "This model's maximum context length is {context} tokens: {}",
                    self.message
                )
            }
            _ => self.message.clone(),
        };
        json!({ "message": message, "type": kind, "param": self.param, "code": code })
    }

    fn anthropic(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        // Agents read both numbers out of this sentence, to know how much to compact.
        let message = match self.cause {
            Cause::Overflow { prompt, context } => {
                format!("prompt is too long: {prompt} tokens > {context} maximum")
            }
            _ => self.message.clone(),
        };
        json!({ "type": kind, "message": message })
    }

    fn llama(&self) -> Value {
        let code = self.status.as_u16();
        let kind = match code {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 | 503 => "unavailable_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let mut error = json!({ "code": code, "message": self.message, "type": kind });
        if let Cause::Overflow { prompt, context } = self.cause {
            error["type"] = "exceed_context_size_error".into();
            (error["n_prompt_tokens"], error["n_ctx"]) = (prompt.into(), context.into());
        }
        error
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let message = Error::from(refusal.clone()).to_string();
        match refusal {
            Refusal::Overflow {
                prompt,
                context,
                index,
            } => Self {
                param: index.map(|index| format!("input[{index}]")),
                cause: Cause::Overflow { prompt, context },
                ..Self::new(StatusCode::BAD_REQUEST, message)
            },
            Refusal::Invalid { field, .. } => {
                // The message may begin with a more exact field.
                let first = message.split([' ', ':']).next().unwrap_or_default();
                let is_exact = field == "sampling" || ["tools", "tool_choice"].contains(&first);
                Self::invalid(if is_exact { first } else { field }, &message)
            }
            Refusal::Unsupported(_) => Self::invalid("model", message),
            Refusal::QueueFull => Self::new(StatusCode::TOO_MANY_REQUESTS, message),
            Refusal::Failed(_) => Self::unavailable(message),
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error.kind() {
            kiln_base::ErrorKind::Input => Self::new(StatusCode::BAD_REQUEST, error),
            _ => Self::internal(error),
        }
    }
}

/// The body is left to [`report`](super::report), which knows the dialect.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response =
            (self.status, [(header::CONTENT_TYPE, "application/json")]).into_response();
        let mut add = |name, value| {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value))
        };
        match self.status.as_u16() {
            401 => add(header::WWW_AUTHENTICATE, "Bearer"),
            429 | 503 => add(header::RETRY_AFTER, "1"),
            _ => None,
        };
        response.extensions_mut().insert(self);
        response
    }
}
