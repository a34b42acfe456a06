//! The server's routes over one engine, without a socket. `kiln batch` and the Python package send
//! their requests here, so OpenAI's fields mean there what they mean over HTTP.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode, header};
use axum::middleware::from_fn_with_state;
use futures_util::StreamExt;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use kiln_base::{Remedies, Result};
use kiln_engine::Engine;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use crate::http::{self, ApiError, BodyReader, Dialect, KeyDigest};
use crate::models::ModelRegistry;
use crate::stream::Frames;
use crate::{ServerState, SettingNames, llama, openai};

/// These threads tokenize and decode pictures. More would only compete with the engine's.
const BLOCKING_THREADS: usize = 4;
/// So many requests wait in the engine beside those that run. That keeps its steps full, and bounds
/// the pictures that are held decoded.
const QUEUED_REQUESTS: usize = 64;
/// There is no connection to time out or to keep alive.
const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// Dropping it cancels the requests that are left.
pub struct LocalServer {
    /// Only `drop` takes it.
    runtime: Option<Runtime>,
    routes: TowerToHyperService<Router>,
    admission: Arc<Semaphore>,
    engine: Engine,
}

pub enum ResponsePart {
    /// The JSON of a server-sent event.
    Event(String),
    /// Always the last part, even of a cancelled request. A stream's body is empty.
    End { status: u16, body: String },
}

/// Dropping it cancels the request.
pub struct PendingResponse(AbortHandle);

/// Passes on a response, and ends it however its task ends.
struct ResponseSink<F: FnMut(ResponsePart)> {
    send: F,
    end: Option<(StatusCode, String)>,
}

impl LocalServer {
    /// Replies call the model `name`, and requests may call it anything. The engine's queue has to
    /// be unbounded.
    pub fn new(
        name: String,
        engine: Engine,
        remedies: Remedies,
        names: &'static SettingNames,
    ) -> Result<Self> {
        let models = ModelRegistry::of_engine(name, engine.clone(), names)?;
        let bodies = BodyReader::new(NEVER, names).without_budget();
        let server = Arc::new(ServerState::new(models, bodies, NEVER, remedies, names));
        let routes = (openai::routes().merge(llama::routes()))
            .layer(from_fn_with_state(server.clone(), http::report))
            .with_state(server);
        Ok(Self {
            runtime: Some(crate::runtime(BLOCKING_THREADS)?),
            routes: TowerToHyperService::new(routes),
            admission: Arc::new(Semaphore::new(Self::window(&engine))),
            engine,
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The most requests that are worked on at once. Further ones wait for their turn.
    pub fn window(engine: &Engine) -> usize {
        engine.info().parallel + QUEUED_REQUESTS
    }

    /// Starts a request. `send` is called on one of the server's threads.
    pub fn post(
        &self,
        path: &str,
        body: Vec<u8>,
        send: impl FnMut(ResponsePart) + Send + 'static,
    ) -> PendingResponse {
        // Stored responses are kept apart by their callers' keys, and here there is one caller.
        let request = Request::post(path).extension(KeyDigest::of(""));
        let request = request.body(Body::from(body));
        let (routes, admission) = (self.routes.clone(), self.admission.clone());
        let sink = ResponseSink { send, end: None };
        let respond = async move {
            let _permit = admission.acquire().await;
            let Ok(response) = routes.call(request.expect("the path is a route")).await;
            sink.forward(response).await;
        };
        let runtime = self.runtime.as_ref().expect("it has not been dropped");
        PendingResponse(runtime.spawn(respond).abort_handle())
    }
}

impl<F: FnMut(ResponsePart)> ResponseSink<F> {
    async fn forward(mut self, response: axum::response::Response) {
        let kind = response.headers().get(header::CONTENT_TYPE);
        let is_stream = kind.is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"));
        let (status, mut body) = (response.status(), String::new());
        let mut chunks = response.into_body().into_data_stream();
        // The handlers write whole events, and never cut a character.
        while let Some(Ok(chunk)) = chunks.next().await {
            let text = String::from_utf8_lossy(&chunk);
            if is_stream {
                for data in Frames::events(&text) {
                    (self.send)(ResponsePart::Event(data.into()));
                }
            } else {
                body += &text;
            }
        }
        self.end = Some((status, body));
    }
}

impl<F: FnMut(ResponsePart)> Drop for ResponseSink<F> {
    fn drop(&mut self) {
        let (status, body) = self.end.take().unwrap_or_else(|| {
            let error = ApiError::unavailable("the request was cancelled, or its model unloaded");
            let body = error.to_json(Dialect::OpenAi).to_string();
            (StatusCode::SERVICE_UNAVAILABLE, body)
        });
        let status = status.as_u16();
        (self.send)(ResponsePart::End { status, body });
    }
}

impl PendingResponse {
    pub fn cancel(&self) {
        self.0.abort();
    }
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Drop for LocalServer {
    /// Waits for the threads, so that the model's memory is free afterwards. A sink may drop the
    /// server too, and its thread cannot wait for itself.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take()
            && Handle::try_current().is_ok()
        {
            runtime.shutdown_background();
        }
    }
}
