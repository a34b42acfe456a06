//! Decides whether the user's name for a model is a path, or a name on the hub or in a registry.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::Path;

use kiln_base::{Cause, Error, Result, files, quoted};
use kiln_formats::gguf;

use super::convert;
use super::name::{HubName, on_site};
use super::named::OllamaName;

/// How a plan begins. The rest of its format is the engine's business.
const PLAN_MAGIC: &[u8; 8] = b"KILNPLAN";

#[derive(Debug, PartialEq)]
pub enum ModelRef<'a> {
    File(&'a Path),
    Folder(&'a Path),
    Hub(HubName),
    Registry(OllamaName),
}

impl<'a> ModelRef<'a> {
    pub fn new(model: &'a OsStr, from_hub: bool) -> Result<Self> {
        let (text, path) = (model.to_string_lossy(), Path::new(model));
        let name = HubName::parse(&text);
        if from_hub || on_site(&text).is_some() && !path.exists() {
            return name.map(Self::Hub).ok_or_else(|| {
                let hint = hub_form(&text);
                Error::Input(format!("{} is not a hub name; give {hint}", quoted(&text)))
            });
        }
        let error = match path.metadata() {
            Ok(kind) if kind.is_dir() => return Ok(Self::Folder(path)),
            Ok(_) => return Ok(Self::File(path)),
            Err(error) => error,
        };
        let is_absent = matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::InvalidFilename
        );
        match name {
            // A typing mistake should not send the names of the user's files to the hub.
            _ if has_model_extension(path) => Err(Error::io("open", path)(error)),
            Some(_) if path.parent().is_some_and(Path::is_dir) => Err(Cause::AmbiguousName {
                name: text.to_string(),
            }
            .into()),
            Some(name) => Ok(Self::Hub(name)),
            None => match OllamaName::parse(&text) {
                Some(name) if is_absent && !looks_like_a_path(path) => Ok(Self::Registry(name)),
                _ => Err(Error::io("open", path)(error)),
            },
        }
    }
}

/// Whether `path` is a GGUF, a plan or a checkpoint's folder.
pub fn is_model(path: &Path) -> bool {
    files::starts_with(path, gguf::MAGIC)
        || files::starts_with(path, PLAN_MAGIC)
        || path.is_dir() && convert::inputs(path).is_ok()
}

/// Whether it starts with a folder that exists, or ends in an extension such as `.txt`. The names of
/// Ollama's models have a version after any dot, as in `llama3.2` and `glm-4.7-flash`.
fn looks_like_a_path(path: &Path) -> bool {
    let is_word = |it: &OsStr| it.as_encoded_bytes().iter().all(u8::is_ascii_alphabetic);
    let first = path.iter().next().map(Path::new);
    first.is_some_and(Path::is_dir) || path.extension().is_some_and(is_word)
}

fn has_model_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let mut known = ["gguf", "kiln", "safetensors", "bin"].into_iter();
    known.any(|known| extension.eq_ignore_ascii_case(known))
}

fn hub_form(text: &str) -> String {
    let form = "a Hugging Face model as owner/repo[:QUANT]";
    match on_site(text) {
        Some(_) => format!("{form}, or the address of its page or of a GGUF on its main branch"),
        None => form.into(),
    }
}
