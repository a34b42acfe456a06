//! LoRA (Hu et al., 2021), from adapters as llama.cpp's and Ollama's converters write them.
//!
//! Each product `W x` with an adapted weight becomes `W x + scale * B (A x)`. The weights stay as
//! they are, and the graph gains only ordinary operations, so every backend runs it. The scale is a
//! constant, or an input with a row for each token, so that requests with different scales share a
//! step.

mod ollama;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use kiln_backend::{TensorData, Tensors};
use kiln_base::files::Mapping;
use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::TensorBytes;
use kiln_formats::gguf::{Gguf, Metadata, Tensor};
use kiln_formats::quant::F32;
use kiln_ir::{Expr, FloatInput, Graph, MatMul, Op, Stack, Symbol, Value, Weight, passes};

use crate::models;

const EMBEDDINGS: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

/// A scale for each of a model's adapters. A prompt's state holds only for the scales that it was
/// computed with.
pub type AdapterScales = Arc<[f32]>;

#[derive(Clone)]
pub struct LoraAdapter {
    file: Arc<Gguf>,
    scale: f32,
    /// LoRA's alpha. A value of 0 means that it equals the rank.
    alpha: f32,
    /// A and B, by the name of the weight that they change.
    factors: BTreeMap<String, [Tensor; 2]>,
    /// The factors whose bytes are not those of the file, by their own names.
    repaired: Arc<BTreeMap<String, Vec<u8>>>,
}

impl LoraAdapter {
    pub fn open(path: &Path, scale: f32) -> Result<Self> {
        let file = Gguf::open_any(path)?;
        let refuse = |fault: &str| Error::Unsupported(format!("{} {fault}", path.display()));
        let metadata = &file.metadata;
        if metadata.get("adapter.type")? != Some("lora") {
            return Err(refuse(
                "is not a LoRA adapter; make one with llama.cpp's convert_lora_to_gguf.py",
            ));
        } else if metadata.value("adapter.alora.invocation_tokens").is_some() {
            return Err(refuse(
                "is an activated LoRA, which Kiln cannot apply; use a plain one",
            ));
        }
        let mut factors = BTreeMap::new();
        for Tensor { name, .. } in file.tensors() {
            let target = name
                .strip_suffix(".lora_a")
                .or(name.strip_suffix(".lora_b"));
            let factor = |end| file.tensor(&format!("{}.lora_{end}", target?)).cloned();
            let (Some(target), Some(a), Some(b)) = (target, factor('a'), factor('b')) else {
                return Err(refuse(&format!(
                    "has {}, which is not one of a pair of factors; merge it into the model instead",
                    quoted(name)
                )));
            };
            factors.insert(target.into(), [a, b]);
        }
        let alpha: f32 = metadata.get("adapter.lora.alpha")?.unwrap_or(0.0);
        if factors.is_empty() || !alpha.is_finite() {
            return Err(refuse("has no weights or a broken alpha; convert it again"));
        }
        Ok(Self {
            repaired: ollama::repaired_factors(&file, &factors)?.into(),
            file: Arc::new(file),
            scale,
            alpha,
            factors,
        })
    }

    /// Refuses an adapter that was made for another architecture or size.
    pub fn check(&self, metadata: &Metadata, model: &Gguf, graph: &Graph) -> Result<()> {
        let path = self.file.path().display();
        let foreign = |fault: String| {
            Error::Input(format!(
                "{path} is an adapter for another model ({fault}); give the one it was trained on"
            ))
        };
        let own = models::architecture(&self.file.metadata)?;
        if own != models::architecture(metadata)? {
            return Err(foreign(format!("its architecture is {}", quoted(own))));
        }
        for (name, [a, b]) in &self.factors {
            let tied = || model.tensor(EMBEDDINGS).filter(|_| name == OUTPUT);
            let Some(base) = model.tensor(name).or_else(tied) else {
                return Err(foreign(format!("this one has no {}", quoted(name))));
            };
            let ([cols, rows, stack, outer], rank) = (base.dims, b.dims[0]);
            let expected = match &**name {
                EMBEDDINGS => [[rank, rows, 1, 1], [rank, cols, 1, 1]],
                _ => [[cols, rank, stack, outer], [rank, rows, stack, outer]],
            };
            if [a.dims, b.dims] != expected {
                return Err(foreign(format!("{} has another shape", quoted(name))));
            }
        }
        for node in graph.nodes() {
            let name = match &node.op {
                Op::Param(param) => &param.tensor,
                Op::Gather(lookup) => match graph.op_of(lookup.table) {
                    Op::Weight(table) if table.tensor != EMBEDDINGS => &table.tensor,
                    _ => continue,
                },
                Op::NgramLookup(lookup) => match graph.op_of(lookup.table) {
                    Op::Weight(table) => &table.tensor,
                    _ => continue,
                },
                _ => continue,
            };
            if self.factors.contains_key(name) {
                return Err(Error::Unsupported(format!(
                    "{path} changes {}, which no product uses; merge it into the model instead",
                    quoted(name)
                )));
            }
        }
        Ok(())
    }

    pub fn file(&self) -> &Arc<Gguf> {
        &self.file
    }

    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The name of the graph's input for the scale of the adapter with this index.
    pub fn scale_input(index: usize) -> String {
        format!("adapter_scale_{index}")
    }

