//! Qwen 4's table of hashed n-grams. The families' tables cannot describe it: it is stored in
//! shards, and the constants of its hash are tensors of integers, which become keys of the GGUF.

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Metadata, TensorInfo};
use serde_json::Value;

use super::checkpoint::SafetensorsFiles;
use super::config::Config;
use super::mapping;
use super::tensor::{SourceTensor, Values};
use super::transcode::{TranscodeJob, Transform};

/// The setting that a family derives for the layer that reads the table, if there is one.
pub const LAYER: &str = "ngram_layer";

const TABLE: &str = "per_layer_token_embd.weight";
const MULTIPLIERS: &str = "layer_multipliers";
const OFFSETS: &str = "ngram_heads_offsets";
const SIZES: &str = "ngram_heads_vocab_sizes";

pub struct NgramTable {
    /// What the names of its tensors hold before their own part.
    prefix: String,
    /// The length of the longest n-gram.
    order: usize,
    heads: usize,
    row_len: usize,
    /// The keys that come from `config.json`, without the architecture's prefix.
    keys: Metadata,
}

impl NgramTable {
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let Some(layer) = config.get::<i32>(LAYER)? else {
            return Ok(None);
        };
        let (order, per_ngram) = (
            config.count("ngram_size")?,
            config.count("heads_per_ngram")?,
        );
        let (heads, width) = ((order - 1) * per_ngram, config.count("ple_embed_dim")?);
        if !width.is_multiple_of(heads) {
            return Err(config.invalid(if order < 2 {
                "ngram_size"
            } else {
                "ple_embed_dim"
            }));
        }
        let mut keys = Metadata::default();
        keys.set("ple.layers", &[layer][..]);
        for (key, count) in [
            ("ple.ngram_size", order),
            ("ple.heads_per_ngram", per_ngram),
            ("ple.conv_kernel", config.count("ple_conv_kernel_size")?),
            ("embedding_length_per_layer_input", width / heads),
        ] {
            keys.set(key, count as u32);
        }
        keys.set("ple.eos_token_id", boundary(config)?);
        if let Some(token) = config.get::<u32>("image_token_id")? {
            keys.set("ple.image_token_id", token);
        }
        Ok(Some(Self {
            prefix: format!("layers.{layer}.ple.ple_embedding."),
            order,
            heads,
            row_len: width / heads,
            keys,
        }))
    }

    /// The table with nearly its true number of rows, which only the weights give.
    #[cfg(feature = "hub")]
    pub fn estimate(&self, config: &Config) -> Result<TensorInfo> {
        let rows: u32 = config.get("ngram_vocab_size_base")?.unwrap_or(0);
        // The bound keeps the sizes of a model's tensors from overflowing when they are added up.
        let most = (mapping::MAX_WEIGHTS / self.row_len as u64) as usize;
        let rows = self.heads.saturating_mul(rows as usize).min(most);
        Ok(mapping::info(TABLE.into(), &[rows, self.row_len]))
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.own_name(tensor).is_some()
    }

    fn own_name<'n>(&self, tensor: &'n str) -> Option<&'n str> {
        let (_, name) = tensor.split_once(&self.prefix)?;
        let is_own =
            name.starts_with("ngram_embedding.") || [MULTIPLIERS, OFFSETS, SIZES].contains(&name);
        is_own.then_some(name)
    }

    /// Plans the table, and adds its keys.
    pub fn job<'a>(
        &self,
        files: &'a SafetensorsFiles,
        architecture: &str,
        metadata: &mut Metadata,
    ) -> Result<(TensorInfo, TranscodeJob<'a>)> {
        let multipliers = self.integers(files, MULTIPLIERS, self.order)?;
        let offsets = self.integers(files, OFFSETS, self.heads)?;
        let sizes = self.integers(files, SIZES, self.heads)?;
        let sources = self.shards(files)?;
        let rows: usize = sources.iter().map(|shard| shard.shape[0]).sum();
        let fits =
            |(offset, &size): (&u64, &u64)| size > 0 && offset.saturating_add(size) <= rows as u64;
        if !offsets.iter().zip(&sizes).all(fits) {
            return Err(Error::Corrupt(format!(
                "the checkpoint's table of n-grams has {rows} rows, which do not fit its `{SIZES}`"
            )));
        }
        let mut keys = self.keys.clone();
        keys.set("ple.layer_multipliers", &multipliers[..]);
        keys.set("ple.head_offsets", &offsets[..]);
        keys.set("ple.head_vocab_sizes", &sizes[..]);
        for (key, value) in keys.iter() {
            metadata.set(format!("{architecture}.{key}"), value.clone());
        }
        let job = TranscodeJob {
            sources,
            transform: Transform::None,
            map: None,
        };
        Ok((mapping::info(TABLE.into(), &[rows, self.row_len]), job))
    }

    fn integers(&self, files: &SafetensorsFiles, name: &str, len: usize) -> Result<Vec<u64>> {
        let tensors = files.raw(|it| self.own_name(it).map(String::from))?;
        let tensor = tensors.get(name).ok_or_else(|| self.missing(name))?;
        if tensor.dtype != safetensors::Dtype::I64 || tensor.shape != [len] {
            return Err(tensor.corrupt(&format!("is not {len} integers of 64 bits")));
        }
        let integers = tensor.bytes.as_chunks().0.iter();
        Ok(integers.copied().map(u64::from_le_bytes).collect())
    }

    /// The table's runs of rows, in order.
    fn shards<'a>(&self, files: &'a SafetensorsFiles) -> Result<Vec<SourceTensor<'a>>> {
        let is_table = |name: &&str| name.starts_with("ngram_embedding.");
        let mut tensors =
            files.tensors(|it| self.own_name(it).filter(is_table).map(String::from))?;
        let names = match tensors.len() {
            0 => vec!["ngram_embedding.weight".into()],
            1 if tensors.contains_key("ngram_embedding.weight") => {
                Vec::from_iter(tensors.keys().cloned())
            }
            count => {
                Vec::from_iter((0..count).map(|it| format!("ngram_embedding.shard_{it}.weight")))
            }
        };
        let take = |name: &String| {
            let shard = tensors.remove(name).ok_or_else(|| self.missing(name))?;
            match (&shard.shape[..], shard.values) {
                (&[_, len], Values::Floats(_)) if len == self.row_len => Ok(shard),
                _ => Err(Error::Corrupt(format!(
                    "the checkpoint's tensor {} does not have the rows of {} numbers that \
                     config.json implies",
                    quoted(&shard.name),
                    self.row_len
                ))),
            }
        };
        names.iter().map(take).collect()
    }

    fn missing(&self, name: &str) -> Error {
        Error::Corrupt(format!(
            "the checkpoint's tensor `{}{name}` is missing",
            self.prefix
        ))
    }
}

/// The token that no n-gram crosses. Of several end tokens, transformers takes the first.
fn boundary(config: &Config) -> Result<u32> {
    const KEY: &str = "eos_token_id";
    let tokens: Value = config.get(KEY)?.unwrap_or_default();
    let token = tokens.get(0).unwrap_or(&tokens).as_u64();
    (token.and_then(|it| it.try_into().ok())).ok_or_else(|| config.invalid(KEY))
}
