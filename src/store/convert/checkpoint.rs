//! The files of a checkpoint, and the tensors in them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use kiln_base::files::Mapping;
use kiln_base::{Error, Result, files, quoted};
use safetensors::{SafeTensorError, SafeTensors};
use serde::Deserialize;

use super::quantization::Quantization;
use super::tensor::{self, RawTensor, RawTensors, SourceTensor};
use super::{lfs, text_file};

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const SENTENCEPIECE: &str = "tokenizer.model";
pub const WORDPIECE: &str = "vocab.txt";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub const PROCESSOR: &str = "processor_config.json";
pub const IMAGE_PROCESSOR: &str = "preprocessor_config.json";
pub const MODULES: &str = "modules.json";
pub const POOLING: &str = "1_Pooling/config.json";

/// Every file that the converter may read, apart from those that hold the main weights.
pub const DESCRIPTION_FILES: [&str; 18] = [
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    SENTENCEPIECE,
    WORDPIECE,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    PROCESSOR_TEMPLATE,
    PROCESSOR,
    IMAGE_PROCESSOR,
    MODULES,
    POOLING,
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
    "3_Dense/config.json",
    "3_Dense/model.safetensors",
];

/// How a checkpoint's tensors are spread over files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WeightFiles {
    Single,
    Sharded,
}

impl WeightFiles {
    /// Finds the weights among the file names of `place`, which is a folder or a repository. The
    /// error says what is there instead.
    pub fn among(names: &[&str], place: &str) -> Result<Self> {
        let any = |endings: &[&str]| {
            let mut names = names.iter();
            names.any(|name| endings.iter().any(|ending| name.ends_with(ending)))
        };
        let mut kinds = [Self::Single, Self::Sharded].into_iter();
        let fault = match kinds.find(|kind| names.contains(&kind.entry_file())) {
            Some(kind) if names.contains(&CONFIG) => return Ok(kind),
            Some(_) => "lacks config.json; add it from the model's repository",
            None if any(&["adapter_config.json"]) => {
                "is a LoRA adapter, not a model; merge it into its base model first"
            }
            None if any(&[".gguf"]) => "holds GGUF files, not a checkpoint; give one of the files",
            None if any(&[".safetensors"]) => {
                "has neither model.safetensors nor model.safetensors.index.json; \
                 use a checkpoint that transformers saved, or a GGUF of the model"
            }
            None if any(&[".bin", ".pt", ".pth", ".ckpt"]) => {
                "has only pickle weights, which can run code when they are loaded; \
                 use a safetensors or GGUF copy of the model"
            }
            None => "has no GGUF or safetensors weights; give a model",
        };
        Err(Error::Unsupported(format!("{place} {fault}")))
    }

    pub fn in_folder(folder: &Path) -> Result<Self> {
        let entries = folder.read_dir().map_err(Error::io("read", folder))?;
        let names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
        let names: Vec<_> = names.iter().filter_map(|name| name.to_str()).collect();
        Self::among(&names, &folder.display().to_string())
    }

    /// The file that holds the tensors, or lists the files that do.
    pub fn entry_file(self) -> &'static str {
        match self {
            Self::Single => "model.safetensors",
            Self::Sharded => "model.safetensors.index.json",
        }
    }

    /// Lists the safetensors files. If the checkpoint is sharded, its index must be in `folder`.
    pub fn files(self, folder: &Path) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if self == Self::Single {
            return Ok([self.entry_file().into()].into());
        }
        let path = folder.join(self.entry_file());
        let Index { weight_map } = text_file::read_json(&path)?;
        let checked = weight_map.into_values().map(|name| {
            if files::is_plain_name(&name) {
                return Ok(name);
            }
            let (path, name) = (path.display(), quoted(&name));
            let fault = format!("{path} names {name}, which is not a file of its own folder");
            Err(Error::Corrupt(fault))
        });
        checked.collect()
    }
}

/// The names of the files that a conversion of `folder` may read.
pub fn inputs(folder: &Path) -> Result<Vec<String>> {
    let weights = WeightFiles::in_folder(folder)?;
    let index = (weights == WeightFiles::Sharded).then(|| weights.entry_file());
    let others = DESCRIPTION_FILES.into_iter().chain(index);
    let others = others.filter(|name| folder.join(name).exists());
    Ok(others
        .map(String::from)
        .chain(weights.files(folder)?)
        .collect())
}

/// The safetensors files, mapped and checked.
pub struct SafetensorsFiles {
    files: Vec<SafetensorsFile>,
    quantization: Quantization,
}

struct SafetensorsFile {
    map: Mapping,
    header: safetensors::tensor::Metadata,
}

impl SafetensorsFiles {
    pub fn open(folder: &Path, quantization: Quantization) -> Result<Self> {
        let names = WeightFiles::in_folder(folder)?.files(folder)?;
        let files = names
            .iter()
            .map(|name| SafetensorsFile::open(&folder.join(name)));
        Ok(Self {
            files: files.collect::<Result<_>>()?,
            quantization,
        })
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        (self.files.iter()).flat_map(|file| file.header.tensors().into_keys())
    }

    /// Returns the tensors by the names that `canonical_name` gives them, without those to which it
    /// gives none.
    pub fn tensors(
        &self,
        canonical_name: impl Fn(&str) -> Option<String>,
    ) -> Result<BTreeMap<String, SourceTensor<'_>>> {
        tensor::assemble(self.raw(canonical_name)?, &self.quantization)
    }

    /// Like [`Self::tensors`], but as they are stored, whatever their type.
    pub fn raw(&self, canonical_name: impl Fn(&str) -> Option<String>) -> Result<RawTensors<'_>> {
        let mut tensors = RawTensors::new();
        for SafetensorsFile { map, header } in &self.files {
            let data = &map[map.len() - header.data_len()..];
            for (name, info) in header.tensors() {
                let Some(key) = canonical_name(&name) else {
                    continue;
                };
                let raw = RawTensor {
                    name,
                    dtype: info.dtype,
                    shape: &info.shape,
                    bytes: &data[info.data_offsets.0..info.data_offsets.1],
                };
                if let Some(twin) = tensors.insert(key, raw) {
                    return Err(tensor::stored_twice(&twin.name));
                }
            }
        }
        Ok(tensors)
    }
}

impl SafetensorsFile {
    fn open(path: &Path) -> Result<Self> {
        let map = files::map(path)?;
        lfs::refuse_pointer(&map, path)?;
        // This checks that the tensors tile the data exactly, up to the end of the file.
        let (_, header) = SafeTensors::read_metadata(&map).map_err(|fault| {
            let fault = match fault {
                SafeTensorError::MetadataIncompleteBuffer => "is truncated",
                _ => "has a damaged safetensors header",
            };
            Error::Corrupt(format!("{} {fault}", path.display()))
        })?;
        Ok(Self { map, header })
    }
}
