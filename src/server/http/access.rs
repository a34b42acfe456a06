//! Who may use the server: keys, origins and host names.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use kiln_base::quoted;
use sha2::{Digest, Sha256};

use super::origins::{self, OriginPattern};
use super::{ApiError, body};
use crate::SettingNames;

pub struct AccessOptions {
    /// A client has to send one of these API keys. If there are none, it needs no key.
    pub keys: Vec<String>,
    /// The origins whose pages may call the server, besides the apps of this machine. `*` stands for
    /// any text, and `localhost` for every port of this machine.
    pub origins: Vec<String>,
    /// The host names that a server on loopback answers to, besides this machine's own.
    pub hosts: Vec<String>,
}

/// The state of the middleware that enforces [`AccessOptions`].
pub struct AccessControl {
    keys: Vec<String>,
    origins: Vec<OriginPattern>,
    hosts: Vec<String>,
    /// Whether the server listens on a loopback address.
    is_loopback: bool,
    setting_names: &'static SettingNames,
}

/// Marks a request whose origin is let in only as an app of this machine. Any page that is being
/// developed or previewed here has such an origin, so it is not trusted with the store.
#[derive(Clone, Copy)]
struct UnnamedOrigin;

/// The hash of the API key that a request came with, which identifies its owner.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyDigest([u8; 32]);

impl KeyDigest {
    pub fn of(key: &str) -> Self {
        Self(Sha256::digest(key).into())
    }
}

impl AccessControl {
    pub fn new(
        options: AccessOptions,
        is_loopback: bool,
        setting_names: &'static SettingNames,
    ) -> Self {
        let entries = options.origins.iter().flat_map(|it| it.split_whitespace());
        let pattern = |entry| {
            let pattern = OriginPattern::new(entry);
            if let Some(fault) = pattern.fault() {
                let (entry, setting) = (quoted(entry), setting_names.allowed_origins);
                tracing::warn!("warning: {entry} in {setting} can never match: {fault}");
            }
            pattern
        };
        Self {
            origins: entries.map(pattern).collect(),
            keys: options.keys,
            hosts: [options.hosts, origins::own_names()].concat(),
            is_loopback,
            setting_names,
        }
    }

    /// Returns `None` unless the request has a key that is accepted. A server without keys accepts
    /// any, or none.
    fn key_of(&self, headers: &HeaderMap) -> Option<KeyDigest> {
        let authorization = text(headers, "authorization").and_then(|it| it.split_once(' '));
        let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let given = [
            bearer.map(|(_, key)| key.trim()),
            text(headers, "x-api-key"),
        ];
        // Digests are compared so that the time taken reveals nothing about the key.
        let mut given = given.into_iter().flatten().map(KeyDigest::of);
        match &self.keys[..] {
            [] => given.next().or(Some(KeyDigest::of(""))),
            keys => given.find(|&given| keys.iter().any(|key| KeyDigest::of(key) == given)),
        }
    }

    /// Guards against DNS rebinding: a site that points its own name at 127.0.0.1 would otherwise
    /// pass as the same origin.
    fn allows_host(&self, host: &str) -> bool {
        let is_listed = |name: &str| {
            (self.hosts.iter()).any(|it| it.trim() == "*" || it.trim().eq_ignore_ascii_case(name))
        };
        let parsed = host.parse::<Authority>();
        !self.is_loopback
            || origins::is_loopback(host)
            || parsed.is_ok_and(|it| is_listed(it.host()))
    }

    /// Whether the origin is the server's own, or one that the user has allowed.
    fn names_origin(&self, origin: &str, host: Option<&str>) -> bool {
        let is_own = |(site, host): (&str, &str)| site.eq_ignore_ascii_case(host);
        origins::site(origin).zip(host).is_some_and(is_own)
            || self.origins.iter().any(|it| it.matches(origin))
    }
}

/// Reads a header. A value that is not ASCII reads as empty, which no check allows.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers
        .get(name)
        .map(|value| value.to_str().unwrap_or_default())
}

fn refuse(request: Request, status: StatusCode, message: &str) -> Response {
    body::discard(request.into_body().into_data_stream());
    ApiError::new(status, message).into_response()
}

pub async fn require_key(
    State(access): State<Arc<AccessControl>>,
    mut request: Request,
    next: Next,
) -> Response {
    if let Some(key) = access.key_of(request.headers()) {
        request.extensions_mut().insert(key);
        return next.run(request).await;
    }
    let fault = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    refuse(request, StatusCode::UNAUTHORIZED, fault)
}

/// Guards the routes that change the store.
pub async fn require_named_origin(
    State(access): State<Arc<AccessControl>>,
    request: Request,
    next: Next,
) -> Response {
    if request.extensions().get::<UnnamedOrigin>().is_none() {
        return next.run(request).await;
    }
    let setting = access.setting_names.allowed_origins;
    let fault = format!("this origin may not pull or manage models; allow it with {setting}");
    refuse(request, StatusCode::FORBIDDEN, &fault)
}

/// Refuses foreign hosts and origins, and answers CORS requests from allowed ones. A page on any
/// site can make a browser post here, so CORS headers alone would not stop the work.
pub async fn check_origin(
    State(access): State<Arc<AccessControl>>,
    mut request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let (host, origin) = (text(headers, "host"), text(headers, "origin"));
    let unnamed = origin.filter(|origin| !access.names_origin(origin, host));
    if host.is_some_and(|host| !access.allows_host(host)) {
        let setting = access.setting_names.allowed_hosts;
        let fault =
            format!("the Host header does not name this machine; allow the name with {setting}");
        return refuse(request, StatusCode::FORBIDDEN, &fault);
    } else if unnamed.is_some_and(|origin| !origins::is_local_app(origin)) {
        let setting = access.setting_names.allowed_origins;
        let fault = format!("the Origin header names another site; allow it with {setting}");
        return refuse(request, StatusCode::FORBIDDEN, &fault);
    }
    let Some(origin) = headers.get(header::ORIGIN).cloned() else {
        return next.run(request).await;
    };
    let mut response = match *request.method() {
        Method::OPTIONS => preflight(headers),
        _ => {
            if unnamed.is_some() {
                request.extensions_mut().insert(UnnamedOrigin);
            }
            next.run(request).await
        }
    };
    response.headers_mut().extend([
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
        (
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            header::RETRY_AFTER.into(),
        ),
        (header::VARY, header::ORIGIN.into()),
    ]);
    response
}

fn preflight(headers: &HeaderMap) -> Response {
    // A wildcard would not cover `Authorization`.
    let wanted = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let allowed = [
        (
            header::ACCESS_CONTROL_ALLOW_METHODS,
            HeaderValue::from_static("GET, POST, DELETE"),
        ),
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            wanted.unwrap_or(header::CONTENT_TYPE.into()),
        ),
        (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from(600)),
    ];
    (StatusCode::NO_CONTENT, allowed).into_response()
}
