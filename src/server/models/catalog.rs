//! The names that a request can choose from.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use kiln_base::{Error, Result};
use kiln_store::LocatedModel;

use super::ModelLoader;
use super::card::ModelCard;
use crate::SettingNames;
use crate::http::{ApiError, ApiResult};

/// The cards of deleted models would otherwise pile up.
const MAX_CARDS: usize = 1024;

#[derive(Clone, PartialEq)]
pub struct CatalogEntry {
    /// The name by which clients choose the model.
    pub name: String,
    /// The path or name by which the loader opens it.
    pub source: OsString,
    pub path: PathBuf,
    /// The id of a named model in a store.
    pub id: Option<String>,
}

impl CatalogEntry {
    pub(crate) fn of_named(model: LocatedModel) -> Option<Self> {
        let record = model.record?;
        Some(Self {
            source: record.name.clone().into(),
            name: record.name,
            path: model.path,
            id: Some(record.id),
        })
    }
}

pub struct Catalog {
    loader: Arc<dyn ModelLoader>,
    /// The models that the server was started with.
    given: Vec<CatalogEntry>,
    /// Whether it also has the loader's list and the store, which are read anew for each request.
    is_open: bool,
    cards: Mutex<HashMap<String, (CatalogEntry, Arc<ModelCard>)>>,
}

impl Catalog {
    pub fn new(
        loader: Arc<dyn ModelLoader>,
        lists_store: bool,
        setting_names: &SettingNames,
    ) -> Result<Self> {
        let given = loader.given()?;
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
        let catalog = Self {
            loader,
            is_open: lists_store || given.is_empty(),
            given,
            cards: Mutex::default(),
        };
        // A file that is not a model should stop the server at startup, rather than fail a later
        // request.
        if catalog.fallback().is_none() {
            catalog
                .given
                .iter()
                .try_for_each(|entry| catalog.card(entry).map(drop))?;
        }
        Ok(catalog)
    }

    /// The model that an unknown name means, if the server was given just one.
    pub fn fallback(&self) -> Option<&CatalogEntry> {
        self.given.first().filter(|_| self.given.len() == 1)
    }

    /// Whether a model that is downloaded into the store can then be asked for.
    pub fn serves_store(&self) -> bool {
        self.is_open
    }

    /// The model that every name means.
    pub fn only(&self) -> Option<&CatalogEntry> {
        self.fallback().filter(|_| !self.is_open)
    }

    /// The models that do not come from the store, and hide any of the same name there.
    fn own_entries(&self) -> Vec<CatalogEntry> {
        let listed = self.is_open.then(|| self.loader.listed());
        [self.given.clone(), listed.unwrap_or_default()].concat()
    }

    /// The one of those that has this name.
    pub fn own_entry(&self, name: &str) -> Option<CatalogEntry> {
        let wanted = normalize_name(name);
        (self.own_entries().into_iter()).find(|entry| normalize_name(&entry.name) == wanted)
    }

    fn entries(&self) -> Result<Vec<CatalogEntry>> {
        let mut entries = self.own_entries();
        if self.is_open {
            entries.extend(kiln_store::list()?.into_iter().filter_map(|listed| {
                Some(CatalogEntry {
                    source: listed.source()?,
                    name: listed.name,
                    path: listed.path,
                    id: listed.id,
                })
            }));
        }
        let mut names = HashSet::new();
        entries.retain(|entry| names.insert(entry.name.to_ascii_lowercase()));
        Ok(entries)
    }

    /// Finds the model that a request is for.
    pub fn find(&self, name: Option<&str>) -> ApiResult<CatalogEntry> {
        let name = name.filter(|name| !name.is_empty());
        let found = name
            .map(|name| self.find_by_name(name))
            .transpose()?
            .flatten();
        match (found.or_else(|| self.fallback().cloned()), name) {
            (Some(entry), _) => Ok(entry),
            (None, Some(name)) => Err(ApiError::unknown_model(name)),
            (None, None) => {
                let fault = "model is required; /v1/models lists those of this server";
                let only = <[_; 1]>::try_from(self.entries()?).map(|[only]| only);
                only.map_err(|_| ApiError::invalid("model", fault))
            }
        }
    }

    /// Finds a model by name, ignoring case. The tag may be left out if only one model matches.
    pub fn find_by_name(&self, name: &str) -> ApiResult<Option<CatalogEntry>> {
        let wanted = normalize_name(name);
        let is_exact = |entry: &CatalogEntry| normalize_name(&entry.name) == wanted;
        if let Some(entry) = self.own_entry(name) {
            return Ok(Some(entry));
        }
        // This spares most requests a listing of every store.
        if self.is_open
            && let Some(entry) = kiln_store::find_named(name)?.and_then(CatalogEntry::of_named)
        {
            return Ok(Some(entry));
        }
        let entries = self.entries()?;
        let is_tagged = |entry: &&CatalogEntry| {
            normalize_name(&entry.name)
                .rsplit_once(':')
                .is_some_and(|(it, _)| it == wanted)
        };
        let tagged = Vec::from_iter(entries.iter().filter(is_tagged));
        match (entries.iter().find(|it| is_exact(it)), &tagged[..]) {
            (Some(entry), _) | (None, &[entry]) => Ok(Some(entry.clone())),
            (None, []) => Ok(None),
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
        if let Some((known, card)) = cards.get(&entry.name)
            && known == entry
            && card.is_current(&entry.path)
        {
            return Ok(card.clone());
        }
        let card = Arc::new(ModelCard::read(entry, &*self.loader)?);
        if cards.len() == MAX_CARDS {
            cards.clear();
        }
        cards.insert(entry.name.clone(), (entry.clone(), card.clone()));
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
