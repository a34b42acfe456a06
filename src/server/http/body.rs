//! A request's JSON, read within limits whatever its content type says.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use kiln_wire::body::{self, Body, malformed, too_large};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::{ApiError, ApiResult};
use crate::{SettingNames, SharedState};

/// This holds a dozen of a phone's photos in base64, or an hour of speech as WAV.
const MAX_BYTES: usize = 128 << 20;
/// A longer body takes so long to parse that other connections would notice.
const QUICK_BYTES: usize = 1 << 20;
/// The memory budget for all the bodies that are held at one time.
const MAX_TOTAL_BYTES: usize = 4 * MAX_BYTES;
const DISCARD_TIME: Duration = Duration::from_secs(5);

pub struct BodyReader {
    pub timeout: Duration,
    budget: Arc<Semaphore>,
    setting_names: &'static SettingNames,
}

/// A request's JSON object, with its share of the memory budget.
pub struct JsonBody {
    body: Body,
    _reservation: OwnedSemaphorePermit,
}

/// A request whose JSON is an array.
pub struct JsonList<T>(pub Vec<T>);

impl BodyReader {
    pub fn new(timeout: Duration, setting_names: &'static SettingNames) -> Self {
        let budget = Arc::new(Semaphore::new(MAX_TOTAL_BYTES));
        Self {
            timeout,
            budget,
            setting_names,
        }
    }

    /// Lifts the limit on all bodies together, for a caller that holds them in memory anyway.
    pub fn without_budget(self) -> Self {
        let budget = Arc::new(Semaphore::new(Semaphore::MAX_PERMITS));
        Self { budget, ..self }
    }

    /// Takes `bytes` out of the budget, until the result is dropped.
    pub fn reserve(&self, bytes: usize) -> ApiResult<OwnedSemaphorePermit> {
        let permit = self.budget.clone().try_acquire_many_owned(bytes as u32);
        permit.map_err(|_| {
            ApiError::unavailable("too many large requests at once; try again shortly")
        })
    }

    async fn read(
        &self,
        chunks: &mut BodyDataStream,
    ) -> ApiResult<(Vec<u8>, OwnedSemaphorePermit)> {
        let check = |size: u64| match size > MAX_BYTES as u64 {
            true => Err(too_large(format!(
                "is over {} MiB; send fewer or smaller files",
                MAX_BYTES >> 20
            ))),
            false => Ok(()),
        };
        check(HttpBody::size_hint(chunks).lower())?;
        let (mut bytes, mut budget) = (Vec::new(), self.reserve(0)?);
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| malformed("is cut short"))?;
            check((bytes.len() + chunk.len()) as u64)?;
            budget.merge(self.reserve(chunk.len())?);
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, budget))
    }

    fn to_json(&self, bytes: Vec<u8>, mut budget: OwnedSemaphorePermit) -> ApiResult<JsonBody> {
        let reserve = |bytes| self.reserve(bytes).map(|tree| budget.merge(tree));
        let remedy = format!(
            "give it to the server, with {}",
            self.setting_names.chat_template
        );
        Ok(JsonBody {
            body: Body::new(bytes, remedy, reserve)?,
            _reservation: budget,
        })
    }

    /// Parses JSON within the limits, and returns it with the reservation for its tree.
    pub fn parse(&self, json: &[u8]) -> ApiResult<(Value, OwnedSemaphorePermit)> {
        body::parse(json, |bytes| self.reserve(bytes))
    }

    /// Reads any JSON value.
    async fn receive(&self, request: Request) -> ApiResult<JsonBody> {
        match self.receive_bytes(request).await? {
            (bytes, budget) if bytes.len() <= QUICK_BYTES => self.to_json(bytes, budget),
            (bytes, budget) => block_in_place(|| self.to_json(bytes, budget)),
        }
    }

    /// Reads a body whole, and returns it with its reservation.
    pub(super) async fn receive_bytes(
        &self,
        request: Request,
    ) -> ApiResult<(Vec<u8>, OwnedSemaphorePermit)> {
        let mut chunks = request.into_body().into_data_stream();
        let late = |_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "the body took too long to arrive",
            )
        };
        let body = timeout(self.timeout, self.read(&mut chunks))
            .await
            .map_err(late)?;
        body.inspect_err(|_| discard(chunks))
    }
}

impl FromRequest<SharedState> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &SharedState) -> ApiResult<Self> {
        let mut received = server.bodies.receive(request).await?;
        received.body = received.body.into_object()?;
        Ok(received)
    }
}

impl Deref for JsonBody {
    type Target = Body;

    fn deref(&self) -> &Body {
        &self.body
    }
}

impl<T: DeserializeOwned> FromRequest<SharedState> for JsonList<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &SharedState) -> ApiResult<Self> {
        match server.bodies.receive(request).await? {
            body if body.is_array() => body.parse().map(Self),
            _ => Err(malformed("is not a JSON array")),
        }
    }
}

/// Drains a refused body, so that its connection can be used again.
pub fn discard(chunks: BodyDataStream) {
    let rest = chunks.take_while(|chunk| std::future::ready(chunk.is_ok()));
    tokio::spawn(timeout(DISCARD_TIME, rest.for_each(async |_| ())));
}