    pub fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        self.file.headers().for_each(|header| sum.update(header));
        (self.file.tensors().iter()).for_each(|tensor| sum.update(self.file.data(tensor)));
        sum.finalize()
    }

    fn tensor(&self, name: &str) -> Option<TensorData<'_>> {
        let stored = self.file.get(name)?;
        let bytes = self
            .repaired
            .get(name)
            .map_or(stored.bytes, |it| TensorBytes::InMemory(it));
        Some(TensorData { bytes, ..stored })
    }

    /// Adds this adapter's part to `result`, which `op` gave. `index` is its place among several.
    fn add_to(
        &self,
        index: usize,
        takes_scale: bool,
        graph: &mut Graph,
        op: &Op,
        result: Value,
    ) -> kiln_ir::Result<Value> {
        let base = match op {
            Op::MatMul(product) => graph.op_of(product.branches[0].weights[0]),
            Op::Gather(lookup) => graph.op_of(lookup.table),
            _ => return Ok(result),
        };
        let Op::Weight(base) = base.clone() else {
            return Ok(result);
        };
        // Tied weights were two layers in training, each with its own factors.
        let name = match (op, &*base.tensor) {
            (Op::MatMul(_), EMBEDDINGS) => OUTPUT,
            (_, name) => name,
        };
        let Some([a, b]) = self.factors.get(name) else {
            return Ok(result);
        };
        let rank = b.dims[0];
        let factor = |tensor: &Tensor| Weight {
            tensor: format!("{PREFIX}{index}.{}", tensor.name),
            format: tensor.format.name.into(),
            stack: base.stack,
            rows: tensor.dims[1],
            cols: tensor.dims[0],
            view: None,
        };
        let change = match op {
            Op::MatMul(product) => {
                let (rows, view) = (base.rows, base.view);
                let (a, b) = (
                    graph.add(factor(a))?,
                    graph.add(Weight {
                        rows,
                        view,
                        ..factor(b)
                    })?,
                );
                let inner = graph.matmul(product.x, a, product.stack)?;
                graph.matmul(inner, b, product.stack)?
            }
            Op::Gather(lookup) => {
                let (a, b) = (graph.add(factor(a))?, graph.add(factor(b))?);
                let inner = graph.gather(a, lookup.rows)?;
                graph.matmul(inner, b, Default::default())?
            }
            _ => return Ok(result),
        };
        let strength = if self.alpha == 0.0 {
            1.0
        } else {
            self.alpha / rank as f32
        };
        let scale = match takes_scale {
            true => scale_column(index, graph, op, base.stack, result)? * strength,
            false => Expr::from(self.scale * strength),
        };
        graph.map(change * scale + result)
    }
}

/// Returns an adapter's scale for each row of `result`, which `op` gave from `stack` matrices.
fn scale_column(
    index: usize,
    graph: &mut Graph,
    op: &Op,
    stack: usize,
    result: Value,
) -> kiln_ir::Result<Value> {
    let name = LoraAdapter::scale_input(index);
    let mut scales = graph.add(FloatInput { name, width: 1 })?;
    if (graph[result].rows()).is_some_and(|rows| rows.count.symbol != Symbol::Tokens) {
        scales = graph.select_outputs(scales)?;
    }
    let Op::MatMul(MatMul {
        stack: experts @ Stack::Experts(_),
        ..
    }) = op
    else {
        return Ok(scales);
    };
    // A token has a row for each of its experts. A product with ones repeats its scale for each.
    let ones = graph.add(Weight {
        tensor: format!("{ONES}{stack}"),
        format: F32.name.into(),
        stack,
        rows: 1,
        cols: 1,
        view: None,
    })?;
    graph.matmul(scales, ones, *experts)
}

/// An adapter's tensor is named in the graph by this prefix, the adapter's index and the tensor's
/// own name.
const PREFIX: &str = "adapter.";
/// This prefix and a count name a tensor of that many ones.
const ONES: &str = "ones.";

/// Adds the adapters to an unfused graph.
pub fn apply(adapters: &[LoraAdapter], graph: Graph, takes_scales: bool) -> Result<Graph> {
    if adapters.is_empty() {
        return Ok(graph);
    }
    let graph = passes::amend(&graph, |graph, op, result| {
        let mut adapters = adapters.iter().enumerate();
        adapters.try_fold(result, |sum, (index, adapter)| {
            adapter.add_to(index, takes_scales, graph, op, sum)
        })
    })?;
    // The parts of a fused weight share their `A x`.
    Ok(passes::run(
        passes::SIMPLIFY.iter().filter(|pass| pass.name == "cse"),
        graph,
    )?)
}

/// A model's tensors and those of its adapters.
pub struct Adapted {
    model: Arc<Gguf>,
    adapters: Vec<LoraAdapter>,
    ones: Vec<f32>,
}

impl Adapted {
    pub fn new(model: Arc<Gguf>, adapters: Vec<LoraAdapter>) -> Self {
        let factors = adapters.iter().flat_map(|it| it.factors.values());
        let most_experts = factors.map(|[a, _]| a.dims[2]).max().unwrap_or(0);
        Self {
            ones: vec![1.0; most_experts],
            model,
            adapters,
        }
    }
}

impl Tensors for Adapted {
    fn get(&self, name: &str) -> Option<TensorData<'_>> {
        if let Some(count) = name.strip_prefix(ONES) {
            let ones = self.ones.get(..count.parse().ok()?)?;
            return Some(TensorData::blocks(&F32, bytemuck::cast_slice(ones)));
        }
        match name
            .strip_prefix(PREFIX)
            .and_then(|rest| rest.split_once('.'))
        {
            Some((index, name)) => self
                .adapters
                .get(index.parse::<usize>().ok()?)?
                .tensor(name),
            None => self.model.get(name),
        }
    }

    fn release(&self, bytes: &[u8]) {
        self.model.release(bytes);
    }

    fn file_of(&self, bytes: &[u8]) -> Option<(&Path, &Mapping)> {
        self.model.file_of(bytes)
    }
}
