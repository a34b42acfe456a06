//! `/lora-adapters`

use axum::extract::{RawQuery, State};
use serde_json::{Value, json};

use crate::fields::{AdapterScale, adapter_scales, unknown_adapter};
use crate::http::{self, ApiError, ApiResult, JsonList};
use crate::{SharedState, lock};

pub async fn list(State(server): State<SharedState>, RawQuery(query): RawQuery) -> ApiResult {
    let model = super::lease(&server, query.as_deref()).await?;
    let info = model.engine().info();
    let scales = lock(&server.adapter_scales)
        .clone()
        .unwrap_or(info.adapter_scales.clone());
    let adapters = info.adapters.iter().enumerate().map(|(id, path)| {
        json!({ "id": id, "path": path.to_string_lossy(), "scale": scales.get(id).unwrap_or(&0.0) })
    });
    Ok(http::json(adapters.collect::<Value>()))
}

/// Sets the scales of later requests that give none. Every model has the same adapters.
pub async fn set(
    State(server): State<SharedState>,
    RawQuery(query): RawQuery,
    JsonList(list): JsonList<AdapterScale>,
) -> ApiResult {
    let (scales, model) = (
        adapter_scales(&list)?,
        super::lease(&server, query.as_deref()).await?,
    );
    if !model.engine().info().generates {
        return Err(ApiError::invalid(
            "model",
            "embeddings use the adapters as they were loaded",
        ));
    } else if scales.len() > model.engine().info().adapters.len() {
        return Err(unknown_adapter());
    }
    *lock(&server.adapter_scales) = Some(scales);
    Ok(http::json(json!({ "success": true })))
}
