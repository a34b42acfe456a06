//! The chat page's files, which are part of the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::SharedState;

/// The content security policy allows nothing inline and nothing from another origin. With Trusted
/// Types required and no policy for them, a browser also refuses to turn any string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($type:literal: $($name:literal)*;)*) => {
        [
            ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
            $($((concat!("/page/", $name), $type, include_str!(concat!("page/", $name))),)*)*
        ]
    };
}

pub fn routes() -> Router<SharedState> {
    let files = files! {
        "image/svg+xml": "icon.svg";
        "text/css; charset=utf-8": "base.css" "frame.css" "thread.css";
        "text/javascript; charset=utf-8":
            "api.js" "app.js" "conversation.js" "dom.js" "highlight.js" "inline.js" "markdown.js"
            "models.js" "settings.js" "sidebar.js" "store.js" "thread.js";
    };
    files
        .into_iter()
        .fold(Router::new(), |routes, (path, kind, text)| {
            let headers = [
                (header::CONTENT_TYPE, kind),
                (header::CONTENT_SECURITY_POLICY, POLICY),
                (header::REFERRER_POLICY, "same-origin"),
                // After an upgrade, old and new modules must not mix.
                (header::CACHE_CONTROL, "no-cache"),
            ];
            routes.route(path, get((headers, text)))
        })
}
