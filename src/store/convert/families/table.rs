//! The types that describe a model family.

use kiln_base::Result;
use serde_json::Value;

use crate::convert::config::Config;

pub struct Family {
    /// The transformers classes, as `architectures` in `config.json` names them.
    pub(super) classes: &'static [&'static str],
    /// GGUF's `general.architecture`.
    pub architecture: &'static str,
    pub positions: Positions,
    /// What comes before a layer's number in the checkpoint's names.
    pub layers: &'static str,
    /// If two components give a value to the same setting, the earlier one wins.
    pub(super) components: &'static [&'static Component],
}

#[derive(Clone, Copy)]
pub enum Positions {
    Learned,
    /// RoPE, with the kinds of scaling that the architecture's GGUF can express.
    Rotary(&'static [&'static str]),
}

/// A piece of an architecture, which several families may share.
pub struct Component {
    /// What transformers assumes for each setting that is absent.
    pub defaults: fn() -> Value,
    /// How to work out a setting that is absent or null. Some exist only for the tables' use.
    pub derived: &'static [(&'static str, Formula)],
    /// For each setting that GGUF has no key for, this lists the values that a GGUF can represent.
    pub allowed: Formula,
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
        defaults: || Value::Null,
        derived: &[],
        allowed: |_| Ok(Value::Null),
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
}

/// A tensor dimension, given as the product of these settings of `config.json`.
pub type DimSpec = &'static [&'static str];

/// A module's weight, and its bias if the checkpoint has one. The names omit `.weight` and `.bias`.
pub struct TensorSpec {
    pub from: &'static str,
    pub to: &'static str,
    /// The shape of the GGUF tensor, but with the outermost dimension first.
    pub shape: &'static [DimSpec],
    pub storage: Storage,
    /// The boolean setting that allows the tensor to be absent.
    pub optional_if: Option<&'static str>,
}

/// How the checkpoint's tensor differs from the GGUF's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    Same,
    /// The outputs go through RoPE, so the rows must be permuted: transformers pairs the first half
    /// of a head with the second, and the GGUF pairs neighbours.
    SplitHeads,
    Transposed,
    /// The checkpoint stores a norm's weight minus one, as Gemma does.
    MinusOne,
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
            storage: Storage::Same,
            optional_if: None,
        }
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
