//! A JSON object of settings, whose errors name the file and the key.

use std::path::{Path, PathBuf};

use kiln_base::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::text_file;

/// This is above any real size, and small enough that a product of two cannot overflow.
const MAX_COUNT: usize = 1 << 24;
/// Keeps a model within GGUF's limit on tensors.
const MAX_LAYERS: usize = 2048;

#[derive(Clone)]
pub struct Config {
    path: PathBuf,
    values: Map<String, Value>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(path, text_file::read_json(path)?))
    }

    /// A file that is not there reads as an empty object.
    pub fn read_optional(path: &Path) -> Result<Self> {
        if path.exists() {
            Self::read(path)
        } else {
            Ok(Self::new(path, Map::new()))
        }
    }

    fn new(path: &Path, values: Map<String, Value>) -> Self {
        let path = path.to_owned();
        Self { path, values }
    }

    /// Whether `key` is present and not null. transformers writes null for a setting that is left
    /// at its default.
    pub fn has(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.values.insert(key.into(), value);
    }

    pub fn set_if_absent(&mut self, key: &str, value: Value) {
        self.values.entry(key).or_insert(value);
    }

    /// Copies the settings of `section`, if it exists, to the top level, where they override any of
    /// the same name.
    pub fn lift(&mut self, section: &str) -> Result<()> {
        if let Some(section) = self.section(section)? {
            self.values.extend(section.values);
        }
        Ok(())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|_| self.invalid(key))
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key)?.map(|values| Self::new(&self.path, values)))
    }

    pub fn count(&self, key: &str) -> Result<usize> {
        match self.get(key)? {
            Some(count @ 1..=MAX_COUNT) => Ok(count),
            _ => Err(self.invalid(key)),
        }
    }

    /// An absent setting is false.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn layers(&self) -> Result<usize> {
        const KEY: &str = "num_hidden_layers";
        match self.count(KEY)? {
            layers @ ..=MAX_LAYERS => Ok(layers),
            _ => Err(self.invalid(KEY)),
        }
    }

    /// Reads a number that must still be positive and finite as an `f32`.
    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            Some(number) if !(number > 0.0 && number.is_finite()) => Err(self.invalid(key)),
            number => Ok(number),
        }
    }

    pub fn invalid(&self, key: &str) -> Error {
        let fault = if self.has(key) {
            "has an invalid"
        } else {
            "lacks"
        };
        Error::Corrupt(format!("{} {fault} `{key}`", self.path.display()))
    }
}
