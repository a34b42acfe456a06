//! `/slots`: what each slot is doing, and its save, restore and erase.

use std::path::PathBuf;
use std::time::Instant;

use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequest, Path, RawQuery, Request, State};
use axum::http::StatusCode;
use kiln_base::{Error, ErrorKind};
use kiln_engine::{SlotStatus, Transfer};
use serde_json::{Value, json};

use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::models::Lease;
use crate::{SharedState, blocking};

const MAX_NAME_BYTES: usize = 200;

/// Lists the slots, with counts and never with text: any client of the server can read this.
pub async fn list(State(server): State<SharedState>, RawQuery(query): RawQuery) -> ApiResult {
    if !server.lists_slots {
        let fault = format!(
            "the slots are not listed; start without {}",
            server.setting_names.no_slots
        );
        return Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, fault));
    }
    let model = super::lease(&server, query.as_deref()).await?;
    let context = model.engine().info().context;
    let slots = blocking(move || model.engine().slots()).await??;
    let needs_one = query.is_some_and(|it| http::query_value(&it, "fail_on_no_slot").is_some());
    if needs_one && slots.iter().all(|slot| slot.is_running) {
        return Err(ApiError::unavailable("no slot is free; try again shortly"));
    }
    let describe = |(id, slot): (usize, SlotStatus)| {
        let remaining = slot.remaining.map_or(json!(-1), Value::from);
        json!({
            "id": id,
            "n_ctx": context,
            "is_processing": slot.is_running,
            "n_prompt_tokens": slot.tokens - slot.generated.min(slot.tokens),
            "next_token": [{
                "has_next_token": slot.is_running,
                "n_remain": remaining,
                "n_decoded": slot.generated,
            }],
        })
    };
    Ok(http::json(
        slots
            .into_iter()
            .enumerate()
            .map(describe)
            .collect::<Value>(),
    ))
}

pub async fn act(
    State(server): State<SharedState>,
    id: Result<Path<usize>, PathRejection>,
    RawQuery(query): RawQuery,
    request: Request,
) -> ApiResult {
    let Path(id) = id.map_err(|_| ApiError::invalid("id_slot", "give a slot's number"))?;
    let action = query
        .as_deref()
        .and_then(|query| http::query_value(query, "action"));
    let (is_save, started) = (action.as_deref() == Some("save"), Instant::now());
    match action.as_deref() {
        Some("save" | "restore") => {}
        Some("erase") => {
            let model = check(super::lease(&server, query.as_deref()).await?, id)?;
            let count = blocking(move || model.engine().erase_slot(id)).await??;
            return Ok(http::json(json!({ "id_slot": id, "n_erased": count })));
        }
        _ => return Err(ApiError::invalid("action", "use save, restore or erase")),
    }
    let body = JsonBody::from_request(request, &server).await?;
    let name: String = body.require("filename")?;
    let path = file(&server, &name)?;
    let model = match body.at("model").is_null() {
        true => super::lease(&server, query.as_deref()).await?,
        false => server.models.lease_for(&body).await?,
    };
    let model = check(model, id)?;
    let transfer = blocking(move || match is_save {
        true => model.engine().save_slot(id, &path),
        false => model.engine().restore_slot(id, &path),
    });
    let Transfer { tokens, bytes } = transfer
        .await?
        .map_err(|error| blame_file(error, is_save))?;
    let time = 1e3 * started.elapsed().as_secs_f64();
    let [counted, measured, timed] = match is_save {
        true => ["n_saved", "n_written", "save_ms"],
        false => ["n_restored", "n_read", "restore_ms"],
    };
    Ok(http::json(json!({
        "id_slot": id, "filename": name, counted: tokens, measured: bytes, "timings": { timed: time },
    })))
}

fn check(model: Lease, id: usize) -> ApiResult<Lease> {
    match model.engine().info() {
        info if !info.generates => Err(ApiError::invalid(
            "model",
            "it only embeds, and has no slots",
        )),
        info if id >= info.parallel => Err(ApiError::invalid(
            "id_slot",
            format!("use 0 to {}", info.parallel - 1),
        )),
        _ => Ok(model),
    }
}

/// The path of a file in the folder for slots. The name has to mean that on every system, so it may
/// not be a path, a hidden file, or one of Windows' devices or streams.
fn file(server: &SharedState, name: &str) -> ApiResult<PathBuf> {
    let Some(folder) = &server.slot_folder else {
        let fault = format!(
            "slots cannot be saved; start with {}",
            server.setting_names.slot_folder
        );
        return Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, fault));
    };
    let stem = name
        .split(['.', ' '])
        .next()
        .unwrap_or_default()
        .to_ascii_uppercase();
    let is_port = ["COM", "LPT"].contains(&stem.trim_end_matches(char::is_numeric));
    let is_plain = |c: char| c.is_alphanumeric() || "._-+=@,() ".contains(c);
    if stem.is_empty()
        || is_port
        || ["CON", "PRN", "AUX", "NUL"].contains(&&*stem)
        || name.len() > MAX_NAME_BYTES
        || name.ends_with(['.', ' '])
        || !name.chars().all(is_plain)
    {
        return Err(ApiError::invalid(
            "filename",
            "give a bare name, such as chat-1.bin",
        ));
    }
    let path = folder.join(name);
    match path.is_symlink() {
        true => Err(ApiError::invalid(
            "filename",
            "that is a link; give another name",
        )),
        false => Ok(path),
    }
}

/// A file that cannot be restored is the request's fault, and a disk that cannot be written is not.
fn blame_file(error: Error, is_save: bool) -> ApiError {
    match error.kind() {
        ErrorKind::Device => error.into(),
        kind if is_save && kind != ErrorKind::Input => error.into(),
        _ => ApiError::from_error(StatusCode::BAD_REQUEST, error)
            .with_remedy(|_| Some("give a file that was saved with this model and context".into()))
            .in_field("filename"),
    }
}
