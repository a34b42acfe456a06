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

use kiln_base::{Error, Result};
use kiln_formats::gguf::{Metadata, TensorInfo};
use kiln_ir::Graph;

use net::Net;
use source::Source;

pub use output::{DEEPSTACK_KEY, INPUT_EMBEDDINGS, Output, Pooling};
pub use published::Published;
pub use source::architecture;

/// Lowers the graph with [`INPUT_EMBEDDINGS`] and with every [`Output`] that the model has.
/// [`kiln_ir::passes::specialize`] cuts it down to those of one use.
pub fn lower(metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Graph> {
    let output = Output::of(metadata, tensors)?;
    let metadata = ollama::corrected(metadata, tensors)?;
    let source = Source::new(&metadata, tensors)?;
    let lower = families::find(source.architecture)?;
    if tensors.is_empty() {
        let fault = "the file has a vocabulary and no weights; give a whole model";
        return Err(Error::Unsupported(fault.into()));
    }
    let mut net = Net::new(source, output);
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
