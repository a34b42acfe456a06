//! Matches a checkpoint's tensors with its family's table: none missing, misshapen or left over.

use std::collections::BTreeMap;

use super::checkpoint::{Shards, Source};
use super::config::Config;
use super::families::{Dim, Family, Tensor};
use super::transcode::Job;
use crate::error::{Error, Result, quoted};
use crate::quant::{Encoder, F32};

/// The tensors to write, in the order in which a forward pass reads the layers.
pub fn jobs<'a>(
    family: &Family,
    config: &Config,
    shards: &'a Shards,
    encoder: &'static Encoder,
) -> Result<Vec<Job<'a>>> {
    let ignored = |name: &str| family.ignored.iter().any(|end| name.ends_with(end));
    let mut matcher = Matcher {
        config,
        encoder,
        unclaimed: shards.tensors(ignored)?,
        jobs: Vec::new(),
    };
    for tensor in family.tensors {
        matcher.claim(tensor, "", "")?;
    }
    for layer in 0..config.count("num_hidden_layers")? {
        let from = format!("{}.{layer}.", family.layer_prefix);
        for tensor in family.layer_tensors {
            matcher.claim(tensor, &from, &format!("blk.{layer}."))?;
        }
    }
    match matcher.unclaimed.keys().next() {
        None => Ok(matcher.jobs),
        Some(name) => Err(Error::Unsupported(format!(
            "the checkpoint's tensor {} has no place in the {} model that config.json describes; \
             use a GGUF of the model",
            quoted(name),
            family.architecture
        ))),
    }
}

/// The tensor for [`super::rope::Rope::divisors`], which the checkpoint has only as settings.
pub fn rope_divisors(divisors: &[[u8; 4]]) -> Job<'_> {
    let name = "rope_freqs.weight";
    let source = Source {
        name: name.into(),
        shape: vec![divisors.len()],
        format: &F32,
        bytes: divisors.as_flattened(),
    };
    Job::new(name.into(), source, &Encoder::F32, None)
}

struct Matcher<'a, 'c> {
    config: &'c Config,
    encoder: &'static Encoder,
    unclaimed: BTreeMap<String, Source<'a>>,
    jobs: Vec<Job<'a>>,
}

impl Matcher<'_, '_> {
    fn claim(&mut self, tensor: &Tensor, from_prefix: &str, to_prefix: &str) -> Result<()> {
        let shape = tensor.shape.iter().map(|dim| self.size(dim));
        let shape = shape.collect::<Result<Vec<_>>>()?;
        let head = tensor.rotary.then(|| self.rotary_head()).transpose()?;
        let optional = match tensor.optional_if {
            Some(setting) => self.config.get(setting)?.unwrap_or(false),
            None => false,
        };
        let parts = [
            ("weight", &shape[..], optional),
            ("bias", &shape[..1], true),
        ];
        for (part, shape, optional) in parts {
            let from = format!("{from_prefix}{}.{part}", tensor.from);
            let fault = match self.unclaimed.remove(&from) {
                Some(source) if source.shape == shape => {
                    let to = format!("{to_prefix}{}.{part}", tensor.to);
                    self.jobs.push(Job::new(to, source, self.encoder, head));
                    continue;
                }
                None if optional => continue,
                None => "is missing".into(),
                Some(Source { shape: found, .. }) => {
                    format!("has the shape {found:?}, and config.json implies {shape:?}")
                }
            };
            let fault = format!("the checkpoint's tensor `{from}` {fault}");
            return Err(Error::Corrupt(fault));
        }
        Ok(())
    }

    fn size(&self, dim: Dim) -> Result<usize> {
        dim.iter().map(|key| self.config.count(key)).product()
    }

    fn rotary_head(&self) -> Result<usize> {
        let head = Some(self.config.count("head_dim")?).filter(|len| len.is_multiple_of(2));
        head.ok_or(self.config.invalid("head_dim"))
    }
}
