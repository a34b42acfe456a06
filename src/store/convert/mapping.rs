//! Matches a checkpoint's tensors with its family's table, and refuses any that is missing, has the
//! wrong shape or is left over.

use std::collections::BTreeMap;

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::TensorInfo;
use kiln_formats::quant::F32;

use super::checkpoint::{SafetensorsFiles, SourceTensor};
use super::config::Config;
use super::experts;
use super::families::{DimSpec, Family, Storage, TensorSpec};
use super::transcode::{TranscodeJob, Transform};

/// This is far above any real tensor, and low enough that the sizes of a model add up without
/// overflow.
const MAX_WEIGHTS: u64 = 1 << 40;

/// A module that `config.json` implies. The names lack `.weight` and `.bias`.
pub struct ExpectedModule {
    from: String,
    to: String,
    /// The dimensions, outermost first.
    shape: Vec<usize>,
    storage: Storage,
    pub optional: bool,
}

/// Lists the modules that `config` implies, with the layers in the order of a forward pass.
pub fn modules(family: &Family, config: &Config) -> Result<Vec<ExpectedModule>> {
    let mut modules = Vec::new();
    for tensor in family.tensors() {
        modules.push(ExpectedModule::new(tensor, "", "", config)?);
    }
    for layer in 0..config.layers()? {
        let (from, to) = (
            format!("{}.{layer}.", family.layers),
            format!("blk.{layer}."),
        );
        for tensor in family.layer_tensors() {
            modules.push(ExpectedModule::new(tensor, &from, &to, config)?);
        }
    }
    Ok(modules)
}

impl ExpectedModule {
    fn new(tensor: &TensorSpec, from: &str, to: &str, config: &Config) -> Result<Self> {
        let size = |dim: &DimSpec| dim.iter().map(|key| config.count(key)).product();
        let shape: Vec<usize> = tensor.shape.iter().map(size).collect::<Result<_>>()?;
        let from = format!("{from}{}", tensor.from);
        let weights = (shape.iter()).fold(1u64, |all, &len| all.saturating_mul(len as u64));
        if weights > MAX_WEIGHTS {
            let fault = format!("config.json gives `{from}` the impossible shape {shape:?}");
            return Err(Error::Corrupt(fault));
        }
        let optional = tensor.optional_if.map(|setting| config.get(setting));
        Ok(Self {
            from,
            to: format!("{to}{}", tensor.to),
            shape,
            storage: tensor.storage,
            optional: optional.transpose()?.flatten().unwrap_or(false),
        })
    }

    pub fn weight(&self) -> TensorInfo {
        info(format!("{}.weight", self.to), &self.shape)
    }
}

/// Describes a tensor to write. Every tensor starts as F32, and stays so unless the recipe chooses
/// otherwise.
pub fn info(name: String, shape: &[usize]) -> TensorInfo {
    TensorInfo {
        name,
        dims: shape.iter().rev().copied().collect(),
        format: &F32,
    }
}

/// The tensors to write, and how to make each.
pub fn jobs<'a>(
    family: &Family,
    config: &Config,
    shards: &'a SafetensorsFiles,
) -> Result<Vec<(TensorInfo, TranscodeJob<'a>)>> {
    let mut unclaimed = Unclaimed(shards.tensors(|name| family.canonical_name(name))?);
    experts::unstack(&mut unclaimed.0);
    let mut jobs = Vec::new();
    for module in modules(family, config)? {
        let transform = match module.storage {
            Storage::Same | Storage::PerExpert => Transform::None,
            Storage::SplitHeads => Transform::Interleave(config.count("head_dim")?),
            Storage::Transposed => Transform::Transpose,
            Storage::MinusOne => Transform::AddOne,
        };
        if let Some(sources) = unclaimed.weight(&module)? {
            jobs.push((module.weight(), TranscodeJob { sources, transform }));
        }
        let (from, shape) = (format!("{}.bias", module.from), &module.shape[..1]);
        if unclaimed.0.contains_key(&from) {
            let sources = vec![unclaimed.take(&from, shape)?];
            let info = info(format!("{}.bias", module.to), shape);
            jobs.push((info, TranscodeJob { sources, transform }));
        }
    }
    match unclaimed.0.values().next() {
        None => Ok(jobs),
        Some(source) => Err(Error::Unsupported(format!(
            "the checkpoint's tensor {} has no place in the {} model that config.json describes; \
             use a GGUF of the model",
            quoted(&source.name),
            family.architecture
        ))),
    }
}

struct Unclaimed<'a>(BTreeMap<String, SourceTensor<'a>>);

impl<'a> Unclaimed<'a> {
    fn weight(&mut self, module: &ExpectedModule) -> Result<Option<Vec<SourceTensor<'a>>>> {
        let name = format!("{}.weight", module.from);
        if module.optional && !self.0.contains_key(&name) {
            return Ok(None);
        }
        Ok(Some(match (module.storage, &module.shape[..]) {
            (Storage::PerExpert, [experts, matrix @ ..]) => (0..*experts)
                .map(|expert| self.take(&name.replace('*', &expert.to_string()), matrix))
                .collect::<Result<_>>()?,
            (Storage::Transposed, &[rows, columns]) => vec![self.take(&name, &[columns, rows])?],
            (_, shape) => vec![self.take(&name, shape)?],
        }))
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<SourceTensor<'a>> {
        let fault = match self.0.remove(name) {
            Some(source) if source.shape == shape => return Ok(source),
            Some(source) => format!(
                "{} has the shape {:?}, and config.json implies {shape:?}",
                quoted(&source.name),
                source.shape
            ),
            None => format!("`{name}` is missing"),
        };
        Err(Error::Corrupt(format!("the checkpoint's tensor {fault}")))
    }
}
