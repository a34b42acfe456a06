//! Converts a checkpoint, from wherever it is, to a file that the user names.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use kiln_base::progress::Progress;
use kiln_base::{Cause, Error, Result};
use kiln_formats::gguf;

use super::hub_cache::HubCache;
use super::model_ref::ModelRef;
use crate::convert::{self, Converter};
use crate::quantize::Recipe;

/// `with_draft_head` says whether to keep the layers for multi-token prediction.
///
/// Returns the path of the projector that it wrote beside `output`, if the model has one.
pub fn export(
    source: &OsStr,
    recipe: Recipe,
    with_draft_head: bool,
    output: &Path,
    progress: &dyn Progress,
) -> Result<Option<PathBuf>> {
    gguf::check_output(output)?;
    let convert = |folder: &Path, name: &str| {
        // This comes first because its error says what the folder holds, which is more useful than
        // a missing config.json.
        convert::inputs(folder)?;
        let converter = Converter::new(folder)?.with_draft_head(with_draft_head);
        converter.write(converter.metadata(name)?, recipe, output, progress)
    };
    match ModelRef::new(source, false)? {
        ModelRef::Folder(folder) => {
            let canonical = folder.canonicalize().map_err(Error::io("open", folder))?;
            convert(
                folder,
                &canonical.file_name().unwrap_or_default().to_string_lossy(),
            )
        }
        ModelRef::File(path) => Err(Error::Input(format!(
            "{} is a file; give a checkpoint's folder, or use `kiln quantize` for a GGUF",
            path.display()
        ))),
        ModelRef::Registry(name) => Err(Error::Input(format!(
            "cannot open {}: no such folder; give a checkpoint's folder, or owner/repo on the hub",
            name.model
        ))),
        ModelRef::Hub(name) if name.tag.is_some() => Err(Cause::TaggedCheckpoint {
            repo: name.repo.to_string(),
        }
        .into()),
        ModelRef::Hub(name) => match HubCache::from_env().checkpoint(&name.repo) {
            Some(snapshot) => convert(&snapshot.folder, &snapshot.repo),
            #[cfg(feature = "hub")]
            None => {
                let (store, hub) = (super::Store::from_env()?, crate::hub::Hub::from_env()?);
                let repository = hub.repository(&name.repo, progress)?;
                super::pull::export(
                    &store,
                    &repository,
                    recipe,
                    with_draft_head,
                    output,
                    progress,
                )
            }
            #[cfg(not(feature = "hub"))]
            None => Err(super::cannot_download(&name.repo)),
        },
    }
}
