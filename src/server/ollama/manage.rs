//! `/api/pull`, `/api/create`, `/api/copy` and `/api/delete`
//!
//! No text of a request is ever tried as a path: a model is found by its name in the catalog, and a
//! file by its digest among the uploads.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use kiln_base::progress::Progress;
use kiln_store::quantize::Recipe;
use kiln_store::{Blueprint, DamagedModel, Digest, Input, LocatedModel, ModelSettings, OllamaName};

use super::options::model_name;
use super::task;
use crate::http::{ApiError, ApiResult, JsonBody};
use crate::{CatalogEntry, SharedState, fields};

pub fn require_pull(server: &SharedState) -> ApiResult<()> {
    server.ollama.allow_pull.then_some(()).ok_or_else(|| {
        let setting = server.setting_names.allow_pull;
        let fault =
            format!("this server downloads nothing; use `kiln pull`, or start it with {setting}");
        ApiError::new(StatusCode::FORBIDDEN, fault)
    })
}

pub fn require_manage(server: &SharedState) -> ApiResult<()> {
    server.ollama.allow_manage.then_some(()).ok_or_else(|| {
        let setting = server.setting_names.allow_manage;
        let fault = format!(
            "this server changes no models; use `kiln create`, `cp` or `rm`, or start it with {setting}"
        );
        ApiError::new(StatusCode::FORBIDDEN, fault)
    })
}

fn required_name(body: &JsonBody) -> ApiResult<String> {
    model_name(body)?.ok_or_else(|| ApiError::invalid("model", "model is required"))
}

pub async fn pull(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    require_pull(&server)?;
    let (name, is_stream) = (required_name(&body)?, body.get("stream")?.unwrap_or(true));
    let remedies = server.remedies;
    let work = move |progress: &dyn Progress| pull_model(&server, &name, progress);
    task::run("pulling manifest", is_stream, remedies, work).await
}

/// Blocks.
pub fn pull_model(server: &SharedState, name: &str, progress: &dyn Progress) -> ApiResult<()> {
    // The server may have been started with the very model that is pulled.
    let hider = server.models.catalog()?.own_entry(name);
    if OllamaName::parse(name).is_some() && hider.is_some_and(|it| it.id.is_none()) {
        return Err(hidden(name, "model"));
    }
    Ok(kiln_store::pull(name, false, progress).map(drop)?)
}

/// Refuses a name that would go on meaning one of the server's own models. Blocks.
fn refuse_hidden(server: &SharedState, name: &OllamaName, field: &str) -> ApiResult<()> {
    let hider = server.models.catalog()?.own_entry(&name.to_string());
    hider.map_or(Ok(()), |entry| Err(hidden(&entry.name, field)))
}

fn hidden(name: &str, field: &str) -> ApiError {
    let fault = format!(
        "the server was started with a model called {name}, which would hide the new one; choose another name"
    );
    ApiError::invalid(field, fault)
}

#[rustfmt::skip]
const REFUSED: &[(&str, &str)] = &[
    ("modelfile path", "send from or files, as Ollama's clients have since 0.5.5"),
    ("remote_host", "Kiln runs its models itself"),
    ("draft_quantize", "quantise the draft model first"),
    ("info", "the model's own metadata is used"),
];

