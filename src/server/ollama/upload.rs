//! `/api/blobs/DIGEST`, which takes the files that a model is then created from.

use std::io::{self, Read};
use std::time::Duration;

use axum::body::{BodyDataStream, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use futures_util::StreamExt;
use kiln_base::Error;
use kiln_store::Digest;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::manage::require_manage;
use crate::http::{self, ApiError, ApiResult};
use crate::{SharedState, blocking};

/// Each upload holds a blocking thread. Ollama's command line sends one for each of its cores, so
/// further ones wait.
static UPLOADS: Semaphore = Semaphore::const_new(8);

fn digest(server: &SharedState, uri: &Uri) -> ApiResult<Digest> {
    require_manage(server)?;
    let last = uri.path().rsplit('/').next().unwrap_or_default();
    Ok(Digest::parse(&last.replace("%3A", ":"))?)
}

pub async fn exists(State(server): State<SharedState>, uri: Uri) -> ApiResult {
    let digest = digest(&server, &uri)?;
    match blocking(move || kiln_store::has_upload(&digest)).await?? {
        true => Ok(StatusCode::OK.into_response()),
        false => Err(ApiError::new(
            StatusCode::NOT_FOUND,
            "no file has this digest",
        )),
    }
}

pub async fn receive(State(server): State<SharedState>, request: Request) -> ApiResult {
    let digest = digest(&server, request.uri());
    let mut body = BlockingBody {
        chunks: Some(request.into_body().into_data_stream()),
        chunk: Bytes::new(),
        runtime: Handle::current(),
        timeout: server.bodies.timeout,
    };
    let (digest, limit) = (digest?, server.ollama.upload_limit);
    let too_large = || {
        let setting = server.setting_names.upload_limit;
        let fault = format!("the uploads would take more than {limit} bytes; raise {setting}");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, fault)
    };
    if body
        .chunks
        .as_ref()
        .is_some_and(|it| HttpBody::size_hint(it).lower() > limit)
    {
        return Err(too_large());
    }
    let permit = UPLOADS.acquire().await;
    let receive = move || {
        let _permit = permit;
        kiln_store::receive_upload(&digest, &mut body, limit)
    };
    match blocking(receive).await? {
        Ok(()) => Ok(StatusCode::CREATED.into_response()),
        Err(Error::Unsupported(_)) => Err(too_large()),
        Err(error) => Err(error.into()),
    }
}

/// A request's body, for a thread that may block. `timeout` bounds each silence.
struct BlockingBody {
    chunks: Option<BodyDataStream>,
    chunk: Bytes,
    runtime: Handle,
    timeout: Duration,
}

impl Read for BlockingBody {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(chunks) = self.chunks.as_mut().filter(|_| self.chunk.is_empty()) {
            let next = async { tokio::time::timeout(self.timeout, chunks.next()).await };
            match self.runtime.block_on(next)? {
                Some(chunk) => self.chunk = chunk.map_err(io::Error::other)?,
                None => self.chunks = None,
            }
        }
        let len = self.chunk.len().min(buffer.len());
        buffer[..len].copy_from_slice(&self.chunk.split_to(len));
        Ok(len)
    }
}

/// A client that is still sending would otherwise see a broken connection, and not the refusal.
impl Drop for BlockingBody {
    fn drop(&mut self) {
        let _context = self.runtime.enter();
        self.chunks.take().into_iter().for_each(http::discard);
    }
}
