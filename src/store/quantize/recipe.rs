//! Chooses each tensor's format.

use std::collections::{BTreeMap, BTreeSet};

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{FromValue, Metadata, TensorInfo};
use kiln_formats::quant::{Encoder, Encoding};
use regex_automata::meta::Regex;

use super::mixes::{COMMON_RULES, Condition, FALLBACKS, MIXES, Mix, NEVER_QUANTIZED, TensorRole};

/// What `general.quantization_version` has been since ggml's block formats last changed.
const QUANTIZATION_VERSION: u32 = 2;

/// A type of model file, such as Q4_K_M: one format for most matrices, and more bits for some.
#[derive(Clone, Copy, Debug)]
pub struct Recipe(&'static Mix);

/// Departures from a recipe.
#[derive(Default)]
pub struct Adjustments {
    /// No matrix gets more bits than the others.
    pub pure: bool,
    /// There is an importance matrix.
    pub calibrated: bool,
    /// The first pattern that is found in a matrix's name decides; `None` leaves it as it is.
    pub overrides: Vec<(Regex, Option<&'static Encoder>)>,
    /// The matrices of these names stay as they are.
    pub kept: BTreeSet<String>,
}

impl Recipe {
    pub fn all() -> impl Iterator<Item = Self> {
        MIXES.iter().map(Self)
    }

    /// Finds a recipe by name, ignoring case. `Q4_K` and the like mean the medium mix, such as
    /// `Q4_K_M`.
    pub fn from_name(name: &str) -> Result<Self> {
        let named =
            |name: &str| Self::all().find(|recipe| recipe.name().eq_ignore_ascii_case(name));
        named(name)
            .or_else(|| named(&format!("{name}_M")))
            .ok_or_else(|| {
                let names: Vec<_> = Self::all().map(|recipe| recipe.name()).collect();
                let (name, names) = (quoted(name), names.join(", "));
                Error::Input(format!(
                    "Kiln cannot write the type {name}; use one of {names}"
                ))
            })
    }

    /// Finds the recipe that writes this `general.file_type`.
    pub fn from_file_type(file_type: u32) -> Option<Self> {
        Self::all().find(|recipe| recipe.0.file_type == file_type)
    }

    pub fn name(&self) -> &'static str {
        self.0.name
    }

    /// Sets the file's type and the format of each matrix, to one that [`Encoder::of`] knows.
    /// Vectors and the few matrices that are never quantised keep the format that they come with.
    /// Returns notices for the user.
    pub fn apply(&self, metadata: &mut Metadata, tensors: &mut [TensorInfo]) -> Vec<String> {
        self.apply_with(&Adjustments::default(), metadata, tensors)
    }

    pub fn apply_with(
        &self,
        adjustments: &Adjustments,
        metadata: &mut Metadata,
        tensors: &mut [TensorInfo],
    ) -> Vec<String> {
        metadata.set("general.file_type", self.0.file_type);
        metadata.set("general.quantization_version", QUANTIZATION_VERSION);
        let model = ModelTraits::new(metadata, tensors, adjustments.calibrated);
        let mut fallbacks = BTreeMap::new();
        let is_free = |it: &TensorInfo| is_quantisable(it) && !adjustments.kept.contains(&it.name);
        for tensor in tensors.iter_mut().filter(|tensor| is_free(tensor)) {
            let mut overrides = adjustments.overrides.iter();
            let wanted = match overrides.find(|(pattern, _)| pattern.is_match(&tensor.name)) {
                Some((_, None)) => continue,
                Some((_, Some(encoder))) => encoder,
                None if adjustments.pure => self.0.base,
                None => model.choose(self.0, &tensor.name),
            };
            let chosen = with_fallback(wanted, tensor.dims[0]);
            if chosen.format != wanted.format {
                let change = (wanted.tag(), wanted.format.block_len, chosen.tag());
                *fallbacks.entry(change).or_insert(0) += 1;
            }
            tensor.format = chosen.format;
        }
        let notice = |((wanted, block, chosen), count)| {
            let tensors = match count {
                1 => "1 tensor is".into(),
                _ => format!("{count} tensors are"),
            };
            format!(
                "{tensors} {chosen} instead of {wanted}, which needs rows of a multiple of {block}"
            )
        };
        fallbacks.into_iter().map(notice).collect()
    }
}

fn is_quantisable(TensorInfo { name, dims, .. }: &TensorInfo) -> bool {
    dims.iter().skip(1).any(|&dim| dim > 1)
        && name.ends_with("weight")
        && !NEVER_QUANTIZED.iter().any(|part| name.contains(part))
}

/// Returns `wanted`, or its fallback if rows of this length are not a whole number of its blocks.
fn with_fallback(wanted: &'static Encoder, row_len: usize) -> &'static Encoder {
    let fallbacks = FALLBACKS
        .iter()
        .filter(|(of, _)| of.format == wanted.format);
    let mut choices = [wanted].into_iter().chain(fallbacks.map(|&(_, to)| to));
    let fits = |encoder: &&Encoder| row_len.is_multiple_of(encoder.format.block_len);
    choices.find(fits).unwrap_or(&Encoder::F16)
}

/// The properties of a model that the rules of a mix depend on.
struct ModelTraits {
    layers: usize,
    /// The layers that have attention, in order.
    attention_layers: Vec<usize>,
    gqa_group_size: usize,
    experts: usize,
    is_tied: bool,
    is_calibrated: bool,
}

impl ModelTraits {
    /// A count that is missing or damaged is 0 here, which at worst withholds some extra bits.
    fn new(metadata: &Metadata, tensors: &[TensorInfo], is_calibrated: bool) -> Self {
        let architecture = metadata.get("general.architecture").ok().flatten();
        let count = |key: &str| {
            let value = metadata.value(&format!("{}.{key}", architecture.unwrap_or("")))?;
            let of_first_layer = value.elements().next();
            let count = u32::from_value(of_first_layer.as_ref().unwrap_or(value))?;
            Some(count as usize)
        };
        let heads = count("attention.head_count").unwrap_or(0);
        let value_heads = count("attention.head_count_kv").unwrap_or(heads);
        let names = || tensors.iter().map(|tensor| &*tensor.name);
        let values = names().filter(|name| {
            name.ends_with("weight") && TensorRole::of(name, false) == Some(TensorRole::Value)
        });
        let mut attention_layers: Vec<_> = values.map(layer_of).collect();
        attention_layers.sort_unstable();
        Self {
            layers: count("block_count").unwrap_or(0),
            attention_layers,
            gqa_group_size: heads.checked_div(value_heads).unwrap_or(0),
            experts: count("expert_count").unwrap_or(0),
            is_tied: names().all(|name| name != "output.weight"),
            is_calibrated,
        }
    }

    fn choose(&self, mix: &Mix, name: &str) -> &'static Encoder {
        let (Some(role), Encoding::Coded(_)) =
            (TensorRole::of(name, self.is_tied), mix.base.format.encoding)
        else {
            return mix.base;
        };
        let layer = layer_of(name);
        let (index, count) = match role {
            TensorRole::Value => (
                self.attention_layers
                    .partition_point(|&other| other < layer),
                self.attention_layers.len(),
            ),
            _ => (layer, self.layers),
        };
        let mut rules = COMMON_RULES.iter().chain(mix.rules);
        let rule = rules.find(|(of, when, _)| *of == role && self.holds(when, index, count));
        let chosen = rule.map_or(mix.base, |rule| rule.2);
        // In models of 70 billion weights, the value projection is so small a share that 5 bits
        // there cost almost nothing.
        let is_70b = self.layers == 80 && self.gqa_group_size > 1;
        let is_coarse = [Encoder::Q3_K.format, Encoder::Q4_K.format].contains(&chosen.format);
        match role == TensorRole::Value && is_70b && is_coarse {
            true => &Encoder::Q5_K,
            false => chosen,
        }
    }

    /// Whether the condition holds for layer `index` of `count`.
    fn holds(&self, when: &Condition, index: usize, count: usize) -> bool {
        match *when {
            Condition::Always => true,
            Condition::First(layers) => index < layers,
            Condition::FirstFraction(parts) => index < count / parts,
            Condition::UseMoreBits => {
                let middle = count / 8..count - count.div_ceil(8);
                !middle.contains(&index) || (index - middle.start) % 3 == 2
            }
            Condition::GqaAtLeast4 => self.gqa_group_size >= 4,
            Condition::EightExperts => self.experts == 8,
            Condition::Calibrated(is, when) => {
                is == self.is_calibrated && self.holds(when, index, count)
            }
        }
    }
}

/// Returns the layer in a tensor's name: 7 for `blk.7.attn_v.weight`.
fn layer_of(name: &str) -> usize {
    let number = name.split('.').find_map(|part| part.parse().ok());
    number.unwrap_or(0)
}
