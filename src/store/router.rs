//! The models of llama.cpp's router: a folder of them, and a file of presets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use kiln_base::{Error, Result, files, quoted};

use crate::companions::Companion;
use crate::folders;

/// Lists the models in a folder by their names. A model is a file, or a subfolder with the parts of
/// one and its projector. A subfolder with several models gives each its file's name.
/// A model's draft head is not listed.
pub fn models_in(folder: &Path) -> Vec<(String, PathBuf)> {
    let files = |folder: &Path| {
        let names = folders::descendants(folder, 1).into_iter();
        let model = |file: String| Some((model_name(&file)?.to_owned(), folder.join(file)));
        Vec::from_iter(names.filter_map(model).filter(|(_, path)| path.is_file()))
    };
    let mut models = files(folder);
    for name in folders::descendants(folder, 1) {
        match &mut files(&folder.join(&name))[..] {
            [(_, only)] => models.push((name, std::mem::take(only))),
            several => models.extend_from_slice(several),
        }
    }
    let heads = models
        .iter()
        .flat_map(|(_, path)| Companion::DraftHead.of_file(path));
    let heads = Vec::from_iter(heads);
    models.retain(|(_, path)| !heads.contains(path));
    models
}

/// The projector of a model that [`models_in`] lists, if only the layout tells: as in llama.cpp, the
/// one in a model's own subfolder belongs to it whatever its name.
pub fn projector_in(folder: &Path, model: &Path) -> Option<PathBuf> {
    let subfolder = files::folder_of(model);
    if subfolder.parent() != Some(folder) || !Companion::Projector.of_file(model).is_empty() {
        return None;
    }
    let names = folders::descendants(subfolder, 1);
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let name = Companion::Projector.in_repository(&names, model.file_name()?.to_str()?)?;
    Some(subfolder.join(name))
}

/// A file's name without its extension and its part's number, if a model begins with the file.
fn model_name(file: &str) -> Option<&str> {
    let (stem, extension) = file.rsplit_once('.')?;
    let is_model = ["gguf", "kiln"]
        .iter()
        .any(|it| extension.eq_ignore_ascii_case(it));
    if !is_model || stem.starts_with('.') || stem.to_ascii_lowercase().contains("mmproj") {
        return None;
    }
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|it| it.is_ascii_digit());
    match Vec::from_iter(stem.rsplitn(4, '-'))[..] {
        [count, "of", part, name] if is_number(count) && is_number(part) => {
            (part == "00001").then_some(name)
        }
        _ => Some(stem),
    }
}

/// An INI file with a section for each model, whose keys are flags.
#[derive(Debug, Default, PartialEq)]
pub struct Presets {
    /// The keys of the section `[*]`, and those before any section.
    pub shared: Vec<(String, String)>,
    pub models: BTreeMap<String, Vec<(String, String)>>,
}

impl Presets {
    pub fn parse(text: &str) -> Result<Self> {
        let (mut presets, mut section) = (Self::default(), "*");
        for (line, number) in text.split('\n').zip(1..) {
            let line = without_comment(line).trim();
            if let Some(name) = line.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
                section = name.trim();
                if section != "*" {
                    presets.models.entry(section.into()).or_default();
                }
            } else if let Some((key, value)) = line.split_once('=') {
                let keys = presets
                    .models
                    .get_mut(section)
                    .unwrap_or(&mut presets.shared);
                keys.push((key.trim_end().into(), value.trim_start().into()));
            } else if !line.is_empty() {
                let line = quoted(line);
                return Err(Error::Input(format!(
                    "line {number}: cannot read {line}; write [NAME], or FLAG = VALUE"
                )));
            }
        }
        Ok(presets)
    }
}

/// Unlike in llama.cpp, a comment needs a space before it, so that a path may have a `#`.
fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices([';', '#']).map(|(at, _)| &line[..at]);
    let before = marks.find(|it| it.is_empty() || it.ends_with(char::is_whitespace));
    before.unwrap_or(line)
}
