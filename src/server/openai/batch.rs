//! The lines of OpenAI's batch files: a request on each line of one, and its result in the other.

use kiln_base::quoted;
use serde_json::{Value, json};

use crate::{http, new_id};

/// The routes that a line may name.
const ROUTES: [&str; 5] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
];

const FIELDS: [&str; 4] = ["custom_id", "method", "url", "body"];

pub struct BatchRequest {
    pub custom_id: String,
    pub url: &'static str,
    pub body: Value,
}

/// Why a line has no reply.
#[derive(Clone)]
pub struct BatchFailure {
    pub custom_id: Option<String>,
    pub message: String,
    /// The status and the body with which the API refused it, if it came that far.
    response: Option<Box<(u16, Value)>>,
}

impl BatchRequest {
    pub fn parse(line: &[u8]) -> Result<Self, BatchFailure> {
        if str::from_utf8(line).is_err() {
            let fault = "it is not UTF-8; save the file as that";
            return Err(BatchFailure::new(None, fault));
        }
        let fields = http::parse_bounded(line.to_vec());
        let mut fields = fields.map_err(|fault| BatchFailure::new(None, fault))?;
        let Some(custom_id) = fields["custom_id"].as_str().map(String::from) else {
            let fault =
                "it has no string as its custom_id; give an object with one, a url and a body";
            return Err(BatchFailure::new(None, fault));
        };
        let (method, body) = (&fields["method"], &fields["body"]);
        let mut names = fields.as_object().into_iter().flat_map(|it| it.keys());
        let stray = names
            .find(|name| !FIELDS.contains(&name.as_str()))
            .map(|name| quoted(name));
        let fault = match ROUTES.into_iter().find(|&route| fields["url"] == route) {
            None => format!("its url is not one of {}; correct it", ROUTES.join(", ")),
            _ if !method.is_null() && method != "POST" => "its method has to be POST".into(),
            _ if !body.is_object() => "its body is not an object; give the request as one".into(),
            _ if stray.is_some() => format!(
                "{} lies outside its body; move it there, or leave it out",
                stray.unwrap_or_default()
            ),
            _ if body["stream"] == true => "a batch cannot stream; leave out stream".into(),
            Some(url) => {
                return Ok(Self {
                    custom_id,
                    url,
                    body: fields["body"].take(),
                });
            }
        };
        Err(BatchFailure::new(Some(custom_id), fault))
    }
}

/// Makes the line of results for the API's response to a request.
pub fn batch_result(custom_id: String, status: u16, body: &str) -> Result<String, BatchFailure> {
    let body: Value = serde_json::from_str(body).unwrap_or_default();
    if status == 200 {
        return Ok(result_line(
            Some(&custom_id),
            Some(&(status, body)),
            Value::Null,
        ));
    }
    let message = body["error"]["message"].as_str().unwrap_or_default();
    let failure = BatchFailure::new(Some(custom_id), message);
    Err(BatchFailure {
        response: Some((status, body).into()),
        ..failure
    })
}

impl BatchFailure {
    pub fn new(custom_id: Option<String>, message: impl AsRef<str>) -> Self {
        Self {
            custom_id,
            // A path or a request can put any character into a message.
            message: message.as_ref().replace(char::is_control, " "),
            response: None,
        }
    }

    /// Makes its line of results. `number` is that of the request's line.
    pub fn to_line(&self, number: usize) -> String {
        let (response, message) = (self.response.as_deref(), &self.message);
        let code = response.and_then(|(_, body)| body["error"]["code"].as_str());
        let code = code.unwrap_or("invalid_request");
        let error = json!({ "code": code, "message": message, "line": number });
        result_line(self.custom_id.as_deref(), response, error)
    }
}

fn result_line(custom_id: Option<&str>, response: Option<&(u16, Value)>, error: Value) -> String {
    let response = response.map(
        |(status, body)| json!({ "status_code": status, "request_id": new_id("req_"), "body": body }),
    );
    let id = new_id("batch_req_");
    json!({ "id": id, "custom_id": custom_id, "response": response, "error": error }).to_string()
}
