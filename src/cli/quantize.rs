//! `kiln quantize`

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use kiln_base::Error;
use kiln_formats::gguf::{Gguf, TensorInfo};
use kiln_formats::quant::{Encoder, Format};
use kiln_store::quantize::imatrix::Imatrix;
use kiln_store::quantize::{Adjustments, QuantizeOptions, Quantizer, Recipe};
use kiln_store::{LocatedModel, ModelSettings};
use regex_automata::meta::Regex;

use super::options::between;
use super::progress::Bars;
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct QuantizeCommand {
    /// A GGUF in F16, BF16 or F32: a file, or owner/repo:F16 on Hugging Face
    #[arg(value_name = "IN")]
    input: OsString,
    /// The GGUF to write
    #[arg(value_name = "OUT")]
    output: PathBuf,
    #[arg(value_name = "TYPE", value_parser = Recipe::from_name, help = recipe_names())]
    recipe: Recipe,
    /// The same as -t
    #[arg(value_name = "THREADS", value_parser = between(1, 1024), conflicts_with = "threads")]
    positional_threads: Option<usize>,
    /// CPU threads [default: the cores that this process may use]
    #[arg(short, long, value_name = "N", value_parser = between(1, 1024))]
    threads: Option<usize>,
    /// An importance matrix from `kiln imatrix` or llama-imatrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// Take a model that is already quantised, at a cost in accuracy
    #[arg(long)]
    allow_requantize: bool,
    /// Give no matrix more bits than the others
    #[arg(long)]
    pure: bool,
    /// Keep output.weight as it is
    #[arg(long, conflicts_with = "output_tensor_type")]
    leave_output_tensor: bool,
    /// The format of output.weight
    #[arg(long, value_name = "FORMAT", value_parser = encoder)]
    output_tensor_type: Option<&'static Encoder>,
    /// The format of the token embeddings
    #[arg(long, value_name = "FORMAT", value_parser = encoder)]
    token_embedding_type: Option<&'static Encoder>,
    /// The format of the matrices in whose names REGEX is found; the first that matches decides
    #[arg(long, value_name = "REGEX=FORMAT", value_parser = pattern_and_encoder)]
    tensor_type: Vec<(Regex, &'static Encoder)>,
    /// Print the sizes, and write nothing
    #[arg(long)]
    dry_run: bool,
}

fn recipe_names() -> String {
    let names: Vec<_> = Recipe::all().map(|recipe| recipe.name()).collect();
    names.join(", ")
}

fn encoder(name: &str) -> Result<&'static Encoder, String> {
    Format::from_name(name)
        .and_then(Encoder::of)
        .ok_or_else(|| {
            let names: Vec<_> = Encoder::all().map(Encoder::tag).collect();
            format!("use one of {}", names.join(", "))
        })
}

fn pattern_and_encoder(text: &str) -> Result<(Regex, &'static Encoder), String> {
    let usage = || "give a regular expression and a format, as in attn_v=Q8_0".to_owned();
    let (pattern, name) = text.rsplit_once('=').ok_or_else(usage)?;
    Ok((Regex::new(pattern).map_err(|_| usage())?, encoder(name)?))
}

impl QuantizeCommand {
    pub fn run(self) -> Outcome {
        if Path::new(&self.input).is_dir() && kiln_store::means_path(&self.input) {
            let folder = self.input.display();
            let fault =
                format!("{folder} is a folder; `kiln convert --type` quantises a checkpoint");
            return Err(Error::Input(fault).into());
        }
        if !self.allow_requantize && kiln_store::is_untagged_hub_name(&self.input) {
            let name = kiln_store::plain_name(&self.input.to_string_lossy());
            let fault = format!("{name} alone means a quantised file; give {name}:F16, or :BF16");
            return Err(Error::Input(fault).into());
        }
        if !self.dry_run {
            kiln_base::files::refuse_to_replace(self.imatrix.as_deref(), &self.output)?;
            kiln_formats::gguf::check_output(&self.output)?;
        }
        let options = QuantizeOptions {
            recipe: self.recipe,
            adjustments: self.adjustments(),
            imatrix: self.imatrix.as_deref().map(Imatrix::read).transpose()?,
            allow_requantize: self.allow_requantize,
        };
        let bars = Bars::default();
        let located = kiln_store::locate(&self.input, false, &bars)?;
        let model = Gguf::open(&located.path)?;
        let quantizer = Quantizer::new(&model, &options, &bars)?;
        mention_what_is_left_out(&located);
        if !self.dry_run {
            let threads = self.threads.or(self.positional_threads);
            quantizer.write(
                &self.output,
                threads.unwrap_or_else(kiln_cpu::CpuOptions::default_threads),
                &bars,
            )?;
        }
        output::print(summary(&quantizer.tensors))
    }

    fn adjustments(&self) -> Adjustments {
        let of_output = self.output_tensor_type.map(Some);
        let named = [
            (
                r"^output\.weight$",
                of_output.or(self.leave_output_tensor.then_some(None)),
            ),
            (r"token_embd\.weight$", self.token_embedding_type.map(Some)),
        ];
        let named = named.into_iter().filter_map(|(pattern, choice)| {
            choice.map(|choice| (Regex::new(pattern).expect("a valid pattern"), choice))
        });
        let patterns = self
            .tensor_type
            .iter()
            .map(|(pattern, encoder)| (pattern.clone(), Some(*encoder)));
        Adjustments {
            pure: self.pure,
            calibrated: self.imatrix.is_some(),
            overrides: named.chain(patterns).collect(),
            ..Adjustments::default()
        }
    }
}

/// A GGUF holds only the weights of a named model.
fn mention_what_is_left_out(model: &LocatedModel) {
    let Some(record) = &model.record else {
        return;
    };
    let none = ModelSettings {
        parent: record.settings.parent.clone(),
        ..ModelSettings::default()
    };
    let parts = [
        ("settings", record.settings != none),
        ("adapter", !model.adapters.is_empty()),
        ("projector", !model.projectors.is_empty()),
        ("draft model", !model.drafts.is_empty()),
        ("draft head", model.draft_head.is_some()),
    ];
    let parts = Vec::from_iter(parts.iter().filter(|(_, has)| *has).map(|(part, _)| *part));
    if !parts.is_empty() {
        let (name, parts) = (&record.name, parts.join(" and "));
        note!(
            "warning: the GGUF gets the weights of {name}, without its {parts}; to keep everything, \
             use `kiln create -q` with FROM {name}"
        );
    }
}

/// A line for each format, and one for them all.
fn summary(tensors: &[TensorInfo]) -> String {
    let line = |name: &str, tensors: &[&TensorInfo]| {
        let bytes: usize = tensors.iter().map(|tensor| tensor.bytes()).sum();
        let weights: usize = tensors
            .iter()
            .map(|t| t.dims.iter().product::<usize>())
            .sum();
        let (size, bits) = (output::size(bytes), 8.0 * bytes as f64 / weights as f64);
        format!("{name:8}{:8}{size:>13}{bits:15.2}\n", tensors.len())
    };
    let mut by_format = BTreeMap::<_, Vec<_>>::new();
    for tensor in tensors {
        by_format
            .entry(tensor.format.name)
            .or_default()
            .push(tensor);
    }
    let lines: String = by_format
        .iter()
        .map(|(name, tensors)| line(name, tensors))
        .collect();
    let all = line("all", &Vec::from_iter(tensors));
    format!("format   tensors         size  bits a weight\n{lines}{all}")
}
