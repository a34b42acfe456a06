//! `/lora-adapters`, and the lists of scales that it shares with a request's `lora`.

use axum::extract::{RawQuery, State};
use kiln_engine::compile::AdapterScales;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::{self, ApiError, ApiResult, JsonList};
use crate::{SharedState, lock};

/// Far more than any model is given.
const MAX_ADAPTERS: usize = 1024;

#[derive(Deserialize)]
pub struct AdapterScale {
    id: usize,
    scale: f32,
}

/// Gives a scale to each adapter up to the last one in `list`. Those that it leaves out get 0.
pub fn adapter_scales(list: &[AdapterScale]) -> ApiResult<AdapterScales> {
    let mut scales = Vec::new();
    for &AdapterScale { id, scale } in list {
        if id >= MAX_ADAPTERS || !scale.is_finite() {
            return Err(unknown_adapter());
        }
        scales.resize(scales.len().max(id + 1), 0.0);
        scales[id] = scale;
    }
    Ok(scales.into())
}

fn unknown_adapter() -> ApiError {
    ApiError::invalid(
        "lora",
        "give ids that /lora-adapters lists, each with a finite scale",
    )
}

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
