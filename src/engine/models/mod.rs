//! Lowers a model's metadata and tensor shapes to a graph. No weight is read.
//!
//! A file in `families` composes the `blocks`, which take their sizes and options from a `Source`.

mod blocks;
mod families;
mod leftovers;
mod net;
mod ollama;
mod output;
pub mod projectors;
mod published;
mod source;
#[cfg(test)]
mod tests;

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Metadata, TensorInfo};
use kiln_ir::Graph;

use net::Net;
use source::Source;

pub use output::{DEEPSTACK_KEY, INPUT_EMBEDDINGS, Output, Pooling};
pub(crate) use output::{DRAFT_LOGITS, DRAFT_STATE, STATE, deepstack_input};
pub use published::Published;
pub(crate) use source::DRAFT_PREFIX;
pub use source::architecture;

/// Lowers the graph with [`INPUT_EMBEDDINGS`] and with every [`Output`] that the model has.
/// [`kiln_ir::passes::specialize`] cuts it down to those of one use.
pub fn lower(metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Graph> {
    lower_with(metadata, tensors, None)
}

/// The same with a draft head: the one in the file `apart`, or else the model's own. Returns `None`
/// if there is no such head, or if the family's is not known.
pub(crate) fn lower_with_draft_head(
    model: (&Metadata, &[TensorInfo]),
    apart: Option<(&Metadata, &[TensorInfo])>,
) -> Result<Option<Graph>> {
    let (metadata, tensors) = apart.unwrap_or(model);
    let metadata = ollama::corrected(metadata, tensors)?;
    let Some(head) = Source::of_draft_head(&metadata, tensors, apart.is_some())? else {
        return Ok(None);
    };
    let (own, wanted) = (head.architecture, architecture(model.0)?);
    if own.strip_suffix("-assistant").unwrap_or(own) != wanted {
        let [own, wanted] = [own, wanted].map(quoted);
        return Err(Error::Input(format!(
            "its architecture is {own}, and the model's is {wanted}"
        )));
    }
    let graph = lower_with(model.0, model.1, Some(head))?;
    Ok(graph.output_index(DRAFT_LOGITS).map(|_| graph))
}

/// Whether a file has a draft head, and no layers for it to follow.
pub fn is_only_draft_head(metadata: &Metadata, tensors: &[TensorInfo]) -> bool {
    let has_layers = tensors.iter().any(|it| it.name.starts_with("blk.0."));
    let head = Source::of_draft_head(metadata, tensors, true);
    matches!(head, Ok(Some(head)) if head.is_assistant() || !has_layers)
}

fn lower_with(metadata: &Metadata, tensors: &[TensorInfo], head: Option<Source>) -> Result<Graph> {
    if is_only_draft_head(metadata, tensors) {
        let fault =
            "the file has only a draft head; run its model, with this file as the draft model";
        return Err(Error::Unsupported(fault.into()));
    }
    let output = Output::of(metadata, tensors)?;
    let metadata = ollama::corrected(metadata, tensors)?;
    let source = Source::new(&metadata, tensors)?;
    let lower = families::find(source.architecture)?;
    if tensors.is_empty() {
        let fault = "the file has a vocabulary and no weights; give a whole model";
        return Err(Error::Unsupported(fault.into()));
    }
    let mut net = Net::new(source, output);
    net.head = head;
    lower(&mut net)?;
    leftovers::check(&net.source)?;
    net.graph.verify()?;
    Ok(net.graph)
}

/// The length that the model was trained for.
pub fn trained_context(metadata: &Metadata) -> Result<usize> {
    Source::new(metadata, &[])?.count("context_length")
}

/// The length that the model was trained for before any RoPE scaling.
pub fn original_context(metadata: &Metadata) -> Result<usize> {
    Source::new(&ollama::corrected(metadata, &[])?, &[])?.original_context()
}
