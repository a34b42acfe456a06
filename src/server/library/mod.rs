//! What the chat page's list of models needs: this server's state, the hub's search, and sizes.

mod downloads;

use axum::Router;
use axum::extract::State;
use axum::routing::{get, post};
use kiln_base::system;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::http::{self, ApiResult, JsonBody};
use crate::ollama::require_pull;
use crate::{SharedState, blocking};

pub use downloads::Downloads;

/// A hub that does not answer holds a thread for each lookup, and chats need those threads too.
static LOOKUPS: Semaphore = Semaphore::const_new(8);

pub fn routes() -> Router<SharedState> {
    Router::new().route("/page/library", get(overview))
}

/// The routes that reach the hub or a registry. None is a GET, which any site could make a browser
/// send without an `Origin` header.
pub fn store_routes() -> Router<SharedState> {
    Router::new()
        .route("/page/search", post(search))
        .route("/page/files", post(files))
        .route(
            "/page/downloads",
            post(downloads::start).delete(downloads::cancel),
        )
}

async fn overview(State(server): State<SharedState>) -> ApiResult {
    let loaded = server.models.each_loaded(|model| {
        let info = model.engine().info();
        json!({ "name": model.name(), "device": info.device, "memory": info.memory })
    });
    Ok(http::json(json!({
        "may_pull": server.ollama.allow_pull,
        "may_manage": server.ollama.allow_manage,
        "serves_store": server.models.catalog()?.serves_store(),
        "loaded": loaded,
        "downloads": server.downloads.to_json(),
    })))
}

async fn look_up<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> ApiResult<T> {
    let permit = LOOKUPS.acquire().await;
    let work = move || {
        let _permit = permit;
        work()
    };
    blocking(work).await
}

async fn search(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    require_pull(&server)?;
    let query: String = body.require("query")?;
    let hits = look_up(move || kiln_store::search(&query)).await??;
    let describe = |it: &kiln_store::SearchHit| json!({ "name": it.id, "downloads": it.downloads });
    let repositories: Value = hits.iter().map(describe).collect();
    Ok(http::json(json!({ "repositories": repositories })))
}

async fn files(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    require_pull(&server)?;
    let name: String = body.require("model")?;
    let work = move || {
        let files = kiln_store::remote_models(&name)?;
        let (gpu, ram) = (
            server.models.loader.free_gpu_memory(),
            system::free_memory(),
        );
        let describe = |it: &kiln_store::RemoteModel| json!({ "name": it.name, "size": it.bytes, "fit": fit(it.bytes, gpu, ram) });
        let files: Value = files.iter().map(describe).collect();
        Ok(http::json(json!({ "files": files })))
    };
    look_up(work).await?
}

/// Says where a model would run, given the free bytes of the GPUs and of the host.
///
/// Its shapes are unknown before it is downloaded, so a fifth is added for its caches.
fn fit(file_bytes: u64, gpu: usize, ram: Option<usize>) -> &'static str {
    let needed = file_bytes.saturating_add(file_bytes / 5);
    match ram {
        _ if gpu > 0 && needed <= gpu as u64 => "gpu",
        None => "unknown",
        Some(ram) if needed > ram as u64 + gpu as u64 => "none",
        Some(_) if gpu > 0 => "split",
        Some(_) => "memory",
    }
}

#[test]
fn a_model_fits_where_there_is_room_for_its_caches_too() {
    assert_eq!(fit(100, 120, None), "gpu");
    assert_eq!(fit(100, 100, Some(20)), "split");
    assert_eq!(fit(100, 0, Some(120)), "memory");
    assert_eq!(fit(100, 10, Some(100)), "none");
    assert_eq!(fit(u64::MAX, 0, None), "unknown");
}
