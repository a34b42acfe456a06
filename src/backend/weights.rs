//! The tensors that a graph names, checked against it.

use std::collections::HashMap;
use std::sync::Arc;

use kiln_ir::{Graph, Op, Param, Weight};

use crate::error::{Error, Result, quoted};
use crate::quant::{Format, Layout};

/// A backend may copy a tensor for each node that names it, so a small graph could otherwise fill
/// any memory. A compiled model names each number once or twice.
const MAX_COPIES: usize = 4;

/// Where a model's tensors are.
pub trait Tensors: Send + Sync {
    fn get(&self, name: &str) -> Option<(&'static Format, &[u8])>;

    /// Says that `bytes`, a piece of a tensor, have been copied and need not stay in memory.
    fn release(&self, _bytes: &[u8]) {}
}

/// Proof that every weight and parameter of one graph is there, in its format and at its size.
#[derive(Clone)]
pub struct Weights(Arc<dyn Tensors>);

/// A weight's rows as the file stores them.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub format: &'static Format,
    weight: &'a Weight,
    bytes: &'a [u8],
}

/// A weight as a backend has repacked it: `bytes` starts with the strips of each of its matrices.
#[derive(Clone, Copy)]
pub struct Strips<'a> {
    pub layout: Layout,
    pub bytes: &'a [u8],
}

impl Weights {
    pub fn new(tensors: Arc<dyn Tensors>, graph: &Graph) -> Result<Self> {
        // For each tensor, how many more of its numbers the graph may still ask for.
        let mut allowances = HashMap::new();
        for node in graph.nodes() {
            let (Op::Weight(Weight { tensor, .. }) | Op::Param(Param { tensor, .. })) = &node.op
            else {
                continue;
            };
            let fits = tensors.get(tensor).is_some_and(|(format, bytes)| {
                let elements = bytes.len() / format.block_bytes * format.block_len;
                let allowance = allowances.entry(tensor).or_insert(MAX_COPIES * elements);
                let mut take = |count: usize| {
                    allowance
                        .checked_sub(count)
                        .map(|left| *allowance = left)
                        .is_some()
                };
                match &node.op {
                    Op::Weight(weight) => {
                        let last = weight.source_row(weight.stack - 1, weight.rows - 1);
                        format.name == weight.format
                            && weight.cols.is_multiple_of(format.block_len)
                            && last < elements / weight.cols
                            && take(weight.stack * weight.rows * weight.cols)
                    }
                    Op::Param(param) => param.start + param.width <= elements && take(param.width),
                    _ => true,
                }
            });
            if !fits {
                let tensor = quoted(tensor);
                let fault = format!("the tensor {tensor} is missing or has the wrong shape");
                return Err(Error::Corrupt(fault));
            }
        }
        Ok(Self(tensors))
    }

    fn tensor(&self, name: &str) -> (&'static Format, &[u8]) {
        self.0.get(name).expect("checked against the graph")
    }

    pub fn matrix<'a>(&'a self, weight: &'a Weight) -> Stored<'a> {
        let (format, bytes) = self.tensor(&weight.tensor);
        Stored {
            format,
            weight,
            bytes,
        }
    }

    pub fn vector(&self, param: &Param) -> Vec<f32> {
        let (format, bytes) = self.tensor(&param.tensor);
        let first = param.start - param.start % format.block_len;
        let end = (param.start + param.width).next_multiple_of(format.block_len);
        let mut numbers = vec![0.0; end - first];
        format.decode(&bytes[format.bytes(first)..format.bytes(end)], &mut numbers);
        numbers[param.start - first..][..param.width].to_vec()
    }

    /// Call once a weight has been repacked.
    pub fn release(&self, weight: &Weight) {
        self.0.release(self.tensor(&weight.tensor).1);
    }
}

impl<'a> Stored<'a> {
    pub fn row(&self, matrix: usize, row: usize) -> &'a [u8] {
        let size = self.format.bytes(self.weight.cols);
        &self.bytes[self.weight.source_row(matrix, row) * size..][..size]
    }
}
