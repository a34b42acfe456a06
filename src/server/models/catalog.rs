//! The names that a request can choose from.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use kiln_base::{Error, Result};

use super::card::Card;
use crate::SettingNames;
use crate::http::{Answer, ApiError};

#[derive(Clone)]
pub struct Entry {
    /// What clients call it.
    pub name: String,
    /// What the command line would call it.
    pub source: OsString,
    pub path: PathBuf,
}

pub struct Catalog {
    /// With none, it is the store, as that is at the time of each request.
    given: Vec<Entry>,
    cards: Mutex<HashMap<PathBuf, Arc<Card>>>,
}

impl Catalog {
    pub fn new(given: Vec<Entry>, setting_names: &SettingNames) -> Result<Self> {
        for (at, entry) in given.iter().enumerate() {
            if given[..at]
                .iter()
                .any(|other| other.name.eq_ignore_ascii_case(&entry.name))
            {
                let (name, setting) = (&entry.name, setting_names.alias);
                return Err(Error::Input(format!(
                    "two models are called {name}; name them with {setting}"
                )));
            }
        }
        let cards = Mutex::default();
        let catalog = Self { given, cards };
        // One that is no model should stop the server now, and not fail a request next week.
        if catalog.only().is_none() {
            catalog
                .given
                .iter()
                .try_for_each(|entry| catalog.card(entry).map(drop))?;
        }
        Ok(catalog)
    }

    /// The model that every name means, if the server was given just one.
    pub fn only(&self) -> Option<&Entry> {
        self.given.first().filter(|_| self.given.len() == 1)
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        if !self.given.is_empty() {
            return Ok(self.given.clone());
        }
        let entries = kiln_store::list()?.into_iter().filter_map(|listed| {
            Some(Entry {
                source: listed.source()?,
                name: listed.name,
                path: listed.path,
            })
        });
        Ok(entries.collect())
    }

    /// In any case, and without its tag if that leaves no doubt.
    pub fn find(&self, name: Option<&str>) -> Answer<Entry> {
        let entries = self.entries()?;
        let Some(name) = name.filter(|name| !name.is_empty() && self.only().is_none()) else {
            let fault = "model is required; /v1/models lists those of this server";
            return <[_; 1]>::try_from(entries)
                .map(|[only]| only)
                .map_err(|_| ApiError::invalid("model", fault));
        };
        let wanted = bare(name);
        let exact = entries.iter().find(|entry| bare(&entry.name) == wanted);
        let is_tagged = |entry: &&Entry| {
            bare(&entry.name)
                .rsplit_once(':')
                .is_some_and(|(it, _)| it == wanted)
        };
        match (
            exact,
            &entries.iter().filter(is_tagged).collect::<Vec<_>>()[..],
        ) {
            (Some(entry), _) | (None, &[entry]) => Ok(entry.clone()),
            (None, []) => Err(ApiError::unknown_model(name)),
            (None, tagged) => {
                let names: Vec<_> = tagged.iter().map(|entry| entry.name.as_str()).collect();
                Err(ApiError::invalid(
                    "model",
                    format!("give one of {}", names.join(", ")),
                ))
            }
        }
    }

    pub fn card(&self, entry: &Entry) -> Result<Arc<Card>> {
        let mut cards = self.cards.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(card) = cards
            .get(&entry.path)
            .filter(|card| card.is_current(&entry.path))
        {
            return Ok(card.clone());
        }
        let card = Arc::new(Card::read(&entry.path)?);
        cards.insert(entry.path.clone(), card.clone());
        Ok(card)
    }

    /// A file that cannot be read is left out.
    pub fn cards(&self) -> Answer<Vec<(String, Arc<Card>)>> {
        let described = |entry: Entry| self.card(&entry).ok().map(|card| (entry.name, card));
        Ok(self.entries()?.into_iter().filter_map(described).collect())
    }
}

/// Without what Ollama's clients add to a name.
fn bare(name: &str) -> String {
    let name = name.strip_prefix("hf.co/").unwrap_or(name);
    name.strip_suffix(":latest")
        .unwrap_or(name)
        .to_ascii_lowercase()
}
