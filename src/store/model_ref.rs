//! Decides whether the user's name for a model is a path or a name on the hub.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::Path;

use kiln_base::{Cause, Error, Result, quoted};

use super::name::{HubName, on_site};

#[derive(Debug, PartialEq)]
pub enum ModelRef<'a> {
    File(&'a Path),
    Folder(&'a Path),
    Hub(HubName),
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
            None if is_absent && is_library_name(&text) => Err(Error::Input(format!(
                "cannot open {text}: no such file, and not in Ollama's store; \
                 see `kiln list`, or give {}",
                hub_form(&text)
            ))),
            None => Err(Error::io("open", path)(error)),
        }
    }
}

fn has_model_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let mut known = ["gguf", "kiln", "safetensors", "bin"].into_iter();
    known.any(|known| extension.eq_ignore_ascii_case(known))
}

/// Whether `text` is spelt like a model of Ollama's library: `llama3.2:1b`.
fn is_library_name(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    !text.is_empty() && text.bytes().all(is_plain)
}

/// No rule leads from Ollama's name for a model to its repository, so this points to a search.
fn hub_form(text: &str) -> String {
    let form = "a Hugging Face model as owner/repo[:QUANT]";
    if on_site(text).is_some() {
        return format!("{form}, or the address of its page or of a GGUF on its main branch");
    }
    match text.split(':').next().filter(|_| is_library_name(text)) {
        Some(model) => {
            format!("{form}, from https://huggingface.co/models?library=gguf&search={model}")
        }
        None => form.into(),
    }
}
