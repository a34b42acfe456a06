//! The buffers of a blueprint, made as lowering first asks for them.

use std::collections::HashMap;

use kiln_base::{BufferUse, Cause, Result};
use kiln_ir::{Bounds, Dim, Symbol, Value};

use super::kernel::Vector;
use crate::blueprint::{Buffer, BufferId, Contents, Size, State, StreamedWeight};
use crate::matrix::{Matrix, RowOrder, Shard};

/// A buffer that is reused from node to node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scratch {
    /// One of the program's allocation.
    Allocated(usize),
    /// The input of a GEMM, after its norm and in the form that it multiplies.
    Prepared,
    /// The result of a branch, before a rotation or a store that its kernel cannot do.
    Unplaced(usize),
    /// The operands of a branch's map, side by side.
    Operands(usize),
    /// Rows sorted by expert.
    Grouped,
    /// The parts of attention or of a GEMM, before they are joined.
    Parts,
    /// The best number of each group of the result, and then the best of all.
    Leaders,
    Best,
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Scratch(Scratch),
    /// A state's declaration, and the shard's first page.
    State(Value, usize),
    /// Serves every guest node in turn, for its weight of this number.
    StreamedWeight(usize),
    Vectors(Vec<Value>),
    /// By the tensor and the rows of it, so that tied weights meet even as separate nodes.
    Weights(String, [usize; 6], RowOrder, Shard),
}

pub struct Buffers {
    list: Vec<Buffer>,
    ids: HashMap<Key, BufferId>,
    /// The node that is being lowered, if it is a guest.
    pub guest: Option<usize>,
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
            guest: None,
        }
    }

    fn get(&mut self, key: Key, bytes: usize, contents: impl FnOnce() -> Contents) -> BufferId {
        *self.ids.entry(key).or_insert_with(|| {
            let (contents, size) = (contents(), Size::fixed(bytes));
            self.list.push(Buffer { contents, size });
            BufferId(self.list.len() - 1)
        })
    }

    /// Grows `scratch` to hold `count` rows of `width` words.
    pub fn rows(&mut self, scratch: Scratch, count: Dim, width: usize) -> BufferId {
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
    pub fn at_least(&mut self, scratch: Scratch, bytes: usize) -> BufferId {
        let id = self.get(Key::Scratch(scratch), 0, || match scratch {
            Scratch::Allocated(index) => Contents::Values(index),
            _ => Contents::Scratch,
        });
        let size = &mut self.list[id.0].size;
        size.least = size.least.max(bytes);
        id
    }

    pub fn state(&mut self, origin: Value, state: State) -> BufferId {
        let (key, bytes) = (
            Key::State(origin, state.places.start),
            state.places.len() * state.bytes,
        );
        self.get(key, bytes, || Contents::State(state))
    }

    pub fn vectors(&mut self, vectors: &[Vector]) -> BufferId {
        let values: Vec<_> = vectors.iter().map(|vector| vector.0).collect();
        let bytes = vectors.iter().map(|vector| 4 * vector.padded()).sum();
        self.get(Key::Vectors(values.clone()), bytes, || {
            Contents::Vectors(values)
        })
    }

    pub fn weights(&mut self, matrix: &Matrix, shard: &Shard) -> BufferId {
        let weight = &matrix.weight;
        let [start, len, period] = weight.view.map_or([0; 3], |v| [v.start, v.len, v.period]);
        let rows = [weight.stack, weight.rows, weight.cols, start, len, period];
        let key = Key::Weights(weight.tensor.clone(), rows, matrix.order, shard.clone());
        let bytes = matrix.codebook().len() + shard.strip_count() * matrix.strip_bytes();
        match self.guest {
            Some(node) => self.lodge(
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

    /// The first buffer for guests in which this node has no weight yet.
    fn lodge(&mut self, bytes: usize, guest: StreamedWeight) -> BufferId {
        for index in 0.. {
            let id = self.get(Key::StreamedWeight(index), 0, || {
                Contents::Streamed(Vec::new())
            });
            if let Buffer {
                contents: Contents::Streamed(streamed),
                size,
            } = &mut self.list[id.0]
                && streamed.last().is_none_or(|last| last.node != guest.node)
            {
                size.base = size.base.max(bytes);
                streamed.push(guest);
                return id;
            }
        }
        unreachable!("a new buffer is free")
    }

    /// The buffers, and the largest bounds within `asked` at which none is over `limit` bytes.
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
            let most = |rate: usize| (limit - size.base).checked_div(rate).unwrap_or(usize::MAX);
            bounds.tokens = bounds.tokens.min(most(size.per_token));
            bounds.outputs = bounds.outputs.min(most(size.per_output));
        }
        Ok((self.list, bounds))
    }
}
