//! The HTTP layer that all the APIs share: connections, guards, bodies and errors.

mod access;
mod body;
mod form;
mod listener;
mod origins;
mod prefix;
mod socket;

use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::SharedState;

pub use access::{
    AccessControl, AccessOptions, KeyDigest, check_origin, require_key, require_named_origin,
};
pub use body::{BodyReader, JsonBody, JsonList, discard};
pub use form::Form;
pub use kiln_wire::body::{parse_bounded, read};
pub use kiln_wire::{ApiError, Dialect, TextOr};
pub use listener::Listener;
pub use prefix::under_prefix;

pub type ApiResult<T = Response> = kiln_wire::ApiResult<T>;

pub fn json(value: impl ToString) -> Response {
    (
        [(header::CONTENT_TYPE, "application/json")],
        value.to_string(),
    )
        .into_response()
}

/// The outermost middleware. It counts each response, and writes an error in the client's dialect.
pub async fn report(State(server): State<SharedState>, request: Request, next: Next) -> Response {
    let (dialect, arrived) = (Dialect::of(&request), Instant::now());
    // Only known routes are logged and counted: any other path is a client's text.
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("other", MatchedPath::as_str);

    let mut response = next.run(request).await;
    let status = response.status();
    server.metrics.count_response(route, status);
    tracing::debug!("{route}: {status} after {:.1?}", arrived.elapsed());
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        let error = error.with_remedy(server.remedies);
        // Routers poll `/health` and probe paths that only vLLM has, which would flood the log.
        if !route.ends_with("/health") && (matched.is_some() || status != StatusCode::NOT_FOUND) {
            error.log(format_args!("{route}: {status}"));
        }
        *response.body_mut() = error.to_json(dialect).to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    let no_sniff = HeaderValue::from_static("nosniff");
    (response.headers_mut()).insert(header::X_CONTENT_TYPE_OPTIONS, no_sniff);
    response
}

/// Returns the first value of a parameter in a query string, percent-decoded.
pub fn query_value(query: &str, name: &str) -> Option<String> {
    let mut pairs = url::form_urlencoded::parse(query.as_bytes());
    pairs.find_map(|(key, value)| (key == name).then(|| value.into_owned()))
}

/// Adds the fields of one object to another.
pub fn merge(object: &mut Value, more: Value) {
    if let (Value::Object(fields), Value::Object(more)) = (object, more) {
        fields.extend(more);
    }
}
