//! Turns what the user calls a model into a file, by way of the model store if need be.
//!
//! The layout on disk is a promise to users. `docs/getting-models.md` describes it.

mod entry;
mod layout;
mod local;
mod name;
#[cfg(feature = "hub")]
mod pull;
#[cfg(test)]
mod tests;
mod work;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, quoted};
pub use crate::progress::Progress;
use layout::Store;
use name::HubName;

/// The file to open for `model`: a file itself, a safetensors folder, or `owner/repo[:TAG]`.
/// With `from_hub` it can only be the last. A split model gives its first part.
pub fn resolve(model: &OsStr, from_hub: bool, progress: &dyn Progress) -> Result<PathBuf> {
    match Request::new(model, from_hub)? {
        Request::File(path) => Ok(path.to_owned()),
        Request::Folder(folder) => local::convert(&Store::from_env()?, folder, progress),
        Request::Hub(name) => {
            let store = Store::from_env()?;
            store
                .find(&name)
                .map_or_else(|| download(&store, &name, progress), Ok)
        }
    }
}

#[derive(Debug, PartialEq)]
enum Request<'a> {
    File(&'a Path),
    Folder(&'a Path),
    Hub(HubName),
}

impl<'a> Request<'a> {
    fn new(model: &'a OsStr, from_hub: bool) -> Result<Self> {
        let name = model.to_str().and_then(HubName::parse);
        if from_hub {
            return name.map(Self::Hub).ok_or_else(|| {
                let model = quoted(&model.to_string_lossy());
                Error::Input(format!(
                    "{model} is not a hub name; give owner/repo[:QUANT]"
                ))
            });
        }
        let path = Path::new(model);
        match (path.metadata(), name) {
            (Ok(kind), _) if kind.is_dir() => Ok(Self::Folder(path)),
            (Ok(_), _) => Ok(Self::File(path)),
            (Err(error), None) => Err(Error::io("open", path)(error)),
            // A typing mistake should not send the names of the user's files to the hub.
            (Err(error), _) if has_model_extension(path) => Err(Error::io("open", path)(error)),
            (Err(_), _) if path.parent().is_some_and(Path::is_dir) => Err(Error::Input(format!(
                "cannot open {}: no such file; check the path, or use -hf if it is on the hub",
                path.display()
            ))),
            (Err(_), Some(name)) => Ok(Self::Hub(name)),
        }
    }
}

fn has_model_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let mut known = ["gguf", "kiln", "safetensors", "bin"].into_iter();
    known.any(|known| extension.eq_ignore_ascii_case(known))
}

#[cfg(feature = "hub")]
fn download(store: &Store, name: &HubName, progress: &dyn Progress) -> Result<PathBuf> {
    pull::pull(store, &crate::hub::Hub::from_env()?, name, progress)
}

#[cfg(not(feature = "hub"))]
fn download(_: &Store, name: &HubName, _: &dyn Progress) -> Result<PathBuf> {
    Err(Error::Unsupported(format!(
        "{} is not in the store, and this build cannot download; build with the `hub` feature",
        name.repo
    )))
}
