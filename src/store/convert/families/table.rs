//! The types that describe a model family.

use kiln_base::Result;
use kiln_formats::gguf::{Metadata, MetadataValue};
use serde_json::Value;

use crate::convert::config::Config;

pub struct Family {
    /// The transformers classes, as `architectures` in `config.json` names them.
    pub(super) classes: &'static [&'static str],
    /// Tells apart the families of one class by their settings. The first that fits is taken.
    pub(super) only_if: fn(&Config) -> Result<bool>,
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,
    pub positions: Positions,
    /// What comes before a layer's number in the checkpoint's names.
    pub layers: &'static str,
    /// If two components give a value to the same setting, the earlier one wins.
    pub(super) components: &'static [&'static Component],
    /// The encoders of pictures and sound, which go into the projector's file.
    pub towers: &'static [&'static Tower],
}

/// An encoder of pictures or sound, with the layers that project its output for the text model.
pub struct Tower {
    /// The section of `config.json` with its settings. A checkpoint without it has no such tower.
    pub section: &'static str,
    /// A tensor whose name holds one of these belongs to this tower, and not to the text model.
    pub owns: &'static [&'static str],
    pub network: Network,
    /// Sets the keys that come from the image processor's settings.
    pub preprocessing: Option<fn(&Config, &mut Metadata) -> Result<()>>,
    /// The tokens whose embeddings llama.cpp wants in the projector too, and their names there.
    pub copied_tokens: &'static [(&'static str, &'static str)],
}

/// The tables of a text model or of a tower.
#[derive(Clone, Copy)]
pub struct Network {
    /// GGUF's `general.architecture`, which also starts each key.
    pub architecture: &'static str,
    /// What comes before a layer's number in the checkpoint's names, and in the GGUF's.
    pub layers: [&'static str; 2],
    /// The number that each of the checkpoint's layers has in the GGUF.
    pub layer_numbers: fn(&Config) -> Result<Vec<usize>>,
    pub(super) components: &'static [&'static Component],
}

pub(super) fn always(_: &Config) -> Result<bool> {
    Ok(true)
}

pub(super) fn every_layer(config: &Config) -> Result<Vec<usize>> {
    Ok((0..config.layers()?).collect())
}

#[derive(Clone, Copy)]
pub enum Positions {
    Learned,
    /// RoPE, with the kinds of scaling that the architecture's GGUF can express.
    Rotary(&'static [&'static str]),
}

/// A piece of an architecture, which several families may share.
pub struct Component {
    /// The boolean setting without which the model, or a layer, has none of these tensors.
    pub only_if: Option<&'static str>,
    /// Whether the model's layers may be followed by those of a draft head.
    pub has_draft_head: bool,
    /// What transformers assumes for each setting that is absent.
    pub defaults: fn() -> Value,
    /// How to work out a setting that is absent or null. Some exist only for the tables' use.
    pub derived: &'static [(&'static str, Formula)],
    /// For each setting that GGUF has no key for, this lists the values that a GGUF can represent.
    pub allowed: Formula,
    /// The settings that differ from layer to layer, for the tensors of the given one.
    pub per_layer: fn(&Config, usize) -> Result<Value>,
    /// Each GGUF key, without the architecture's prefix, and where its value comes from.
    pub keys: &'static [(&'static str, Setting)],
    /// Replacements that bring the other spellings of a tensor's name to the one used here.
    pub renames: &'static [(&'static str, &'static str)],
    /// A tensor whose name holds one of these is left out.
    pub ignored: &'static [&'static str],
    pub tensors: &'static [TensorSpec],
    pub layer_tensors: &'static [TensorSpec],
}

impl Component {
    pub const EMPTY: Self = Self {
        only_if: None,
        has_draft_head: false,
        defaults: || Value::Null,
        derived: &[],
        allowed: |_| Ok(Value::Null),
        per_layer: |_, _| Ok(Value::Null),
        keys: &[],
        renames: &[],
        ignored: &[],
        tensors: &[],
        layer_tensors: &[],
    };
}

type Formula = fn(&Config) -> Result<Value>;

