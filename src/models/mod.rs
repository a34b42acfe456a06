//! Lowers a model's metadata and tensor shapes to a graph. No weight is read.

mod attention;
mod feed_forward;
mod llama;
mod net;
mod rotary;
mod source;

use kiln_ir::Graph;

use crate::error::{Error, Result, quoted};
use crate::gguf::{Metadata, TensorInfo};
use net::Net;
use source::Source;

type Lower = fn(&mut Net) -> Result<()>;

/// Each value of `general.architecture` that Kiln runs.
const FAMILIES: &[(&str, Lower)] = &[("llama", llama::lower)];

pub fn lower(metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Graph> {
    let architecture = architecture(metadata)?;
    let Some((_, lower)) = FAMILIES.iter().find(|(name, _)| *name == architecture) else {
        let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
        return Err(Error::Unsupported(format!(
            "the architecture {} is not supported; use a model of one of these: {}",
            quoted(architecture),
            known.join(", ")
        )));
    };
    if tensors.is_empty() {
        let fault = "the file has a vocabulary and no weights; give a whole model";
        return Err(Error::Unsupported(fault.into()));
    }
    let mut net = Net::new(Source::new(architecture, metadata, tensors));
    lower(&mut net)?;
    net.finish()
}

pub fn architecture(metadata: &Metadata) -> Result<&str> {
    metadata.require("general.architecture")
}

/// The length that the model was trained for.
pub fn trained_context(metadata: &Metadata) -> Result<usize> {
    Source::new(architecture(metadata)?, metadata, &[]).count("context_length")
}

pub fn layers(metadata: &Metadata) -> Result<usize> {
    Source::new(architecture(metadata)?, metadata, &[]).count("block_count")
}
