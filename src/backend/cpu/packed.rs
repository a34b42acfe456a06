//! The weights of every matrix product, repacked into one region in the order of their use.

use std::collections::HashMap;

use kiln_ir::{Op, Value, Weight};

use super::memory::{Region, free_memory};
use super::pool::Pool;
use crate::backend::weights::Strips;
use crate::backend::{Program, Weights};
use crate::error::{Error, Result};
use crate::quant::Layout;

pub struct Packed {
    region: Region,
    matrices: HashMap<Value, Matrix>,
}

/// A stack of matrices, each padded to whole strips.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub layout: Layout,
    start: usize,
    strip_bytes: usize,
    /// In one matrix of the stack.
    strips: usize,
}

impl Matrix {
    /// Of one matrix of the stack.
    pub fn bytes(&self) -> usize {
        self.strips * self.strip_bytes
    }
}

impl Packed {
    pub fn new(
        program: &Program,
        weights: &Weights,
        lanes: usize,
        pool: &mut Pool,
    ) -> Result<Self> {
        let (graph, nodes) = (&program.graph, program.nodes().map(|(_, node)| node));
        let products = nodes.filter(|node| matches!(node.op, Op::MatMul(_)));
        let (mut matrices, mut order, mut end) = (HashMap::new(), Vec::new(), 0usize);
        for &value in products.flat_map(|node| &node.operands) {
            if let (Op::Weight(weight), false) = (graph.op_of(value), matrices.contains_key(&value))
            {
                let encoding = weights.matrix(weight).format.encoding;
                let layout = Layout { encoding, lanes };
                let matrix = Matrix {
                    layout,
                    start: end.next_multiple_of(64),
                    strip_bytes: layout.strip_bytes(weight.cols),
                    strips: weight.rows.div_ceil(lanes),
                };
                end = matrix.start + weight.stack * matrix.strips * matrix.strip_bytes;
                matrices.insert(value, matrix);
                order.push((weight, matrix));
            }
        }
        // The system would grant the memory all the same, and kill the process as it fills it.
        if let Some(free) = free_memory().filter(|&free| free < end) {
            let (needed, free) = (end >> 20, free >> 20);
            return Err(Error::Device(format!(
                "the weights need {needed} MiB of memory, and {free} are free; use a smaller model"
            )));
        }
        let region = Region::new(end, "weights")?;
        for (weight, matrix) in order {
            pack(weight, &matrix, weights, &region, pool);
            weights.release(weight);
        }
        Ok(Self { region, matrices })
    }

    pub fn strips(&self, weight: Value) -> Option<Strips<'_>> {
        let Matrix { layout, start, .. } = *self.matrices.get(&weight)?;
        let bytes = &self.region.get()[start..];
        Some(Strips { layout, bytes })
    }

    pub fn matrix(&self, weight: Value) -> Matrix {
        self.matrices[&weight]
    }

    #[inline(always)]
    pub fn strip(&self, matrix: &Matrix, index_in_stack: usize, strip: usize) -> &[u8] {
        let start = matrix.start + (index_in_stack * matrix.strips + strip) * matrix.strip_bytes;
        &self.region.get()[start..][..matrix.strip_bytes]
    }
}

fn pack(weight: &Weight, matrix: &Matrix, weights: &Weights, region: &Region, pool: &mut Pool) {
    let (stored, bytes) = (weights.matrix(weight), matrix.strip_bytes);
    let region = region.shared();
    pool.run(weight.stack * matrix.strips, &|strip, _| {
        let (index, first) = (
            strip / matrix.strips,
            strip % matrix.strips * matrix.layout.lanes,
        );
        let rows = (first..weight.rows).map(|row| stored.row(index, row));
        // SAFETY: each item has its own strip.
        let out = unsafe { region.part(matrix.start + strip * bytes, bytes) };
        matrix.layout.pack_strip(stored.format, rows, out);
    });
}
