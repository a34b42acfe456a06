//! Rewrites a GGUF model in other formats.
//!
//! A [`Recipe`] chooses each tensor's format. The tensors are then cut into chunks, which all the
//! cores encode while one thread writes.

mod chunk;
pub mod imatrix;
mod mixes;
mod recipe;
#[cfg(test)]
mod tests;

use std::path::Path;

use kiln_base::progress::Progress;
use kiln_base::{Cause, Error, Result, files, parallel};
use kiln_formats::gguf::{self, Gguf, Metadata, Tensor, TensorInfo};
use kiln_formats::quant::Encoding;

use chunk::QuantizeJob;
use imatrix::Imatrix;

pub use recipe::{Adjustments, Recipe};

pub struct QuantizeOptions {
    pub recipe: Recipe,
    pub adjustments: Adjustments,
    pub imatrix: Option<Imatrix>,
    pub allow_requantize: bool,
}

/// Everything about the new file but its weights.
pub struct Quantizer<'a> {
    model: &'a Gguf,
    options: &'a QuantizeOptions,
    metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

impl<'a> Quantizer<'a> {
    pub fn new(
        model: &'a Gguf,
        options: &'a QuantizeOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        check_source(model, options)?;
        let mut metadata = model.metadata.clone();
        // These keys describe the old file alone.
        metadata.retain(|key| !key.starts_with("split.") && !key.starts_with("quantize."));
        let mut tensors: Vec<_> = model.tensors().iter().map(Tensor::info).collect();
        let mut notices =
            (options.recipe).apply_with(&options.adjustments, &mut metadata, &mut tensors);
        if let Some(imatrix) = &options.imatrix {
            notices.extend(imatrix.check(&tensors)?);
            imatrix.describe(&mut metadata);
        }
        notices.iter().for_each(|notice| progress.notice(notice));
        Ok(Self {
            model,
            options,
            metadata,
            tensors,
        })
    }

    /// Writes `output` whole or not at all.
    pub fn write(&self, output: &Path, threads: usize, progress: &dyn Progress) -> Result<()> {
        let imatrix = self.options.imatrix.as_ref();
        files::refuse_to_replace(self.model.paths().chain(imatrix.map(Imatrix::path)), output)?;
        let bytes = self.tensors.iter().map(TensorInfo::bytes).sum::<usize>()
            + self.metadata.encode().len();
        files::require_space(files::folder_of(output), bytes as u64)?;
        let job = |(source, target): (&'a Tensor, &TensorInfo)| QuantizeJob {
            model: self.model,
            source,
            target: target.format,
            importance: imatrix.and_then(|imatrix| imatrix.columns(&source.name)),
        };
        let jobs: Vec<_> = (self.model.tensors().iter().zip(&self.tensors).map(job)).collect();
        let chunks = jobs
            .iter()
            .flat_map(|job| job.chunks().map(move |chunk| (job, chunk)));

        let write = |encoded: &mut dyn Iterator<Item = Result<Vec<u8>>>| {
            gguf::write(output, &self.metadata, &self.tensors, |index, sink| {
                for (chunk, bytes) in jobs[index].chunks().zip(&mut *encoded) {
                    sink(&bytes?)?;
                    progress.advance(jobs[index].source.format.bytes(chunk.len()) as u64);
                }
                Ok(())
            })
        };
        let task = format!("quantising to {}", self.options.recipe.name());
        let total = jobs.iter().map(|job| job.source.bytes() as u64).sum();
        progress.during(&task, total, || {
            parallel::map(threads, chunks, |(job, chunk)| job.encode(chunk), write)
        })
    }
}

fn check_source(model: &Gguf, options: &QuantizeOptions) -> Result<()> {
    let is_coded = |tensor: &&Tensor| matches!(tensor.format.encoding, Encoding::Coded(_));
    let fault = match model.tensors().iter().find(is_coded) {
        None if model.tensors().is_empty() => "has no weights; give a whole model",
        Some(_) if !options.allow_requantize => {
            return Err(Cause::AlreadyQuantized {
                path: model.path().into(),
            }
            .into());
        }
        _ => return Ok(()),
    };
    Err(Error::Input(format!("{} {fault}", model.path().display())))
}
