//! The buffers of a blueprint, made as lowering first asks for them.

use std::collections::HashMap;

use kiln_ir::{Bounds, Dim, Symbol, Value};

use super::kernel::Vector;
use crate::backend::gpu::blueprint::{Buffer, BufferId, Contents, Size};
use crate::backend::gpu::matrix::{Matrix, RowOrder, Shard};
use crate::error::{Error, Result};

/// A buffer that is reused from node to node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scratch {
    /// One of the program's allocation.
    Allocated(usize),
    /// The input of a GEMM, after its norm.
    Normed,
    /// The result of a branch, before a rotation or a store that its kernel cannot do.
    Unplaced(usize),
    /// The operands of a branch's map, side by side.
    Operands(usize),
    /// Rows sorted by expert.
    Grouped,
    /// Attention's parts, before their merge.
    Parts,
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Scratch(Scratch),
    /// A state's declaration, and the shard.
    State(Value, usize),
    Vectors(Vec<Value>),
    /// By the tensor and the rows of it, so that tied weights meet even as separate nodes.
    Weights(String, [usize; 6], RowOrder, Shard),
}

pub struct Buffers {
    list: Vec<Buffer>,
    ids: HashMap<Key, BufferId>,
}

impl Buffers {
    pub fn new(inputs: Size) -> Self {
        let contents = Contents::Activations;
        Self {
            list: vec![Buffer {
                contents,
                size: inputs,
            }],
            ids: HashMap::new(),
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
        let id = self.get(Key::Scratch(scratch), 0, || Contents::Activations);
        let size = &mut self.list[id.0].size;
        size.least = size.least.max(bytes);
        id
    }

    pub fn state(&mut self, origin: Value, shard: usize, bytes: usize) -> BufferId {
        self.get(Key::State(origin, shard), bytes, || Contents::State)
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
        self.get(key, bytes, || {
            Contents::Weights(matrix.clone().into(), shard.clone())
        })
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
                let (what, remedy) = match contents {
                    Contents::State => ("a state", "run fewer sequences at once, or use"),
                    Contents::Activations => ("one token", "lower the context with -c, or use"),
                    Contents::Vectors(_) | Contents::Weights(..) => ("a weight", "use"),
                };
                return Err(Error::Device(format!(
                    "{what} needs a buffer of {} bytes, and this GPU binds at most {limit}; \
                     {remedy} --device cpu",
                    size.at(SMALLEST)
                )));
            }
            let most = |rate: usize| (limit - size.base).checked_div(rate).unwrap_or(usize::MAX);
            bounds.tokens = bounds.tokens.min(most(size.per_token));
            bounds.outputs = bounds.outputs.min(most(size.per_output));
        }
        Ok((self.list, bounds))
    }
}
