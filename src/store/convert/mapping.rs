//! Matches a checkpoint's tensors with its family's table, and refuses any that is missing, has the
//! wrong shape or is left over.

use std::collections::{BTreeMap, BTreeSet};

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::TensorInfo;
use kiln_formats::quant::{F16, F32};

use super::checkpoint::SafetensorsFiles;
use super::config::Config;
use super::families::{DimSpec, Network, Storage, TensorKind, TensorSpec};
use super::quantization::UNQUANTISED;
use super::tensor::{SourceTensor, Values};
use super::transcode::{TranscodeJob, Transform};
use super::{draft_head, experts, mxfp4, projector};

/// This is far above any real tensor, and low enough that the sizes of a model add up without
/// overflow.
pub const MAX_WEIGHTS: u64 = 1 << 40;

/// The bounds that a clipped linear module may have.
const BOUNDS: [&str; 4] = ["input_min", "input_max", "output_min", "output_max"];

/// A module that `config.json` implies. The names are as in its [`TensorSpec`].
pub struct ExpectedModule {
    spec: &'static TensorSpec,
    from: String,
    to: String,
    /// The dimensions, outermost first.
    shape: Vec<usize>,
    source_shape: Vec<usize>,
    transform: Transform,
    is_f16: bool,
    pub optional: bool,
}

/// Lists the modules that `config` implies, with the layers in the order of a forward pass.
pub fn modules(network: &Network, config: &Config) -> Result<Vec<ExpectedModule>> {
    let mut modules = Vec::new();
    for tensor in network.tensors(config)? {
        modules.extend(ExpectedModule::new(network, tensor, ["", ""], config)?);
    }
    let [from, to] = network.layers;
    let numbers = (network.layer_numbers)(config)?.into_iter().enumerate();
    let mut layers: Vec<_> = (numbers.map(|(layer, number)| (from, layer, number))).collect();
    if network.has_draft_head() {
        let (first, count) = (layers.len(), draft_head::layers_to_write(config)?);
        layers.extend((0..count).map(|layer| (draft_head::PREFIX, layer, first + layer)));
    }
    let mut settings = config.clone();
    for (index, (from, layer, number)) in layers.into_iter().enumerate() {
        network.select_layer(config, index, &mut settings)?;
        let (from, to) = (format!("{from}.{layer}."), format!("{to}.{number}."));
        for tensor in network.layer_tensors(&settings)? {
            modules.extend(ExpectedModule::new(
                network,
                tensor,
                [&from, &to],
                &settings,
            )?);
        }
    }
    Ok(modules)
}

impl ExpectedModule {
    /// Returns `None` if the model has no such module. `from` and `to` start its names.
    fn new(
        network: &Network,
        spec: &'static TensorSpec,
        [from, to]: [&str; 2],
        config: &Config,
    ) -> Result<Option<Self>> {
        if !spec.only_if.map_or(Ok(true), |key| config.flag(key))? {
            return Ok(None);
        }
        let sizes = |dims: &[DimSpec]| -> Result<Vec<usize>> {
            dims.iter().map(|dim| size(dim, config)).collect()
        };
        let shape = sizes(spec.shape)?;
        let source_shape = sizes(spec.source_shape.unwrap_or(spec.shape))?;
        let from = format!("{from}{}", spec.from);
        let weights = product(&shape);
        let transform = match spec.storage {
            Storage::Same | Storage::PerExpert => Some(Transform::None),
            Storage::SplitHeads => Some(Transform::Interleave(config.count("head_dim")?)),
            Storage::FirstRows => {
                (product(&source_shape).checked_sub(weights)).map(Transform::Truncate)
            }
            Storage::LastRows => (product(&source_shape).checked_sub(weights)).map(Transform::Skip),
            Storage::Swapped {
                skip,
                outer,
                inner,
                run,
            } => {
                let (skip, run) = (size(skip, config)?, size(run, config)?);
                let (outer, inner) = (size(outer, config)?, size(inner, config)?);
                let is_tiled = |rest: usize| rest.is_multiple_of(product(&[outer, inner, run]));
                (weights.checked_sub(skip).is_some_and(is_tiled)).then_some(Transform::Swap {
                    skip,
                    outer,
                    inner,
                    run,
                })
            }
            Storage::Alternate { index, run } => Some(Transform::Alternate {
                index,
                run: size(run, config)?,
            }),
        };
        let fits = |transform: &Transform| {
            weights as u64 <= MAX_WEIGHTS && transform.source_len(weights) == product(&source_shape)
        };
        let Some(transform) = transform.filter(fits) else {
            let fault = format!("config.json gives `{from}` the impossible shape {shape:?}");
            return Err(Error::Corrupt(fault));
        };
        Ok(Some(Self {
            spec,
            from,
            to: format!("{to}{}", spec.to),
            source_shape,
            transform,
            is_f16: network.architecture == projector::ARCHITECTURE
                && shape.len() > 1
                && !spec.is_f32,
            shape,
            optional: spec.optional_if.map_or(Ok(false), |key| config.flag(key))?,
        }))
    }

