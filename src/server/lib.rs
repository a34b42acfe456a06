//! `kiln serve`: four HTTP APIs and a chat page, over the one engine.
//!
//! Each API is an adapter: it turns a body into an [`engine::Request`](kiln_engine::Request),
//! and that request's events into its own wire format. What they share is in [`http`] (guards,
//! bodies, streams, errors), [`models`] (names and loading) and [`generation`].
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

/// A line on stderr. Never give it a prompt, a reply or a key.
macro_rules! log {
    ($($text:tt)*) => { crate::log(format_args!($($text)*)) };
}

mod anthropic;
mod blocks;
mod embedding;
mod fields;
mod generation;
mod http;
mod inputs;
mod llama;
mod logprobs;
mod metrics;
mod models;
mod ollama;
mod openai;
mod page;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use kiln_base::{Error, Result};

use http::{ApiError, Bodies};
use metrics::Metrics;
use models::Registry;

pub use http::Access;
pub use models::{Entry, KeepAlive, Loader, ModelOptions, Opened};

pub struct Options {
    pub host: String,
    pub port: u16,
    pub access: Access,
    pub models: ModelOptions,
    /// For a request's headers, for its body, and for a client that has stopped reading.
    pub timeout: Duration,
    /// How long a stream may be silent.
    pub ping_interval: Duration,
    /// How long running requests may go on after a signal.
    pub drain_timeout: Duration,
    pub allow_pull: bool,
    pub page: bool,
}

/// What every handler can reach.
struct Server {
    models: Arc<Registry>,
    metrics: Metrics,
    bodies: Bodies,
    ping_interval: Duration,
    allow_pull: bool,
}

type Shared = Arc<Server>;

/// Handlers only wait and format, so the cores are better left to the engine.
const ASYNC_THREADS: usize = 2;
/// For templates, tokenizing and grammars.
const BLOCKING_THREADS: usize = 16;

/// Returns after SIGTERM or Ctrl-C, or if a model that was asked for cannot be loaded.
pub fn serve(options: Options, loader: impl Loader) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(ASYNC_THREADS)
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()
        .map_err(|error| Error::Device(format!("cannot start the server's threads: {error}")))?;
    let outcome = runtime.block_on(run(options, Box::new(loader)));
    // A download or a load may still be running, and cannot be interrupted.
    runtime.shutdown_background();
    outcome
}

async fn run(mut options: Options, loader: Box<dyn Loader>) -> Result<()> {
    let listener = http::Listener::bind(&options.host, options.port).await?;
    let address = listener.address;
    options.access.is_local = address.ip().to_canonical().is_loopback();
    if !options.access.is_local && options.access.keys.is_empty() {
        log!("warning: anyone who can reach {address} can use it; set --api-key or KILN_API_KEY");
    }
    log!("listening on http://{address}");

    let models = Registry::new(options.models, loader);
    let server = Arc::new(Server {
        models: models.clone(),
        metrics: Metrics::default(),
        bodies: Bodies::new(options.timeout),
        ping_interval: options.ping_interval,
        allow_pull: options.allow_pull,
    });
    let routes = routes(server, options.access, options.page);
    tokio::select! {
        () = listener.serve(routes, options.timeout, options.drain_timeout) => Ok(()),
        error = models.keep() => Err(error),
    }
}

fn routes(server: Shared, access: Access, has_page: bool) -> Router {
    let access = Arc::new(access);
    let no_route = "there is nothing at this path; a base URL for OpenAI's clients ends in /v1";
    let guarded = Router::new()
        .merge(openai::routes())
        .merge(anthropic::routes())
        .merge(llama::routes())
        .merge(ollama::routes())
        .merge(metrics::routes())
        .route_layer(from_fn_with_state(access.clone(), http::require_key));
    guarded
        .merge(llama::health_routes())
        .merge(if has_page {
            page::routes()
        } else {
            Router::new()
        })
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, no_route))
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this path takes another method",
            )
        })
        .layer(from_fn_with_state(access, http::check_origin))
        .layer(from_fn_with_state(server.clone(), http::report))
        .with_state(server)
}

/// Runs `work` where it cannot hold up other connections.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> http::Answer<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|_| ApiError::internal("the request met a bug in Kiln; please report it"))
}

fn log(text: std::fmt::Arguments) {
    let time = chrono::Local::now().format("%Y-%m-%d %H:%M:%S");
    // Names come from files and clients, and must not be able to forge a line.
    let text = text.to_string().replace(char::is_control, " ");
    let _ = std::io::stderr().write_all(format!("{time} {text}\n").as_bytes());
}

/// Such as `msg_` and 24 letters.
fn new_id(prefix: &str) -> String {
    let letters = std::iter::repeat_with(fastrand::alphanumeric).take(24);
    prefix.chars().chain(letters).collect()
}

fn unix_time() -> i64 {
    chrono::Utc::now().timestamp()
}
