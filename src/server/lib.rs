//! `kiln serve`: four HTTP APIs and a chat page, over the one engine.
//!
//! Each API is an adapter: it turns a body into a [`kiln_engine::Request`], and that request's
//! events into its own wire format. What they share is in [`http`] (guards, bodies and errors),
//! [`models`] (names and loading), [`generation`], [`stream`] and [`kiln_wire`] (common fields).
//!
//! The log consists of `tracing` events, which must never hold a prompt, a reply or a key.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

mod anthropic;
mod blocks;
mod embedding;
mod generation;
mod http;
mod library;
mod llama;
mod local;
mod markdown;
mod metrics;
mod models;
mod ollama;
mod openai;
mod page;
mod setting_names;
mod stream;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use kiln_base::{Error, Remedies, Result, lock};
use kiln_engine::compile::AdapterScales;
use kiln_wire::{completion, fields, inputs, logprobs, new_id, parts, timings, unix_time};

use http::{AccessControl, ApiError, BodyReader};
use metrics::Metrics;
use models::ModelRegistry;
use openai::ResponseStore;

pub use http::AccessOptions;
pub use local::{LocalServer, PendingResponse, ResponsePart};
pub use markdown::parse_all as parse_markdown;
pub use models::{
    CatalogEntry, KeepAlive, ModelLoader, PendingModel, RegistryOptions, ServedModel,
};
pub use ollama::{OllamaOptions, parse_duration};
pub use openai::{BatchFailure, BatchRequest, batch_result};
pub use setting_names::SettingNames;

pub struct ServerOptions {
    pub host: String,
    pub port: u16,
    /// What every path starts with: nothing, or a slash and more, with no slash at the end.
    pub path_prefix: String,
    pub access: AccessOptions,
    pub models: RegistryOptions,
    /// How long to wait for a request's headers, for its body, or for a client to read on.
    pub timeout: Duration,
    /// How long a stream may be silent before it gets a ping.
    pub ping_interval: Duration,
    /// How long running requests may go on after a signal.
    pub drain_timeout: Duration,
    pub ollama: OllamaOptions,
    /// Whether `/slots` lists the slots.
    pub lists_slots: bool,
    /// Where clients may save slots.
    pub slot_folder: Option<PathBuf>,
    /// Whether to serve the chat page.
    pub page: bool,
    /// Called with the URL of the chat page, once the server listens.
    pub on_listening: Option<fn(&str)>,
    /// Completes each error that has a [`kiln_base::Cause`], in responses and in the log.
    pub remedies: Remedies,
    pub setting_names: &'static SettingNames,
}

/// What every handler can reach.
struct ServerState {
    models: Arc<ModelRegistry>,
    metrics: Metrics,
    bodies: BodyReader,
    ping_interval: Duration,
    ollama: OllamaOptions,
    lists_slots: bool,
    slot_folder: Option<PathBuf>,
    /// The scales that a client has set for every later request.
    adapter_scales: Mutex<Option<AdapterScales>>,
    responses: ResponseStore,
    downloads: library::Downloads,
    remedies: Remedies,
    setting_names: &'static SettingNames,
}

type SharedState = Arc<ServerState>;

impl ServerState {
    /// Everything that needs a permission is off.
    fn new(
        models: Arc<ModelRegistry>,
        bodies: BodyReader,
        ping_interval: Duration,
        remedies: Remedies,
        setting_names: &'static SettingNames,
    ) -> Self {
        Self {
            models,
            metrics: Metrics::default(),
            bodies,
            ping_interval,
            ollama: OllamaOptions::default(),
            lists_slots: false,
            slot_folder: None,
            adapter_scales: Mutex::default(),
            responses: ResponseStore::default(),
            downloads: library::Downloads::default(),
            remedies,
            setting_names,
        }
    }
}

/// Handlers only wait and format, so the cores are better left to the engine.
const ASYNC_THREADS: usize = 2;
/// These threads render templates, tokenize, and compile grammars. There are more than the large
/// bodies that can be held at once, so a small request always finds one.
const BLOCKING_THREADS: usize = 256;

/// Returns after SIGTERM or Ctrl-C, or if a model that was asked for cannot be loaded.
pub fn serve(options: ServerOptions, loader: impl ModelLoader) -> Result<()> {
    let runtime = runtime(BLOCKING_THREADS)?;
    let outcome = runtime.block_on(run(options, Arc::new(loader)));
    // A download or a load may still be running, and cannot be interrupted.
    runtime.shutdown_background();
    outcome
}

fn runtime(blocking_threads: usize) -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(ASYNC_THREADS)
        .max_blocking_threads(blocking_threads)
        .enable_all()
        .build()
        .map_err(|error| Error::Device(format!("cannot start the server's threads: {error}")))
}

async fn run(options: ServerOptions, loader: Arc<dyn ModelLoader>) -> Result<()> {
    let names = options.setting_names;
    let listener = http::Listener::bind(&options.host, options.port, names).await?;
    let address = listener.address;
    let is_loopback = address.ip().to_canonical().is_loopback();
    if !is_loopback && options.access.keys.is_empty() {
        let setting = names.api_key;
        tracing::warn!("warning: anyone who can reach {address} can use it; set {setting}");
    }
    tracing::info!("listening on http://{address}{}", options.path_prefix);
    if let Some(announce) = options.on_listening {
        announce(&format!(
            "http://{}{}/",
            reachable(address),
            options.path_prefix
        ));
    }

    let access = AccessControl::new(options.access, is_loopback, names);
    let models = ModelRegistry::new(options.models, loader, names);
    let (bodies, ping) = (
        BodyReader::new(options.timeout, names),
        options.ping_interval,
    );
    let server = Arc::new(ServerState {
        ollama: options.ollama,
        lists_slots: options.lists_slots,
        slot_folder: options.slot_folder,
        ..ServerState::new(models.clone(), bodies, ping, options.remedies, names)
    });
    let routes = http::under_prefix(options.path_prefix, routes(server, access, options.page));
    tokio::select! {
        () = listener.serve(routes, options.timeout, options.drain_timeout) => {}
        error = models.clone().run() => return Err(error),
    }
    let engines = models.each_loaded(|model| model.engine().clone());
    let flush = blocking(move || {
        engines
            .iter()
            .for_each(kiln_engine::Engine::flush_disk_cache)
    });
    let _ = tokio::time::timeout(options.drain_timeout, flush).await;
    Ok(())
}

/// A browser cannot connect to the address that stands for every interface.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}

fn routes(server: SharedState, access: AccessControl, has_page: bool) -> Router {
    let access = Arc::new(access);
    let no_route = "there is nothing at this path; a base URL for OpenAI's clients ends in /v1";
    let (mut page_routes, mut store_routes) = (Router::new(), ollama::store_routes());
    if has_page {
        page_routes = markdown::routes().merge(library::routes());
        store_routes = store_routes.merge(library::store_routes());
    }
    let guarded = page_routes
        .merge(openai::routes())
        .merge(anthropic::routes())
        .merge(llama::routes())
        .merge(ollama::routes())
        .merge(store_routes.route_layer(from_fn_with_state(
            access.clone(),
            http::require_named_origin,
        )))
        .merge(metrics::routes())
        .route_layer(from_fn_with_state(access.clone(), http::require_key));
    guarded
        .merge(llama::health_routes())
        .merge(page::routes(has_page, server.ollama.is_stand_in))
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
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> http::ApiResult<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|_| ApiError::internal("the request met a bug in Kiln; please report it"))
}
