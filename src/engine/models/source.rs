//! The keys and tensors of one model, under the names that a family file uses. It notes which of
//! them were asked for, so that `leftovers` can refuse the rest.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet};

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{FromValue, Metadata, MetadataValue, TensorInfo};

use super::ollama;

/// No count in a real model comes near this, and products of two cannot overflow.
const MAX_COUNT: usize = 1 << 30;
const MAX_LAYERS: usize = 1024;
/// The architectures whose attention is bidirectional, unless a file says otherwise.
const ENCODERS: [&str; 6] = [
    "bert",
    "gemma-embedding",
    "modern-bert",
    "mpnet",
    "nomic-bert",
    "nomic-bert-moe",
];
/// The architecture of Gemma 4's draft head, which is a small model in a file of its own.
pub const ASSISTANT: &str = "gemma4-assistant";
/// What a graph puts before the name of a tensor in a draft head's own file.
pub const DRAFT_PREFIX: &str = "draft.";

pub struct Source<'a> {
    /// What its keys start with.
    pub architecture: &'a str,
    /// What the tensors of its layers start with.
    blocks: &'static str,
    /// What the graph puts before the names of its tensors.
    prefix: &'static str,
    pub metadata: &'a Metadata,
    tensors: BTreeMap<&'a str, &'a TensorInfo>,
    assumed: HashMap<&'static str, f32>,
    read_keys: RefCell<HashSet<String>>,
    used_tensors: HashSet<&'a str>,
    /// Whether `block_count` includes the blocks that `nextn_predict_layers` counts.
    has_drafting_blocks: bool,
    /// Names are looked up in this layer.
    pub layer: Option<usize>,
}

pub fn architecture(metadata: &Metadata) -> Result<&str> {
    metadata.require("general.architecture")
}

impl<'a> Source<'a> {
    pub fn new(metadata: &'a Metadata, tensors: &'a [TensorInfo]) -> Result<Self> {
        let mut tensors = tensors.iter().map(|t| (t.name.as_str(), t)).collect();
        ollama::unswap_experts(&mut tensors);
        Ok(Self::with_prefixes(
            metadata,
            tensors,
            architecture(metadata)?,
            "blk",
        ))
    }

    /// The draft head in a file, at its first block, if the file has one.
    pub fn of_draft_head(
        metadata: &'a Metadata,
        tensors: &'a [TensorInfo],
        is_apart: bool,
    ) -> Result<Option<Self>> {
        let mut source = Self::new(metadata, tensors)?;
        source.prefix = if is_apart { DRAFT_PREFIX } else { "" };
        if source.is_assistant() {
            source.has_drafting_blocks = false;
            return Ok(Some(source));
        } else if !tensors.iter().any(|it| it.name.contains(".nextn.")) {
            return Ok(None);
        }
        source.layer = Some(source.layers()?);
        Ok(source.has("nextn.eh_proj.weight").then_some(source))
    }

    pub fn is_assistant(&self) -> bool {
        self.architecture == ASSISTANT
    }

    pub fn name_in_graph(&self, tensor: &TensorInfo) -> String {
        format!("{}{}", self.prefix, tensor.name)
    }

    /// One tower of a projector, whose keys and whose layers' tensors start with these prefixes.
    pub fn of_tower(
        metadata: &'a Metadata,
        tensors: &'a [TensorInfo],
        keys: &'static str,
        blocks: &'static str,
    ) -> Result<Self> {
        let tensors = tensors.iter().map(|t| (t.name.as_str(), t)).collect();
        let mut source = Self::with_prefixes(metadata, tensors, keys, blocks);
        // A tower has one key for both kinds of norm.
        if let Some(eps) = source.any_number("attention.layer_norm_epsilon")? {
            source.assume("attention.layer_norm_rms_epsilon", eps);
        }
        Ok(source)
    }

    fn with_prefixes(
        metadata: &'a Metadata,
        tensors: BTreeMap<&'a str, &'a TensorInfo>,
        architecture: &'a str,
        blocks: &'static str,
    ) -> Self {
        Self {
            architecture,
            blocks,
            prefix: "",
            metadata,
            tensors,
            assumed: HashMap::new(),
            read_keys: RefCell::default(),
            used_tensors: HashSet::new(),
            has_drafting_blocks: true,
            layer: None,
        }
    }

    /// The name of `key` in the file. From here on it counts as read.
    fn read(&self, key: &str) -> String {
        let name = format!("{}.{key}", self.architecture);
        self.read_keys.borrow_mut().insert(name.clone());
        name
    }

