//! The flags that `run`, `chat` and `serve` share, and the engine that they describe.

use std::path::PathBuf;

use kiln_engine::{Defaults, DiskCacheSettings, Engine, EngineSettings, Overflow};

use super::device_args::DeviceArgs;
use super::grammar_args::GrammarArgs;
use super::media_args::ProjectorArgs;
use super::options::{ModelArg, TokenizerArgs};
use super::progress::Bars;
use super::sampling_args::SamplingArgs;
use super::speculation_args::SpeculationArgs;
use super::template_args::TemplateArgs;
use super::{Outcome, prompt};
use crate::load::{self, LoadOptions, ModelSource, PendingEngine};

#[derive(clap::Args)]
#[command(next_help_heading = "Generation")]
pub struct EngineArgs {
    /// A system message before the conversation (also -sys)
    #[arg(
        long,
        alias = "system",
        value_name = "TEXT",
        allow_hyphen_values = true
    )]
    system_prompt: Option<String>,
    /// The same from a file (also -sysf)
    #[arg(long, value_name = "FILE", conflicts_with = "system_prompt")]
    system_prompt_file: Option<PathBuf>,
    /// The most tokens of a reply [default: to the end of the turn or of the context]
    #[arg(short = 'n', long, alias = "n-predict", value_name = "N")]
    #[arg(allow_negative_numbers = true)]
    predict: Option<i64>,
    /// When the context is full, forget its older half and go on
    #[arg(long, overrides_with = "no_context_shift")]
    context_shift: bool,
    #[arg(long, hide = true)]
    no_context_shift: bool,
    /// The tokens at the start that --context-shift never forgets; -1 is the whole prompt
    #[arg(
        long,
        value_name = "N",
        default_value = "0",
        allow_negative_numbers = true
    )]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    keep: i64,
    /// Host memory for earlier prompts' state, in MiB; -1 has no limit (also -cram) [default: up to 2048]
    #[arg(long, value_name = "MIB", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    cache_ram: Option<i64>,
    /// Compute every prompt from its start, and keep nothing of it
    #[arg(long, hide_short_help = true, conflicts_with = "cache_dir")]
    no_cache_prompt: bool,
    /// Also keep earlier prompts' state in this folder, where it outlives the process
    #[arg(long, value_name = "FOLDER")]
    pub cache_dir: Option<PathBuf>,
    /// The most that it takes there, such as 20G or 500M
    #[arg(
        long,
        value_name = "SIZE",
        default_value = "8G",
        requires = "cache_dir"
    )]
    #[arg(value_parser = super::device_args::bytes)]
    cache_dir_size: usize,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    #[command(flatten)]
    pub template: TemplateArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    grammar: GrammarArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
    #[command(flatten)]
    projector: ProjectorArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

impl EngineArgs {
    #[cfg(feature = "server")]
    pub fn free_gpu_memory(&self) -> usize {
        self.device.free_gpu_memory()
    }

    /// The options for one sequence at a time. Building them finds any wrong flag.
    pub fn options(&self, mut model: ModelSource) -> Outcome<LoadOptions> {
        model.media = self.projector.options();
        let mut settings = EngineSettings::new(self.device.sizes());
        settings.speculation = self.speculation.settings();
        if let Some(mib) = self.cache_ram {
            let mib = usize::try_from(mib).unwrap_or(usize::MAX);
            settings.host_cache = mib.saturating_mul(1 << 20);
        }
        settings.disk_cache = self.cache_dir.clone().map(|folder| DiskCacheSettings {
            folder,
            limit: self.cache_dir_size as u64,
        });
        Ok(LoadOptions {
            defaults: self.defaults()?,
            draft: self.speculation.draft()?,
            draft_head: self.speculation.draft_head(),
            fuse: !self.device.no_fuse,
            tokenizer_pre: self.tokenizer.tokenizer_pre.clone(),
            template: self.template.template()?,
            ..LoadOptions::new(model, settings, self.device.options())
        })
    }

    /// Opens and compiles the model, without loading its weights yet.
    pub fn open(&self, model: &ModelArg) -> Outcome<PendingEngine> {
        Ok(load::open(
            self.options(model.source()?)?,
            &Bars::default(),
        )?)
    }

    fn defaults(&self) -> Outcome<Defaults> {
        let (sampling, grammar) = (self.sampling.settings()?, self.grammar.grammar()?);
        let conversation = self.template.conversation()?;
        let from_file = self.system_prompt_file.as_deref().map(prompt::read);
        let keep = self.keep.try_into().ok();
        Ok(Defaults {
            sampling,
            max_tokens: (self.predict).map(|count| count.try_into().unwrap_or(usize::MAX)),
            stop: self.sampling.stop.clone(),
            system: from_file.transpose()?.or(self.system_prompt.clone()),
            overflow: match self.context_shift {
                true => Overflow::Shift { keep },
                false => Overflow::Stop,
            },
            grammar,
            arguments: conversation.arguments,
            raw_reasoning: conversation.raw_reasoning,
            no_cache: self.no_cache_prompt,
            reasoning_budget: self.template.reasoning_budget(),
            reasoning_budget_message: self.template.reasoning_budget_message.clone(),
            ..Defaults::default()
        })
    }

    #[cfg(feature = "server")]
    pub fn fixes_context(&self) -> bool {
        self.device.ctx_size.is_some()
    }
}

/// Says where the model runs.
pub fn announce(engine: &Engine) {
    let info = engine.info();
    note!("{}, context {}", info.device, info.context);
    if info.context > info.trained_context {
        let trained = info.trained_context;
        note!("warning: the model was trained for {trained} tokens, and may get worse past them");
    }
}
