//! A model's keys and values.

use std::collections::BTreeMap;

use kiln_base::{Error, Result, quoted};

use super::{FromValue, MetadataValue};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(BTreeMap<String, MetadataValue>);

impl Metadata {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &MetadataValue)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn value(&self, key: &str) -> Option<&MetadataValue> {
        self.0.get(key)
    }

    pub fn set(&mut self, key: impl Into<String>, value: impl Into<MetadataValue>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|key, _| keep(key));
    }

    /// Returns `None` if the key is absent, and an error if it has the wrong type.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let mistyped = || {
            let (key, expected) = (quoted(key), T::EXPECTED);
            Error::Corrupt(format!("the model's key {key} is not {expected}"))
        };
        let read = |value| T::from_value(value).ok_or_else(mistyped);
        self.value(key).map(read).transpose()
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        let missing = || Error::Corrupt(format!("the model lacks the key {}", quoted(key)));
        self.get(key)?.ok_or_else(missing)
    }
}
