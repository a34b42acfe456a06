//! The buffers of a blueprint, each created when lowering first asks for it.

use std::collections::HashMap;

use kiln_base::{BufferUse, Cause, Result};
use kiln_ir::{Bounds, Dim, Symbol, Value};

use super::kernel::Vector;
use crate::blueprint::{Buffer, BufferId, Contents, Size, StateBuffer, StreamedWeight};
use crate::matrix::{GpuMatrix, RowOrder, WeightShard};

/// The role of a buffer that is reused from node to node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ScratchKind {
    /// The buffer with this index in the program's allocation.
    Allocated(usize),
    /// The input of a GEMM, normalised and converted to the format that the GEMM multiplies.
    Prepared,
    /// One of the two buffers for the input of a GEMV as int8.
    Rounded(usize),
    /// The result of a branch, before a RoPE or a cache write that its kernel cannot fuse.
    Deferred(usize),
    /// The operands of a branch's map, packed side by side to save bindings.
    Operands(usize),
    /// The rows of an MoE layer, sorted by expert.
    Grouped,
    /// The partial results of split-KV attention or of a split-K matmul.
    Partials,
    /// An indexer's score for each block, or the rows that n-grams hash to.
    Candidates,
    /// The maximum of each group of the result, from the first pass of top-k.
    GroupMaxima,
    /// The top k values of each row of the result, with their tokens.
    TopK,
}

#[derive(PartialEq, Eq, Hash)]
enum BufferKey {
    Scratch(ScratchKind),
    /// A state buffer, identified by the state's declaration and the shard's first page.
    State(Value, usize),
    /// The buffer into which each streamed node in turn uploads its weight with this index.
    StreamedWeight(usize),
    Vectors(Vec<Value>),
    /// Weights are identified by tensor and rows, so that tied weights share a buffer even if they
    /// are separate nodes.
    Weights(String, [usize; 6], RowOrder, WeightShard),
}

pub struct Buffers {
    list: Vec<Buffer>,
    ids: HashMap<BufferKey, BufferId>,
    /// The node that is being lowered, if its weights are streamed from the host.
    pub streamed_node: Option<usize>,
}

impl Buffers {
    pub fn new(inputs: Size) -> Self {
        let contents = Contents::Scratch;
        Self {
            list: vec![Buffer {
                contents,
                size: inputs,
            }],
            ids: HashMap::new(),
            streamed_node: None,
        }
    }

    fn get(
        &mut self,
        key: BufferKey,
        bytes: usize,
        contents: impl FnOnce() -> Contents,
    ) -> BufferId {
        *self.ids.entry(key).or_insert_with(|| {
            let (contents, size) = (contents(), Size::fixed(bytes));
            self.list.push(Buffer { contents, size });
            BufferId(self.list.len() - 1)
        })
    }

    /// Grows `scratch` to hold `count` rows of `width` words.
    pub fn rows(&mut self, scratch: ScratchKind, count: Dim, width: usize) -> BufferId {
        let id = self.at_least(scratch, 0);
        let size = &mut self.list[id.0].size;
        let rate = match count.symbol {
            Symbol::Tokens => &mut size.per_token,
            Symbol::Outputs => &mut size.per_output,
        };
        *rate = (4 * count.factor * width).max(*rate);
        id
    }

    /// Grows `scratch` to hold `bytes`.
    pub fn at_least(&mut self, scratch: ScratchKind, bytes: usize) -> BufferId {
        let id = self.get(BufferKey::Scratch(scratch), 0, || match scratch {
            ScratchKind::Allocated(index) => Contents::Values(index),
            _ => Contents::Scratch,
        });
        let size = &mut self.list[id.0].size;
        size.least = size.least.max(bytes);
        id
    }

    pub fn state(&mut self, origin: Value, state: StateBuffer) -> BufferId {
        let (key, bytes) = (
            BufferKey::State(origin, state.places.start),
            state.places.len() * state.bytes,
        );
        self.get(key, bytes, || Contents::State(state))
    }

    pub fn vectors(&mut self, vectors: &[Vector]) -> BufferId {
        let values: Vec<_> = vectors.iter().map(|vector| vector.0).collect();
        let bytes = vectors.iter().map(|vector| 4 * vector.padded()).sum();
        self.get(BufferKey::Vectors(values.clone()), bytes, || {
            Contents::Vectors(values)
        })
    }

    pub fn weights(&mut self, matrix: &GpuMatrix, shard: &WeightShard) -> BufferId {
        let weight = &matrix.weight;
        let [start, len, period] = weight.view.map_or([0; 3], |v| [v.start, v.len, v.period]);
        let rows = [weight.stack, weight.rows, weight.cols, start, len, period];
        let key = BufferKey::Weights(weight.tensor.clone(), rows, matrix.order, shard.clone());
        let bytes = matrix.codebook().len() + shard.strip_count() * matrix.strip_bytes();
        match self.streamed_node {
            Some(node) => self.streaming_buffer(
                bytes,
                StreamedWeight {
                    node,
                    matrix: matrix.clone(),
                    shard: shard.clone(),
                },
            ),
            None => self.get(key, bytes, || {
                Contents::Weights(matrix.clone().into(), shard.clone())
            }),
        }
    }

    /// Assigns `weight` to the first streaming buffer that its node does not use yet.
    fn streaming_buffer(&mut self, bytes: usize, weight: StreamedWeight) -> BufferId {
        for index in 0.. {
            let id = self.get(BufferKey::StreamedWeight(index), 0, || {
                Contents::Streamed(Vec::new())
            });
            if let Buffer {
                contents: Contents::Streamed(streamed),
                size,
            } = &mut self.list[id.0]
                && streamed.last().is_none_or(|last| last.node != weight.node)
            {
                size.base = size.base.max(bytes);
                streamed.push(weight);
                return id;
            }
        }
        unreachable!("a new buffer is free")
    }

    /// Returns the buffers, and the largest bounds within `asked` at which none exceeds `limit`
    /// bytes.
    pub fn finish(self, asked: Bounds, limit: usize) -> Result<(Vec<Buffer>, Bounds)> {
        const SMALLEST: Bounds = Bounds {
            tokens: 1,
            outputs: 1,
        };
        let mut bounds = asked;
        for Buffer { contents, size } in &self.list {
            if size.at(SMALLEST) > limit {
                let what = match contents {
                    Contents::State(_) => BufferUse::State,
                    Contents::Values(_) | Contents::Scratch => BufferUse::Activations,
                    Contents::Vectors(_) | Contents::Weights(..) | Contents::Streamed(_) => {
                        BufferUse::Weights
                    }
                };
                let bytes = size.at(SMALLEST);
                return Err(Cause::GpuBufferTooLarge { what, bytes, limit }.into());
            }
            let max_rows =
                |rate: usize| (limit - size.base).checked_div(rate).unwrap_or(usize::MAX);
            bounds.tokens = bounds.tokens.min(max_rows(size.per_token));
            bounds.outputs = bounds.outputs.min(max_rows(size.per_output));
        }
        Ok((self.list, bounds))
    }
}
