//! The names that a request can choose from.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use kiln_base::{Error, Result};

use super::card::ModelCard;
use crate::SettingNames;
use crate::http::{ApiError, ApiResult};

#[derive(Clone)]
pub struct CatalogEntry {
    /// The name by which clients choose the model.
    pub name: String,
    /// The path or hub name by which the loader opens it.
    pub source: OsString,
    pub path: PathBuf,
}

pub struct Catalog {
    /// The models that the server was started with. If there are none, the store is listed anew for
    /// each request.
    given: Vec<CatalogEntry>,
    cards: Mutex<HashMap<PathBuf, Arc<ModelCard>>>,
}

impl Catalog {
    pub fn new(given: Vec<CatalogEntry>, setting_names: &SettingNames) -> Result<Self> {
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
        // A file that is not a model should stop the server at startup, rather than fail a later
        // request.
        if catalog.only().is_none() {
            catalog
                .given
                .iter()
                .try_for_each(|entry| catalog.card(entry).map(drop))?;
        }
        Ok(catalog)
    }

    /// The model that every name means, if the server was given just one.
    pub fn only(&self) -> Option<&CatalogEntry> {
        self.given.first().filter(|_| self.given.len() == 1)
    }

    fn entries(&self) -> Result<Vec<CatalogEntry>> {
        if !self.given.is_empty() {
            return Ok(self.given.clone());
        }
        let entries = kiln_store::list()?.into_iter().filter_map(|listed| {
            Some(CatalogEntry {
                source: listed.source()?,
                name: listed.name,
                path: listed.path,
            })
        });
        Ok(entries.collect())
    }

    /// Finds a model by name, ignoring case. The tag may be left out if only one model matches.
    pub fn find(&self, name: Option<&str>) -> ApiResult<CatalogEntry> {
        let entries = self.entries()?;
        let Some(name) = name.filter(|name| !name.is_empty() && self.only().is_none()) else {
            let fault = "model is required; /v1/models lists those of this server";
            return <[_; 1]>::try_from(entries)
                .map(|[only]| only)
                .map_err(|_| ApiError::invalid("model", fault));
        };
        let wanted = normalize_name(name);
        let exact = entries
            .iter()
            .find(|entry| normalize_name(&entry.name) == wanted);
        let is_tagged = |entry: &&CatalogEntry| {
            normalize_name(&entry.name)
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

    pub fn card(&self, entry: &CatalogEntry) -> Result<Arc<ModelCard>> {
        let mut cards = crate::lock(&self.cards);
        if let Some(card) = cards
            .get(&entry.path)
            .filter(|card| card.is_current(&entry.path))
        {
            return Ok(card.clone());
        }
        let card = Arc::new(ModelCard::read(&entry.path)?);
        cards.insert(entry.path.clone(), card.clone());
        Ok(card)
    }

    /// Describes every model. A file that cannot be read is left out.
    pub fn cards(&self) -> ApiResult<Vec<(String, Arc<ModelCard>)>> {
        let described = |entry: CatalogEntry| self.card(&entry).ok().map(|card| (entry.name, card));
        Ok(self.entries()?.into_iter().filter_map(described).collect())
    }
}

/// Lowers a name's case, reads a pasted address, and removes what Ollama's clients add.
fn normalize_name(name: &str) -> String {
    let name = &*kiln_store::plain_name(name);
    let name = name.strip_prefix("hf.co/").unwrap_or(name);
    name.strip_suffix(":latest")
        .unwrap_or(name)
        .to_ascii_lowercase()
}
