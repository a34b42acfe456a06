//! The keys and tensors of one model, under the names that a family file uses.

use std::collections::{BTreeMap, HashSet};

use crate::error::{Error, Result, quoted};
use crate::gguf::{FromValue, Metadata, TensorInfo};

/// No count in a real model comes near this, and products of two cannot overflow.
const MAX_COUNT: usize = 1 << 30;

pub struct Source<'a> {
    architecture: &'a str,
    metadata: &'a Metadata,
    tensors: BTreeMap<&'a str, &'a TensorInfo>,
    used: HashSet<&'a str>,
    /// Names are looked up in this layer.
    pub layer: Option<usize>,
}

impl<'a> Source<'a> {
    pub fn new(architecture: &'a str, metadata: &'a Metadata, tensors: &'a [TensorInfo]) -> Self {
        Self {
            architecture,
            metadata,
            tensors: tensors.iter().map(|t| (t.name.as_str(), t)).collect(),
            used: HashSet::new(),
            layer: None,
        }
    }

    fn full_key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn bad_key(&self, key: &str, fault: &str) -> Error {
        Error::Corrupt(format!("the model's key `{}` {fault}", self.full_key(key)))
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full_key(key))
    }

    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&self.full_key(key))
    }

    /// A positive count. In a layer, the key may also be an array with one for each layer.
    pub fn optional_count(&self, key: &str) -> Result<Option<usize>> {
        let array = self
            .metadata
            .value(&self.full_key(key))
            .and_then(|v| v.array_len());
        let count = match (array, self.layer) {
            (Some(len), Some(layer)) if len == self.require::<usize>("block_count")? => {
                self.require::<Vec<usize>>(key)?.get(layer).copied()
            }
            (Some(len), _) => return Err(self.bad_key(key, &format!("has {len} values"))),
            (None, _) => self.get(key)?,
        };
        match count {
            Some(1..=MAX_COUNT) | None => Ok(count),
            Some(count) => Err(self.bad_key(key, &format!("is {count}"))),
        }
    }

    pub fn count(&self, key: &str) -> Result<usize> {
        (self.optional_count(key)?).ok_or_else(|| self.bad_key(key, "is missing"))
    }

    /// The current layer's tensor of this name, or else the model's.
    fn find(&self, name: &str) -> Option<&'a TensorInfo> {
        let own = self
            .layer
            .and_then(|layer| self.tensors.get(&*format!("blk.{layer}.{name}")));
        own.or(self.tensors.get(name)).copied()
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn tensor(&mut self, name: &str) -> Result<&'a TensorInfo> {
        let tensor = self.find(name).ok_or_else(|| {
            let layer = self
                .layer
                .map_or(String::new(), |layer| format!("blk.{layer}."));
            Error::Corrupt(format!("the model lacks the tensor `{layer}{name}`"))
        })?;
        self.used.insert(&tensor.name);
        Ok(tensor)
    }

    /// A tensor that nothing read is arithmetic that would be left out.
    pub fn check_all_used(&self) -> Result<()> {
        match self.tensors.keys().find(|name| !self.used.contains(*name)) {
            Some(name) => Err(Error::Unsupported(format!(
                "the tensor {} is no part of {} as Kiln knows it; update Kiln, or use another model",
                quoted(name),
                self.architecture
            ))),
            None => Ok(()),
        }
    }
}
