//! `/v1/responses`

mod input;
mod output;
mod store;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use kiln_engine::Prompt;
use serde_json::json;

use crate::generation::Generation;
use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::timings::StreamReports;
use crate::{SharedState, blocking, fields, logprobs, stream};
use input::InputItems;
use output::ResponseBuilder;
use store::Session;

pub use store::ResponseStore;

#[rustfmt::skip]
const REFUSED: &[(&str, &str)] = &[
    ("conversation prompt", "use previous_response_id, or send the whole input"),
    ("background", "use stream"),
];

pub async fn create(
    State(server): State<SharedState>,
    session: Session,
    body: JsonBody,
) -> ApiResult {
    body.refuse(REFUSED)?;
    let (mut request, is_stream) = (
        fields::single(fields::request(&body)?)?,
        body.flag("stream")?,
    );
    let reports = StreamReports::new(&body)?;
    let items = InputItems::read(&body, &session)?;
    let (conversation, tools) = input::conversation(&body, &items)?;
    request.is_ephemeral = body.get("store")? == Some(false);
    let to_store = (!request.is_ephemeral)
        .then(|| session.begin(&items.all))
        .transpose()?;
    drop(items);
    request.prompt = Prompt::Chat(conversation);
    let top = logprobs::alternatives(&body, "top_logprobs")?;
    let includes =
        fields::strings(&body, "include")?.contains(&"message.output_text.logprobs".into());
    request.sampling.n_probs = top.filter(|&count| count > 0).or(includes.then_some(0));
    request.overflow = match body.get::<String>("truncation")?.as_deref() {
        None => None,
        Some(choice @ ("auto" | "disabled")) => Some(fields::truncation(choice == "auto")),
        Some(_) => return Err(ApiError::invalid("truncation", "use auto or disabled")),
    };

    let model = server.models.lease_for(&body).await?;
    let name_field =
        |error: ApiError| fields::name_grammar(&body, error.renaming("messages", "input"));
    let mut generation = Generation::start(&server, model, request)
        .await
        .map_err(name_field)?;
    let mut response = ResponseBuilder::new(&body, &generation, tools, to_store, reports);
    if is_stream {
        return Ok(stream::respond(generation, response));
    }
    generation
        .for_each(|event| response.absorb(event, &mut |_| ()))
        .await?;
    Ok(http::json(response.object))
}

pub async fn count_tokens(
    State(server): State<SharedState>,
    session: Session,
    body: JsonBody,
) -> ApiResult {
    body.refuse(REFUSED)?;
    let prompt = Prompt::Chat(input::conversation(&body, &InputItems::read(&body, &session)?)?.0);
    let model = server.models.lease_for(&body).await?;
    let tokens = blocking(move || model.engine().encode(&prompt)).await??;
    Ok(http::json(
        json!({ "object": "response.input_tokens", "input_tokens": tokens.len() }),
    ))
}

type IdPath = Result<Path<String>, PathRejection>;

pub async fn retrieve(session: Session, id: IdPath) -> ApiResult {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    Ok(http::json(session.response(&id)?))
}

pub async fn delete(session: Session, id: IdPath) -> ApiResult {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    session.delete(&id)?;
    Ok(http::json(
        json!({ "id": id, "object": "response", "deleted": true }),
    ))
}