pub enum Setting {
    Count(&'static str),
    CountIfSet(&'static str),
    Number(&'static str),
    NumberIfSet(&'static str),
    Flag(bool),
    Text(&'static str),
    /// The key is left out if this gives nothing.
    Computed(fn(&Config) -> Result<Option<MetadataValue>>),
}

/// A tensor dimension, given as the product of these settings of `config.json` and numbers.
pub type DimSpec = &'static [&'static str];

/// A module's weight, and its bias if the checkpoint has one. The names omit `.weight` and `.bias`.
#[derive(Clone, Copy)]
pub struct TensorSpec {
    pub from: &'static str,
    pub to: &'static str,
    /// The shape of the GGUF tensor, but with the outermost dimension first.
    pub shape: &'static [DimSpec],
    /// The shape in the checkpoint, if it is another.
    pub source_shape: Option<&'static [DimSpec]>,
    /// Whether the checkpoint has the last two dimensions of that shape in the other order.
    pub is_transposed: bool,
    pub kind: TensorKind,
    pub storage: Storage,
    /// Turns each of the checkpoint's weights into the GGUF's.
    pub map: Option<fn(f32) -> f32>,
    /// Whether a projector keeps this matrix in F32. A text model's formats are its recipe's.
    pub is_f32: bool,
    /// The boolean setting without which the model has no such tensor.
    pub only_if: Option<&'static str>,
    /// The boolean setting that allows the tensor to be absent.
    pub optional_if: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TensorKind {
    Module,
    /// One tensor, whose names are given in full.
    Parameter,
    /// A linear module of Gemma 4's towers. Its matrix is one level down, beside the bounds of its
    /// input and output.
    Clipped,
}

/// How the checkpoint's tensor differs from the GGUF's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    Same,
    /// The outputs go through RoPE, so the rows must be permuted: transformers pairs the first half
    /// of a head with the second, and the GGUF pairs neighbours.
    SplitHeads,
    /// The checkpoint has further rows after those of the GGUF.
    FirstRows,
    /// The checkpoint has further rows before those of the GGUF.
    LastRows,
    /// After the first `skip` weights, the checkpoint has blocks of the shape
    /// `[outer, inner, run]`, and the GGUF has each as `[inner, outer, run]`.
    Swapped {
        skip: DimSpec,
        outer: DimSpec,
        inner: DimSpec,
        run: DimSpec,
    },
    /// Two tensors take turns in the checkpoint's, `run` weights at a time. This is the first or
    /// the second of them.
    Alternate {
        index: usize,
        run: DimSpec,
    },
    /// The checkpoint has one matrix for each expert, whose number takes the place of the `*` in
    /// the name.
    PerExpert,
}

impl TensorSpec {
    pub(super) const fn new(
        from: &'static str,
        to: &'static str,
        shape: &'static [DimSpec],
    ) -> Self {
        Self {
            from,
            to,
            shape,
            source_shape: None,
            is_transposed: false,
            kind: TensorKind::Module,
            storage: Storage::Same,
            map: None,
            is_f32: false,
            only_if: None,
            optional_if: None,
        }
    }

    pub(super) const fn parameter(
        from: &'static str,
        to: &'static str,
        shape: &'static [DimSpec],
    ) -> Self {
        Self {
            kind: TensorKind::Parameter,
            ..Self::new(from, to, shape)
        }
    }

    pub(super) const fn reshaped_from(mut self, shape: &'static [DimSpec]) -> Self {
        self.source_shape = Some(shape);
        self
    }

    pub(super) const fn transposed(mut self) -> Self {
        self.is_transposed = true;
        self
    }

    pub(super) const fn mapped(mut self, map: fn(f32) -> f32) -> Self {
        self.map = Some(map);
        self
    }

    pub(super) const fn in_f32(mut self) -> Self {
        self.is_f32 = true;
        self
    }

    pub(super) const fn only_if(mut self, setting: &'static str) -> Self {
        self.only_if = Some(setting);
        self
    }

    pub(super) const fn stored(mut self, storage: Storage) -> Self {
        self.storage = storage;
        self
    }

    pub(super) const fn optional_if(mut self, setting: &'static str) -> Self {
        self.optional_if = Some(setting);
        self
    }
}
