//! The flags that `run`, `chat` and `serve` share, and the engine that they describe.

use std::path::PathBuf;
use std::sync::Arc;

use kiln_engine::{Defaults, Engine, Model, Overflow, Prompter, Settings};
use kiln_text::sample;

use super::grammar_args::GrammarArgs;
use super::options::{DeviceArgs, ModelArg, TokenizerArgs};
use super::sampling_args::SamplingArgs;
use super::speculation_args::SpeculationArgs;
use super::template_args::TemplateArgs;
use super::{Outcome, prompt};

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
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    grammar: GrammarArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

impl EngineArgs {
    /// Everything but the weights.
    pub fn open(&self, name: &ModelArg) -> Outcome<Model> {
        let mut model = self.open_without_template(name)?;
        model.prompter.template = self.template.template(&model.compiled.metadata)?;
        Ok(model)
    }

    /// A model whose template is broken can still continue a text.
    pub fn open_without_template(&self, name: &ModelArg) -> Outcome<Model> {
        let (mut defaults, fuse) = (self.defaults(name)?, !self.device.no_fuse);
        let draft = self.speculation.draft()?;
        let compiled = name.compile(fuse)?;
        let own = sample::Settings::from_metadata(&compiled.metadata);
        defaults.sampling = defaults.sampling.or(&own);
        Ok(Model {
            draft: match draft {
                Some(draft) => Some(draft.compile(fuse)?.generative()?),
                None => None,
            },
            prompter: Prompter {
                tokenizer: Arc::new(self.tokenizer.load(&compiled.metadata)?),
                template: None,
                defaults,
            },
            compiled,
        })
    }

    fn defaults(&self, name: &ModelArg) -> Outcome<Defaults> {
        let (sampling, grammar) = (self.sampling.settings()?, self.grammar.grammar()?);
        let (conversation, presets) = (
            self.template.conversation()?,
            crate::load::defaults(name.presets()?),
        );
        let from_file = self.system_prompt_file.as_deref().map(prompt::read);
        let system = from_file.transpose()?.or(self.system_prompt.clone());
        let keep = self.keep.try_into().ok();
        Ok(Defaults {
            sampling: sampling.or(&presets.sampling),
            max_tokens: (self.predict).map_or(presets.max_tokens, |count| count.try_into().ok()),
            stop: [&self.sampling.stop[..], &presets.stop].concat(),
            system: system.or(presets.system).filter(|text| !text.is_empty()),
            overflow: match self.context_shift {
                true => Overflow::Shift { keep },
                false => Overflow::Stop,
            },
            grammar,
            arguments: conversation.arguments,
            raw_reasoning: conversation.raw_reasoning,
            context: presets.context,
        })
    }

    /// Finds a wrong flag before any model is opened.
    #[cfg(feature = "server")]
    pub fn check(&self) -> Outcome {
        self.sampling.settings()?;
        self.grammar.grammar()?;
        self.template.conversation().map(drop)
    }

    #[cfg(feature = "server")]
    pub fn fixes_context(&self) -> bool {
        self.device.ctx_size.is_some()
    }

    /// For one sequence at a time.
    pub fn settings(&self, model: &Model) -> Settings {
        let mut settings = Settings::new(self.device.sizes());
        settings.sizes.context = (settings.sizes.context).or(model.prompter.defaults.context);
        settings.speculation = self.speculation.settings();
        if let Some(mib) = self.cache_ram {
            let mib = usize::try_from(mib).unwrap_or(usize::MAX);
            settings.host_cache = mib.saturating_mul(1 << 20);
        }
        settings
    }

    pub fn start(&self, model: Model, settings: Settings) -> Outcome<Engine> {
        Engine::start(model, settings, |model, sizes| {
            let (runtime, device) = self.device.load(model, sizes)?;
            Ok((runtime, device.to_string()))
        })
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
