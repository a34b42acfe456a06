//! From a model file to a program.

#[cfg(test)]
mod invariance;
mod lora;
mod placement;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use kiln_backend::{Program, Weights};
use kiln_base::{Cause, Result};
use kiln_formats::gguf::{Gguf, Metadata, TensorInfo};
use kiln_ir::{Graph, passes};

use crate::models::{self, Output, Pooling};

pub use kiln_backend::Footprint;
pub use lora::LoraAdapter;
pub use placement::{CpuOffload, Layers, Shares};

/// A model that is ready to load onto a device, whether it came from a GGUF or from a plan.
pub struct Compiled {
    pub metadata: Metadata,
    /// Where the weights are.
    pub gguf: Arc<Gguf>,
    /// Simplified, and not yet fused.
    pub portable: Graph,
    pub fuse: bool,
    pub program: Program,
    /// Both graphs include them.
    pub adapters: Vec<LoraAdapter>,
}

impl Compiled {
    pub fn new(mut gguf: Gguf, fuse: bool) -> Result<Self> {
        let portable = passes::run(passes::SIMPLIFY, lower(&gguf)?)?;
        Ok(Self {
            metadata: std::mem::take(&mut gguf.metadata),
            gguf: Arc::new(gguf),
            program: schedule(&portable, fuse)?,
            portable,
            fuse,
            adapters: Vec::new(),
        })
    }

    /// For a model that has none yet.
    pub fn with_adapters(self, adapters: Vec<LoraAdapter>) -> Result<Self> {
        if adapters.is_empty() {
            return Ok(self);
        }
        for adapter in &adapters {
            adapter.check(&self.metadata, &self.gguf, &self.portable)?;
        }
        let portable = lora::apply(&adapters, self.portable)?;
        Ok(Self {
            program: schedule(&portable, self.fuse)?,
            portable,
            adapters,
            ..self
        })
    }

    /// Tells one set of adapters from another. Empty without any.
    pub fn adapter_key(&self) -> String {
        self.adapters.iter().map(LoraAdapter::fingerprint).collect()
    }

    /// What the model was made to give, and so what [`Self::new`] and a plan have a graph for.
    pub fn output(&self) -> Result<Output> {
        Output::of(&self.metadata, &shapes(&self.gguf))
    }

    pub fn pooling(&self) -> Result<Option<Pooling>> {
        Pooling::of(&self.metadata, &shapes(&self.gguf))
    }

    /// The same model with a graph that gives `output`, such as a generator's hidden states.
    pub fn giving(self, output: Output) -> Result<Self> {
        if output == self.output()? {
            return Ok(self);
        }
        let graph = models::lower_to(output, &self.metadata, &shapes(&self.gguf))?;
        let portable = lora::apply(&self.adapters, passes::run(passes::SIMPLIFY, graph)?)?;
        Ok(Self {
            program: schedule(&portable, self.fuse)?,
            portable,
            ..self
        })
    }

    /// Refuses a model that has no next token to predict.
    pub fn generative(self) -> Result<Self> {
        match self.output()? {
            Output::Logits => Ok(self),
            Output::Embeddings => Err(Cause::OnlyEmbeds.into()),
            Output::Scores => Err(Cause::OnlyRanks.into()),
        }
    }

    pub fn weights(&self) -> Result<Weights> {
        let (model, adapters) = (self.gguf.clone(), self.adapters.clone());
        Weights::new(
            Arc::new(lora::Adapted { model, adapters }),
            &self.program.graph,
        )
    }
}

/// The graph before any pass.
pub fn lower(gguf: &Gguf) -> Result<Graph> {
    models::lower(&gguf.metadata, &shapes(gguf))
}

fn shapes(gguf: &Gguf) -> Vec<TensorInfo> {
    gguf.tensors().iter().map(|tensor| tensor.info()).collect()
}

/// Fuses a portable graph, and assigns its buffers.
pub fn schedule(portable: &Graph, fuse: bool) -> Result<Program> {
    let fusion = if fuse { passes::FUSE } else { &[] };
    Ok(Program::new(passes::run(fusion, portable.clone())?))
}
