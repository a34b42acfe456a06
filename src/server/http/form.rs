//! A request in `multipart/form-data`, read within the limits of any body.

use std::collections::HashMap;
use std::convert::Infallible;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use kiln_base::quoted;
use kiln_wire::body::malformed;
use tokio::sync::OwnedSemaphorePermit;

use super::{ApiError, ApiResult};
use crate::SharedState;

const MAX_FIELDS: usize = 64;
const MAX_TEXT_BYTES: usize = 64 << 10;

pub struct Form {
    /// Of a list, whose name ends in `[]`, only the last item is kept.
    fields: HashMap<String, Bytes>,
    _reservation: OwnedSemaphorePermit,
}

impl FromRequest<SharedState> for Form {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &SharedState) -> ApiResult<Self> {
        let kind = request.headers().get(CONTENT_TYPE);
        let boundary = kind.and_then(|kind| multer::parse_boundary(kind.to_str().ok()?).ok());
        let (bytes, _reservation) = server.bodies.receive_bytes(request).await?;
        let boundary = boundary.ok_or_else(|| {
            malformed("is not multipart/form-data; upload the file, as `curl -F file=@NAME` does")
        })?;
        let whole = futures_util::stream::iter([Ok::<_, Infallible>(bytes)]);
        let (mut parts, mut fields) = (multer::Multipart::new(whole, boundary), HashMap::new());
        let damaged = |_| malformed("is cut short, or is not a form; send it again");
        for _ in 0..=MAX_FIELDS {
            let Some(part) = parts.next_field().await.map_err(damaged)? else {
                return Ok(Self {
                    fields,
                    _reservation,
                });
            };
            let name = part.name().unwrap_or_default().to_owned();
            let earlier = fields.insert(name.clone(), part.bytes().await.map_err(damaged)?);
            if earlier.is_some() && !name.ends_with("[]") {
                return Err(malformed(format!("has {} twice; give one", quoted(&name))));
            }
        }
        Err(malformed(format!(
            "has over {MAX_FIELDS} fields; send fewer"
        )))
    }
}

impl Form {
    pub fn take(&mut self, name: &str) -> Option<Bytes> {
        self.fields.remove(name)
    }

    /// An empty field counts as missing, since forms send their blank fields too.
    pub fn text(&self, name: &str) -> ApiResult<Option<&str>> {
        let bytes = self.fields.get(name).map_or(&[][..], |bytes| bytes);
        match str::from_utf8(bytes).map(str::trim) {
            Ok(text) if text.len() <= MAX_TEXT_BYTES => Ok(Some(text).filter(|it| !it.is_empty())),
            _ => {
                let fault = format!("give at most {MAX_TEXT_BYTES} bytes of UTF-8");
                Err(ApiError::invalid(name, fault))
            }
        }
    }

    pub fn parse<T: std::str::FromStr>(&self, name: &str, expected: &str) -> ApiResult<Option<T>> {
        // Python writes `True`.
        let parsed = self.text(name)?.map(|it| it.to_ascii_lowercase().parse());
        (parsed.transpose()).map_err(|_| ApiError::invalid(name, format!("use {expected}")))
    }
}
