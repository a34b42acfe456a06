//! The chat page's files, which are part of the binary.

use axum::Router;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use super::SharedState;
use super::http::ApiError;

/// The content security policy allows nothing inline and nothing from another origin. With Trusted
/// Types required and no policy for them, a browser also refuses to turn any string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' blob:; media-src blob:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($type:literal: $($name:literal)*;)*) => {
        [
            $($((concat!("/page/", $name), $type, include_str!(concat!("page/", $name))),)*)*
        ]
    };
}

/// Ollama's command line asks for the root before anything else, and some of its apps look for this
/// text there.
const HEARTBEAT: &str = "Ollama is running";

pub fn routes(has_page: bool, is_stand_in: bool) -> Router<SharedState> {
    let root = async move |method: Method, request: HeaderMap| {
        let accepted = request.get(header::ACCEPT).and_then(|it| it.to_str().ok());
        let is_browser = accepted.is_some_and(|it| it.contains("text/html"));
        if has_page && (is_browser || !is_stand_in) {
            file("text/html; charset=utf-8", include_str!("page/index.html"))
        } else if is_stand_in || method == Method::HEAD {
            file("text/plain; charset=utf-8", HEARTBEAT)
        } else {
            ApiError::new(StatusCode::NOT_FOUND, "this server has no chat page").into_response()
        }
    };
    let files = files! {
        "image/svg+xml": "icon.svg";
        "text/css; charset=utf-8": "base.css" "frame.css" "library.css" "thread.css";
        "text/javascript; charset=utf-8":
            "api.js" "app.js" "archive.js" "attachments.js" "composer.js" "conversation.js"
            "database.js" "dom.js" "highlight.js" "library.js" "markdown.js" "message.js"
            "meter.js" "models.js" "notices.js" "replies.js" "request.js" "settings.js"
            "sidebar.js" "store.js" "thread.js";
    };
    let routes = Router::new().route("/", get(root));
    (files.into_iter().filter(|_| has_page)).fold(routes, |routes, (path, kind, text)| {
        routes.route(path, get(async move || file(kind, text)))
    })
}

fn file(kind: &'static str, text: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::REFERRER_POLICY, "same-origin"),
        // After an upgrade, old and new modules must not mix.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
