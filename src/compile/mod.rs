//! From a model file to a program.

mod footprint;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use kiln_ir::{Graph, passes};

pub use footprint::Footprint;

use crate::backend::{Program, Tensors, Weights};
use crate::error::Result;
use crate::gguf::{Gguf, Metadata};
use crate::models;
use crate::quant::Format;

/// A model that is ready to load onto a device, whether it came from a GGUF or from a plan.
pub struct Compiled {
    pub metadata: Metadata,
    /// Where the weights are.
    pub gguf: Arc<Gguf>,
    /// Simplified, and not yet fused.
    pub portable: Graph,
    pub fuse: bool,
    pub program: Program,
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
        })
    }

    pub fn weights(&self) -> Result<Weights> {
        Weights::new(self.gguf.clone(), &self.program.graph)
    }
}

/// The graph before any pass.
pub fn lower(gguf: &Gguf) -> Result<Graph> {
    let tensors: Vec<_> = gguf.tensors().iter().map(|tensor| tensor.info()).collect();
    models::lower(&gguf.metadata, &tensors)
}

/// Fuses a portable graph, and assigns its buffers.
pub fn schedule(portable: &Graph, fuse: bool) -> Result<Program> {
    let fusion = if fuse { passes::FUSE } else { &[] };
    Ok(Program::new(passes::run(fusion, portable.clone())?))
}

impl Tensors for Gguf {
    fn get(&self, name: &str) -> Option<(&'static Format, &[u8])> {
        self.tensor(name)
            .map(|tensor| (tensor.format, self.data(tensor)))
    }

    fn release(&self, bytes: &[u8]) {
        Gguf::release(self, bytes);
    }
}
