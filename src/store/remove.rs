//! Deletes a model from Kiln's own store, and nothing anywhere else.

use std::ffi::OsStr;
use std::path::{self, Path};

use kiln_base::progress::Progress;
use kiln_base::{Error, Result, quoted};

use super::layout::{Store, StoreSlot};
use super::list;
use super::listed_model::{ListedModel, ModelLocation};
use super::name::HubName;
use super::named::{OllamaName, expire_uploads};
use super::slot_lock::SlotLock;

/// Deletes the stored model `name`, and returns what it was. `name` is only compared with those
/// that `list` gives: it never becomes part of a path.
pub fn remove(name: &OsStr, progress: &dyn Progress) -> Result<ListedModel> {
    // A converted folder is listed by its full path, and may be gone by now.
    let folder = Path::new(name)
        .canonicalize()
        .or_else(|_| path::absolute(name));
    remove_listed(&name.to_string_lossy(), folder.ok().as_deref(), progress)
}

/// Like [`remove`], for a name that must not be tried as a path. `folder` is the path that it means.
pub fn remove_listed(
    text: &str,
    folder: Option<&Path>,
    progress: &dyn Progress,
) -> Result<ListedModel> {
    expire_uploads();
    let store = Store::from_env()?;
    let mut found = list::own(&store);
    found.retain(|(model, _)| is_named(model, text) || folder == Some(Path::new(&model.name)));
    let default = HubName::parse(text).and_then(|name| store.find(&name));
    let meant = found
        .iter()
        .position(|(model, _)| Some(&model.path) == default.as_ref());
    let (model, slot) = match (found.len(), meant) {
        (0, _) => return Err(not_in_store(text)),
        (1, _) => found.remove(0),
        (_, Some(index)) => found.remove(index),
        (_, None) => {
            let names: Vec<_> = found.iter().map(|(model, _)| &*model.name).collect();
            let names = names.join(", ");
            return Err(Error::Input(format!(
                "{text} could be {names}; give one of them"
            )));
        }
    };
    refuse_link_out_of(&store, &slot)?;
    SlotLock::acquire(slot, &model.name, progress)?.empty()?;
    super::spill_folder().inspect(|it| kiln_base::derived::sweep(it));
    Ok(model)
}

/// Whether `text` is the model's name. The tag of one from the hub may be left out, whereas one of
/// Ollama's names then means `latest`.
fn is_named(model: &ListedModel, text: &str) -> bool {
    if let Some(name) = OllamaName::parse(text) {
        return name.to_string().eq_ignore_ascii_case(&model.name);
    }
    let short = &*super::plain_name(text);
    let texts = [text, short.strip_suffix(":latest").unwrap_or(short)];
    let untagged = model.name.rsplit_once(':').map(|(untagged, _)| untagged);
    let is_path = Path::new(&model.name).is_absolute();
    let mut spellings = untagged.into_iter().chain([&*model.name]);
    !is_path
        && spellings.any(|spelling| texts.iter().any(|text| spelling.eq_ignore_ascii_case(text)))
}

fn not_in_store(text: &str) -> Error {
    let foreign = list::foreign()
        .into_iter()
        .find(|model| is_named(model, text));
    Error::Input(match foreign.map(|model| model.place) {
        Some(ModelLocation::Ollama) => {
            format!("{text} belongs to Ollama; delete it with `ollama rm`")
        }
        Some(_) => format!("{text} is in the Hugging Face cache; delete it with `hf cache rm`"),
        None => format!("{} is not in Kiln's store; see `kiln list`", quoted(text)),
    })
}

/// Refuses a slot that a symbolic link places outside the store. A slot that is itself a link is
/// only unlinked, but one above it would be followed.
fn refuse_link_out_of(store: &Store, slot: &StoreSlot) -> Result<()> {
    let root = store
        .root
        .canonicalize()
        .map_err(Error::io("open", &store.root))?;
    for folder in [kiln_base::files::folder_of(&slot.folder), &slot.work] {
        if folder
            .canonicalize()
            .is_ok_and(|real| !real.starts_with(&root))
        {
            let folder = folder.display();
            let fault = format!("{folder} leads out of Kiln's store; delete its files by hand");
            return Err(Error::Input(fault));
        }
    }
    Ok(())
}