    pub fn weight(&self) -> TensorInfo {
        let name = match self.spec.kind {
            TensorKind::Parameter => self.to.clone(),
            _ => format!("{}.weight", self.to),
        };
        TensorInfo {
            format: if self.is_f16 { &F16 } else { &F32 },
            ..info(name, &self.shape)
        }
    }
}

fn size(dim: DimSpec, config: &Config) -> Result<usize> {
    let factors = dim
        .iter()
        .map(|key| key.parse().or_else(|_| config.count(key)));
    Ok(product(&factors.collect::<Result<Vec<_>>>()?))
}

fn product(factors: &[usize]) -> usize {
    factors.iter().copied().fold(1, usize::saturating_mul)
}

/// Describes a tensor to write. It starts as F32, and stays so unless the recipe chooses otherwise.
pub fn info(name: String, shape: &[usize]) -> TensorInfo {
    TensorInfo {
        name,
        dims: shape.iter().rev().copied().collect(),
        format: &F32,
    }
}

/// The tensors to write, and how to make each. `is_own` picks out the network's tensors.
pub fn jobs<'a>(
    network: &Network,
    config: &Config,
    shards: &'a SafetensorsFiles,
    is_own: impl Fn(&str) -> bool,
) -> Result<Vec<(TensorInfo, TranscodeJob<'a>)>> {
    let mut sources = Sources {
        tensors: shards.tensors(|name| network.canonical_name(name).filter(|_| is_own(name)))?,
        claimed: BTreeSet::new(),
    };
    let modules = modules(network, config)?;
    if (modules.iter()).any(|module| module.spec.storage == Storage::PerExpert) {
        experts::unstack(&mut sources.tensors);
    }
    let mut jobs = Vec::new();
    for module in modules {
        let (from, to) = (&module.from, &module.to);
        let job = |sources| TranscodeJob {
            sources,
            transform: module.transform,
            map: module.spec.map,
        };
        if let Some(weights) = sources.weight(&module)? {
            let (mut info, job) = (module.weight(), job(weights));
            if job.is_mxfp4() {
                info.format = mxfp4::format();
            }
            jobs.push((info, job));
        }
        let (bias, shape) = (format!("{from}.bias"), &module.shape[..1]);
        // The transforms of a matrix that are given in weights, and not in rows, fit no bias.
        let takes_bias = matches!(module.transform, Transform::None | Transform::Interleave(_));
        if takes_bias && sources.tensors.contains_key(&bias) {
            let bias = vec![sources.take(&bias, shape)?];
            jobs.push((info(format!("{to}.bias"), shape), job(bias)));
        }
        if module.spec.kind == TensorKind::Clipped && config.flag("use_clipped_linears")? {
            for bound in BOUNDS {
                let job = TranscodeJob {
                    // An infinite bound means none, and so does the largest finite one.
                    map: Some(|bound| bound.clamp(f32::MIN, f32::MAX)),
                    ..job(vec![sources.take(&format!("{from}.{bound}"), &[])?])
                };
                jobs.push((info(format!("{to}.{bound}"), &[1]), job));
            }
        }
    }
    let mut tensors = sources.tensors.iter();
    match tensors.find(|(name, _)| !sources.claimed.contains(*name)) {
        None => Ok(jobs),
        Some((_, source)) => Err(Error::Unsupported(format!(
            "the checkpoint's tensor {} has no place in the {} model that config.json describes; \
             use a GGUF of the model",
            quoted(&source.name),
            network.architecture
        ))),
    }
}

struct Sources<'a> {
    tensors: BTreeMap<String, SourceTensor<'a>>,
    claimed: BTreeSet<String>,
}

impl<'a> Sources<'a> {
    fn weight(&mut self, module: &ExpectedModule) -> Result<Option<Vec<SourceTensor<'a>>>> {
        let name = match module.spec.kind {
            TensorKind::Module => format!("{}.weight", module.from),
            TensorKind::Parameter => module.from.clone(),
            TensorKind::Clipped => format!("{}.linear.weight", module.from),
        };
        if module.optional && !self.tensors.contains_key(&name) {
            return Ok(None);
        }
        let mut shape = module.source_shape.clone();
        let sources: Vec<_> = match (module.spec.storage, &mut shape[..]) {
            (Storage::PerExpert, [experts, matrix @ ..]) => (0..*experts)
                .map(|expert| self.take(&name.replace('*', &expert.to_string()), matrix))
                .collect::<Result<_>>()?,
            (_, [.., rows, columns]) if module.spec.is_transposed => {
                std::mem::swap(rows, columns);
                vec![self.take(&name, &shape)?.transposed()]
            }
            _ => vec![self.take(&name, &shape)?],
        };
        // A block of MXFP4 can be copied only into a row.
        let is_across =
            |it: &&SourceTensor| matches!(it.values, Values::Mxfp4(_)) && it.is_transposed();
        match sources.iter().find(is_across) {
            None => Ok(Some(sources)),
            Some(source) => Err(Error::Unsupported(format!(
                "Kiln converts MXFP4 only in gpt-oss's experts, and not in {}; {UNQUANTISED}",
                quoted(&source.name)
            ))),
        }
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<SourceTensor<'a>> {
        self.claimed.insert(name.into());
        let fault = match self.tensors.get(name) {
            Some(source) if source.shape == shape => return Ok(source.clone()),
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