    pub fn bad_key(&self, key: &str, fault: &str) -> Error {
        let key = quoted(&self.read(key));
        Error::Corrupt(format!("the model's key {key} {fault}"))
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.read(key))
    }

    fn array_len(&self, key: &str) -> Option<usize> {
        self.metadata.value(&self.read(key))?.array_len()
    }

    /// A count that may be 0. In a layer, the key may also be an array with one for each layer.
    fn any_count(&self, key: &str) -> Result<Option<usize>> {
        let count = match (self.array_len(key), self.layer) {
            (None, _) => self.get(key)?,
            (Some(len), Some(layer)) if [self.layers()?, self.blocks()?].contains(&len) => {
                // A draft head's block that has no count of its own is like the last layer.
                (self.get::<Vec<usize>>(key)?).map(|counts| counts[layer.min(len - 1)])
            }
            (Some(len), _) => return Err(self.bad_key(key, &format!("has {len} values"))),
        };
        match count {
            Some(count) if count > MAX_COUNT => Err(self.bad_key(key, &format!("is {count}"))),
            count => Ok(count),
        }
    }

    /// A positive count, if the key is there.
    pub fn optional_count(&self, key: &str) -> Result<Option<usize>> {
        match self.any_count(key)? {
            Some(0) => Err(self.bad_key(key, "is 0")),
            count => Ok(count),
        }
    }

    pub fn count(&self, key: &str) -> Result<usize> {
        (self.optional_count(key)?).ok_or_else(|| self.bad_key(key, "is missing"))
    }

    /// A count that may be 0, and is `default` without the key.
    pub fn count_or(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.any_count(key)?.unwrap_or(default))
    }

    /// The current layer's item of an array that has at least one for each layer, or a value that
    /// is the same for all.
    pub fn in_layer<T: for<'b> FromValue<'b>>(&self, key: &str) -> Result<Option<T>> {
        self.item_in_layer(&self.read(key))
    }

    fn item_in_layer<T: for<'b> FromValue<'b>>(&self, name: &str) -> Result<Option<T>> {
        match self.metadata.value(name).and_then(|it| it.array_len()) {
            None => self.metadata.get(name),
            Some(len) if len >= self.layers()? => {
                let items: Vec<T> = self.metadata.require(name)?;
                Ok(items.into_iter().nth(self.layer.unwrap_or(0)))
            }
            Some(len) => Err(Error::Corrupt(format!(
                "the model's key {} has {len} values",
                quoted(name)
            ))),
        }
    }

    /// A count from [`Self::in_layer`], which is 0 without the key.
    pub fn count_in_layer(&self, key: &str) -> Result<usize> {
        match self.in_layer(key)?.unwrap_or(0) {
            count if count > MAX_COUNT => Err(self.bad_key(key, &format!("is {count}"))),
            count => Ok(count),
        }
    }

    /// Like [`Self::in_layer`], for a number whose key does not start with the architecture.
    pub fn foreign_number(&self, name: &str) -> Result<f32> {
        self.read_keys.borrow_mut().insert(name.into());
        (self.item_in_layer(name)?).map_or_else(|| self.metadata.require(name), Ok)
    }

    /// The first `len` items of an array.
    pub fn first_items<T: for<'b> FromValue<'b>>(&self, key: &str, len: usize) -> Result<Vec<T>> {
        let mut items: Vec<T> = self.metadata.require(&self.read(key))?;
        if items.len() < len {
            return Err(self.bad_key(key, &format!("has only {} values", items.len())));
        }
        items.truncate(len);
        Ok(items)
    }

    /// Gives a number its published value, for files that lack the key.
    pub fn assume(&mut self, key: &'static str, number: f32) {
        self.assumed.insert(key, number);
    }

    /// Gives numbers the values that they have been given for `model`.
    pub fn assume_as(&mut self, model: &Self) {
        self.assumed.clone_from(&model.assumed);
    }

    pub fn any_number(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.get(key)?.or(self.assumed.get(key).copied()))
    }

    /// A positive number. GGUF writes 0 for a scale or a limit that is switched off.
    pub fn number(&self, key: &str) -> Result<Option<f32>> {
        match self.any_number(key)? {
            None | Some(0.0) => Ok(None),
            Some(number) if number > 0.0 && number.is_normal() => Ok(Some(number)),
            Some(number) => Err(self.bad_key(key, &format!("is {number:e}"))),
        }
    }

    /// Whether the current layer has a property that every `period`th layer lacks. With a period of
    /// 0, every layer has it. The key can give another period, or a flag for each layer.
    pub fn pattern(&self, key: &str, period: usize) -> Result<bool> {
        self.pattern_from(key, period, 1)
    }

    /// Like [`Self::pattern`], with the layers numbered from `first`.
    pub fn pattern_from(&self, key: &str, period: usize, first: usize) -> Result<bool> {
        let count = self.count_or(key, period)?;
        Ok(match self.array_len(key) {
            Some(_) => count != 0,
            None => count == 0 || !(self.layer.unwrap_or(0) + first).is_multiple_of(count),
        })
    }

    fn blocks(&self) -> Result<usize> {
        match self.metadata.require(&self.read("block_count"))? {
            blocks @ 1..=MAX_LAYERS => Ok(blocks),
            blocks => Err(self.bad_key("block_count", &format!("is {blocks}"))),
        }
    }

    /// The number of blocks, less the multi-token prediction (MTP) blocks at the end.
    pub fn layers(&self) -> Result<usize> {
        let (blocks, key) = (self.blocks()?, "nextn_predict_layers");
        match self.get(key)?.unwrap_or(0) {
            _ if !self.has_drafting_blocks => Ok(blocks),
            drafting if drafting < blocks => Ok(blocks - drafting),
            _ => Err(self.bad_key(key, "leaves no layer")),
        }
    }

    /// For a family whose older files count MTP blocks that they lack.
    pub fn count_drafting_blocks_only_if_present(&mut self) {
        self.has_drafting_blocks = self.tensors.keys().any(|name| name.contains(".nextn."));
    }

    /// Whether the current layer is one of the blocks that [`Self::layers`] leaves out.
    pub fn is_in_draft_head(&self) -> Result<bool> {
        Ok(self.layer >= Some(self.layers()?))
    }

    /// Whether a tensor belongs to one of the blocks that [`Self::layers`] leaves out.
    pub fn is_drafting(&self, tensor: &str) -> Result<bool> {
        Ok((self.layers()?..self.blocks()?)
            .any(|block| tensor.starts_with(&format!("blk.{block}."))))
    }

    /// The context before any RoPE scaling. Unlike `context_length`, it does not grow when a user
    /// scales the RoPE.
    pub fn original_context(&self) -> Result<usize> {
        let original = self.optional_count("rope.scaling.original_context_length")?;
        original.map_or_else(|| self.count("context_length"), Ok)
    }

    /// Whether attention is causal, so that a token sees only those before it.
    pub fn is_causal(&self) -> Result<bool> {
        let is_decoder = !ENCODERS.contains(&self.architecture);
        // Ollama's EmbeddingGemma calls itself Gemma 3, and only its projection gives it away.
        Ok(self.get("attention.causal")?.unwrap_or(is_decoder) && !self.has("dense.0.weight"))
    }

    /// The current layer's tensor of this name, or else the model's.
    fn find(&self, name: &str) -> Option<&'a TensorInfo> {
        let find = |name: &str| self.tensors.get(name).copied();
        (find(&self.full_name(name)).or(find(name))).or_else(|| {
            let others = ollama::tensor_names(self.architecture, self.layer, name);
            others.iter().find_map(|name| find(name))
        })
    }

    fn full_name(&self, name: &str) -> String {
        (self.layer).map_or(name.into(), |layer| {
            format!("{}.{layer}.{name}", self.blocks)
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn tensor(&mut self, name: &str) -> Result<&'a TensorInfo> {
        let tensor = (self.find(name)).ok_or_else(|| self.bad_tensor(name, "is missing"))?;
        self.used_tensors.insert(&tensor.name);
        Ok(tensor)
    }

    pub fn bad_tensor(&self, name: &str, fault: &str) -> Error {
        let name = self.full_name(name);
        Error::Corrupt(format!("the model's tensor `{name}` {fault}"))
    }

    /// Accepts the tensors of these modules, if there are any, as not needed.
    pub fn skip(&mut self, modules: &[&str]) {
        for module in modules {
            for part in ["weight", "bias", "scale"] {
                let tensor = self.find(&format!("{module}.{part}"));
                self.used_tensors.extend(tensor.map(|t| t.name.as_str()));
            }
        }
    }

    /// Accepts the keys that start with `prefix` as not needed.
    pub fn skip_keys(&mut self, prefix: &str) {
        let prefix = self.read(prefix);
        let keys = self.metadata.iter().map(|(key, _)| key);
        let skipped = keys.filter(|key| key.starts_with(&prefix));
        self.read_keys.get_mut().extend(skipped.map(String::from));
    }

    pub fn unread_keys(&self) -> impl Iterator<Item = (&'a str, &'a MetadataValue)> {
        (self.metadata.iter()).filter(|(key, _)| !self.read_keys.borrow().contains(*key))
    }

    pub fn unused_tensors(&self) -> impl Iterator<Item = &'a str> {
        (self.tensors.keys().copied()).filter(|name| !self.used_tensors.contains(name))
    }
}
