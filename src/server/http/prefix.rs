//! Serves every route under a common prefix, for a proxy that does not strip one.

use axum::Router;
use axum::extract::Request;
use axum::http::{StatusCode, Uri};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Redirect};

use super::{ApiError, Dialect, json};

/// The routes never see the prefix, so their dialects and metrics are as without one.
pub fn under_prefix(prefix: String, routes: Router) -> Router {
    if prefix.is_empty() {
        return routes;
    }
    let strip = move |mut request: Request, next: Next| {
        let prefix = prefix.clone();
        async move {
            let target = request.uri().path_and_query().map_or("", |it| it.as_str());
            let rest = target
                .strip_prefix(&prefix)
                .filter(|rest| rest.starts_with('/'));
            if let Some(Ok(uri)) = rest.map(str::parse::<Uri>) {
                *request.uri_mut() = uri;
                next.run(request).await
            } else if request.uri().path() == prefix {
                // The chat page's links are relative, so its address has to end in a slash.
                Redirect::temporary(&format!("{prefix}/")).into_response()
            } else {
                let fault =
                    format!("there is nothing at this path; all of them start with {prefix}");
                let error = ApiError::new(StatusCode::NOT_FOUND, fault);
                (
                    StatusCode::NOT_FOUND,
                    json(error.to_json(Dialect::of(&request))),
                )
                    .into_response()
            }
        }
    };
    Router::new().fallback_service(routes).layer(from_fn(strip))
}