pub async fn create(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    require_manage(&server)?;
    body.refuse(REFUSED)?;
    let name = OllamaName::for_new_model(&required_name(&body)?)?;
    let text = |field| Ok::<_, ApiError>(body.get::<String>(field)?.filter(|it| !it.is_empty()));
    let (from, quantize) = (text("from")?, text("quantize")?.or(text("quantization")?));
    let settings = ModelSettings {
        template: text("template")?,
        system: text("system")?,
        messages: body.get("messages")?.unwrap_or_default(),
        parameters: body.get("parameters")?.unwrap_or_default(),
        license: fields::strings(&body, "license")?,
        renderer: text("renderer")?,
        parser: text("parser")?,
        requires: text("requires")?,
        parent: None,
    };
    let mut blueprint = Blueprint {
        base: None,
        inputs: uploads(&body, "files")?,
        adapters: uploads(&body, "adapters")?,
        drafts: uploads(&body, "draft_files")?,
        settings: settings.normalized()?,
        quantize: quantize.as_deref().map(Recipe::from_name).transpose()?,
    };
    if from.is_none() && blueprint.inputs.is_empty() {
        return Err(ApiError::invalid(
            "from",
            "give a model's name, or its files",
        ));
    }
    let (is_stream, remedies) = (body.get("stream")?.unwrap_or(true), server.remedies);
    let work = move |progress: &dyn Progress| {
        refuse_hidden(&server, &name, "model")?;
        server.models.loader.check(&blueprint.settings)?;
        if let Some(from) = from {
            blueprint.base = Some(match find(&server, &from, progress)? {
                Some(base) => base,
                None if server.ollama.allow_pull => kiln_store::pull(&from, false, progress)?,
                None => return Err(ApiError::unknown_model(&from)),
            });
        }
        Ok(kiln_store::create(&name, blueprint, progress).map(drop)?)
    };
    task::run("creating the model", is_stream, remedies, work).await
}

fn uploads(body: &JsonBody, field: &str) -> ApiResult<Vec<Input>> {
    let files: BTreeMap<String, String> = body.get(field)?.unwrap_or_default();
    let upload = |(name, digest): (String, String)| {
        let digest = Digest::parse(&digest).map_err(|it| ApiError::from(it).in_field(field))?;
        Ok(Input::Upload { name, digest })
    };
    files.into_iter().map(upload).collect()
}

/// Blocks.
fn find(
    server: &SharedState,
    name: &str,
    progress: &dyn Progress,
) -> ApiResult<Option<LocatedModel>> {
    let entry = server.models.catalog()?.find_by_name(name)?;
    Ok(entry
        .map(|it| server.models.loader.locate_for_copy(&it, progress))
        .transpose()?)
}

pub async fn copy(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    require_manage(&server)?;
    let source: String = body.require("source")?;
    let name = OllamaName::for_new_model(&body.require::<String>("destination")?)?;
    let remedies = server.remedies;
    let work = move |progress: &dyn Progress| {
        refuse_hidden(&server, &name, "destination")?;
        let model =
            find(&server, &source, progress)?.ok_or_else(|| ApiError::unknown_model(&source))?;
        Ok(kiln_store::copy(model, &name, progress).map(drop)?)
    };
    task::run("copying", false, remedies, work).await
}

pub async fn delete(State(server): State<SharedState>, body: JsonBody) -> ApiResult {
    require_manage(&server)?;
    let name = required_name(&body)?;
    let wanted = name.clone();
    let found = server
        .models
        .with_catalog(move |catalog| {
            // The catalog refuses a damaged model, which can still be deleted.
            let damaged =
                DamagedModel::find(&wanted).filter(|_| catalog.own_entry(&wanted).is_none());
            let entry = damaged.and_then(|it| CatalogEntry::of_named(it.model));
            entry.map_or_else(|| catalog.find_by_name(&wanted), |it| Ok(Some(it)))
        })
        .await?;
    // Requests may leave out a tag that only one model has. To delete it, they have to give it.
    let exact = OllamaName::parse(&name).map(|it| it.to_string());
    let is_meant = |listed: &str| {
        exact
            .as_ref()
            .is_none_or(|it| it.eq_ignore_ascii_case(listed))
    };
    let entry = found.filter(|it| it.id.is_none() || is_meant(&it.name));
    let entry = entry.ok_or_else(|| ApiError::unknown_model(&name))?;
    let listed = entry.name.clone();
    // Windows does not delete a file that is mapped.
    server.models.unload(&listed).await;
    let work = move |progress: &dyn Progress| {
        let is_stored = kiln_store::list()?
            .iter()
            .any(|it| it.name == listed && it.path == entry.path);
        if !is_stored {
            let fault = "the server was started with this model; delete its file by hand";
            return Err(ApiError::invalid("model", fault));
        }
        Ok(kiln_store::remove_listed(&listed, Some(listed.as_ref()), progress).map(drop)?)
    };
    task::run("deleting", false, server.remedies, work).await?;
    Ok(StatusCode::OK.into_response())
}
