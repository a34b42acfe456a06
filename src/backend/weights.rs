//! The tensors that a graph names, checked against it.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use kiln_base::files::Mapping;
use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Gguf, TensorBytes};
use kiln_formats::quant::{Format, Layout, Row, Striping};
use kiln_ir::{Graph, Op, Param, Weight};

/// A backend may copy a tensor for each node that names it, so a small graph could otherwise fill
/// any memory. A compiled model names each number once or twice.
const MAX_COPIES: usize = 4;

/// A source of a model's tensors, by name.
pub trait Tensors: Send + Sync {
    fn get(&self, name: &str) -> Option<TensorData<'_>>;

    /// Says that `bytes`, a piece of a tensor, have been copied and need not stay in memory.
    fn release(&self, _bytes: &[u8]) {}

    /// The path and the mapping of the file that `bytes` lie in, if there is one.
    fn file_of(&self, _bytes: &[u8]) -> Option<(&Path, &Mapping)> {
        None
    }
}

impl Tensors for Gguf {
    fn get(&self, name: &str) -> Option<TensorData<'_>> {
        self.tensor(name).map(|tensor| TensorData {
            format: tensor.format,
            elements: tensor.dims.iter().product(),
            striping: tensor.striping,
            bytes: self.bytes(tensor),
        })
    }

    fn release(&self, bytes: &[u8]) {
        Gguf::release(self, bytes);
    }

    fn file_of(&self, bytes: &[u8]) -> Option<(&Path, &Mapping)> {
        self.part_of(bytes)
    }
}

#[derive(Clone, Copy)]
pub struct TensorData<'a> {
    pub format: &'static Format,
    pub elements: usize,
    /// How the tensor has been repacked into strips. If it is `None`, `bytes` are the format's
    /// blocks.
    pub striping: Option<Striping>,
    pub bytes: TensorBytes<'a>,
}

impl<'a> TensorData<'a> {
    pub fn blocks(format: &'static Format, bytes: &'a [u8]) -> Self {
        Self {
            format,
            elements: bytes.len() / format.block_bytes * format.block_len,
            striping: None,
            bytes: TensorBytes::InMemory(bytes),
        }
    }

    pub fn row(&self, cols: usize, row: usize) -> Row<'a> {
        let (size, bytes) = (self.format.bytes(cols), self.bytes.whole());
        match self.striping {
            Some(striping) => striping.layout(self.format).row(bytes, cols, row),
            None => Row::Blocks(&bytes[row * size..][..size]),
        }
    }
}

/// Proof that every weight and parameter of one graph is there, in its format and at its size.
#[derive(Clone)]
pub struct Weights(Arc<dyn Tensors>);

/// Equal for two weights that are the same numbers in the same memory, whichever graphs name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightId {
    address: usize,
    format: &'static str,
    shape: [usize; 3],
    view: Option<[usize; 3]>,
}

/// A weight's rows as the file stores them.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub format: &'static Format,
    weight: &'a Weight,
    data: TensorData<'a>,
    /// The row of the tensor at which `data` starts.
    first_row: usize,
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
            let fits = tensors.get(tensor).is_some_and(|data| {
                let TensorData {
                    format,
                    elements,
                    striping,
                    ..
                } = data;
                let allowance = allowances
                    .entry(tensor)
                    .or_insert(elements.saturating_mul(MAX_COPIES));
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
                            && striping.is_none_or(|striping| striping.cols == weight.cols)
                            && last < elements / weight.cols
                            && take(weight.stack * weight.rows * weight.cols)
                    }
                    Op::Param(param) => {
                        striping.is_none()
                            && param.start + param.width <= elements
                            && take(param.width)
                    }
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

    fn tensor(&self, name: &str) -> TensorData<'_> {
        self.0.get(name).expect("checked against the graph")
    }

    pub fn id(&self, weight: &Weight) -> WeightId {
        let TensorData { format, bytes, .. } = self.tensor(&weight.tensor);
        WeightId {
            address: bytes.address(),
            format: format.name,
            shape: [weight.stack, weight.rows, weight.cols],
            view: weight.view.map(|view| [view.start, view.len, view.period]),
        }
    }

    pub fn matrix<'a>(&'a self, weight: &'a Weight) -> Stored<'a> {
        let data = self.tensor(&weight.tensor);
        Stored {
            format: data.format,
            weight,
            data,
            first_row: 0,
        }
    }

    pub fn vector(&self, param: &Param) -> Vec<f32> {
        let TensorData { format, bytes, .. } = self.tensor(&param.tensor);
        let first = param.start - param.start % format.block_len;
        let end = (param.start + param.width).next_multiple_of(format.block_len);
        let mut numbers = vec![0.0; end - first];
        let blocks = format.bytes(first)..format.bytes(end);
        bytes.with_part(blocks, |blocks| format.decode(blocks, &mut numbers));
        numbers[param.start - first..][..param.width].to_vec()
    }

    /// The file that a weight is in, if there is one.
    pub fn file_of(&self, weight: &Weight) -> Option<(&Path, &Mapping)> {
        self.0
            .file_of(self.tensor(&weight.tensor).bytes.in_memory()?)
    }

    /// Lets the system drop a weight's mapped pages. Call it once the weight has been repacked.
    pub fn release(&self, weight: &Weight) {
        if let Some(bytes) = self.tensor(&weight.tensor).bytes.in_memory() {
            self.0.release(bytes);
        }
    }
}

impl<'a> Stored<'a> {
    pub fn row(&self, matrix: usize, row: usize) -> Row<'a> {
        let row = self.weight.source_row(matrix, row) - self.first_row;
        self.data.row(self.weight.cols, row)
    }

    /// Calls `work` with a view of these rows, which are counted through the whole stack. Whoever
    /// copies a weight goes through this, so that a streamed tensor is never in memory whole.
    pub fn with_rows<T>(self, rows: RangeInclusive<usize>, work: impl FnOnce(Stored) -> T) -> T {
        if self.data.bytes.in_memory().is_some() {
            return work(self);
        }
        let [first_row, last] = [rows.start(), rows.end()].map(|&it| self.weight.source_row(0, it));
        let size = self.format.bytes(self.weight.cols);
        (self.data.bytes).with_part(first_row * size..(last + 1) * size, |bytes| {
            let data = TensorData::blocks(self.format, bytes);
            work(Stored {
                data,
                first_row,
                ..self
            })
        })
    }

    /// Returns the tensor's strips, if it is stored in strips of `lanes` rows and the weight
    /// consists of whole strips.
    pub fn strips(&self, lanes: usize) -> Option<&'a [u8]> {
        let Weight {
            stack, rows, view, ..
        } = *self.weight;
        let is_whole = |rows: usize| rows.is_multiple_of(lanes);
        let is_usable = self.data.striping?.lanes == lanes
            && (stack == 1 || is_whole(rows))
            && view.is_none_or(|view| {
                [view.start, view.len, view.period]
                    .into_iter()
                    .all(is_whole)
            });
        is_usable.then(|| self.data.bytes.whole())
    }
}
