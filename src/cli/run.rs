//! `kiln run`

use std::ops::ControlFlow;
use std::path::Path;

use super::options::{DeviceArgs, ModelArg, TokenizerArgs};
use super::prompt::{self, Prompt, PromptArgs};
use super::{Failure, Outcome, output};
use crate::engine::{self, Request, Stop};
use crate::error::Error;
use crate::gguf::Metadata;
use crate::sample::{Sampler, SamplerOptions};
use crate::store::Presets;
use crate::text::{self, ChatTemplate, EncodeOptions, Message, StopStrings, Tokenizer};
use crate::{files, models};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    prompt: PromptArgs,
    /// A system message before the prompt (also -sys)
    #[arg(
        long,
        alias = "system",
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "raw"
    )]
    system_prompt: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long, alias = "no-conversation")]
    raw: bool,
    /// The most tokens to generate [default: to the end of the turn or of the context]
    #[arg(
        short = 'n',
        long,
        alias = "n-predict",
        value_name = "N",
        allow_negative_numbers = true
    )]
    predict: Option<i64>,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
struct SamplingArgs {
    /// 0 always takes the likeliest token [default: 0.8]
    #[arg(long, alias = "temperature", value_name = "T")]
    temp: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "K")]
    top_k: Option<i64>,
    /// Keep the likeliest tokens whose probabilities add up to P [default: 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens at least P times as likely as the likeliest [default: 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// The same seed gives the same text [default: -1, which is random]
    #[arg(short, long)]
    seed: Option<i128>,
}

impl SamplingArgs {
    fn sampler(&self, presets: &Presets) -> Outcome<Sampler> {
        let usual = SamplerOptions::default();
        let seed = match self.seed.or(presets.seed.map(i128::from)) {
            None | Some(-1) => Ok(usual.seed),
            Some(seed) => seed.try_into(),
        };
        let top_k = self
            .top_k
            .or(presets.top_k)
            .map(|count| count.try_into().unwrap_or(0));
        let options = SamplerOptions {
            temperature: (self.temp.or(presets.temperature)).unwrap_or(usual.temperature),
            top_k: top_k.unwrap_or(usual.top_k),
            top_p: self.top_p.or(presets.top_p).unwrap_or(usual.top_p),
            min_p: self.min_p.or(presets.min_p).unwrap_or(usual.min_p),
            seed: seed
                .map_err(|_| Failure::Usage("use a seed from 0 to 2^64 - 1, or -1".into()))?,
        };
        Sampler::new(options).map_err(|error| Failure::Usage(error.to_string()))
    }
}

impl Args {
    pub fn run(mut self) -> Outcome {
        let (text, presets) = (self.prompt_text()?, self.model.presets()?);
        if text.is_empty() && !self.raw {
            return Err(Error::Input("the prompt is empty; give some text".into()).into());
        }
        let sampler = self.sampling.sampler(&presets)?;
        self.predict = self.predict.or(presets.num_predict);
        self.device.ctx_size = self.device.ctx_size.or(presets.num_ctx);
        self.system_prompt = self.system_prompt.or(presets.system.filter(|_| !self.raw));
        let model = self.model.compile(!self.device.no_fuse)?.generative()?;
        let tokenizer = self.tokenizer.load(&model.metadata)?;
        let prompt = self.encode(text, &model.metadata, &tokenizer)?;
        let max_tokens = self.predict.and_then(|count| usize::try_from(count).ok());
        let mut sizes = self.device.sizes();
        sizes.longest = max_tokens.map(|count| prompt.len().saturating_add(count));
        let (mut runtime, device) = self.device.load(&model, &sizes)?;
        runtime.check(0, &prompt)?;

        let (context, trained) = (runtime.context(), models::trained_context(&model.metadata)?);
        note!("{device}, context {context}");
        if context > trained {
            note!(
                "warning: the model was trained for {trained} tokens, and may get worse past them"
            );
        }
        let request = Request {
            prompt: &prompt,
            sampler,
            max_tokens,
        };
        let (mut written, mut stops) = (Ok(true), StopStrings::new(&presets.stop));
        let outcome = engine::generate(&mut runtime, &tokenizer, &request, |piece| {
            if let Ok(true) = written {
                written = output::stream(&stops.push(piece));
            }
            if matches!(written, Ok(true)) && !stops.is_stopped() {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        if !(written? && output::stream(&(stops.finish() + "\n"))?) {
            return Ok(());
        }

        if outcome.stop == Stop::ContextFull {
            note!("The context of {context} tokens is full, so the text is cut short; raise -c.");
        }
        for (name, work) in [("prefill", outcome.prefill), ("decode", outcome.decode)] {
            note!(
                "{name}: {} tokens, {:.1} tokens/s",
                work.tokens,
                work.tokens_per_second()
            );
        }
        Ok(())
    }

    fn prompt_text(&mut self) -> Outcome<String> {
        match self.prompt.take(&mut self.model)? {
            Prompt::Text(text) => prompt::unicode(text),
            Prompt::File(path) => Ok(read_prompt(&path)?),
        }
    }

    fn encode(
        &self,
        text: String,
        metadata: &Metadata,
        tokenizer: &Tokenizer,
    ) -> Outcome<Vec<u32>> {
        let template = if self.raw {
            None
        } else {
            ChatTemplate::from_metadata(metadata)?
        };
        let system = self
            .system_prompt
            .as_ref()
            .filter(|text| !text.is_empty())
            .map(|text| Message::new("system", text));
        Ok(match (template, system) {
            (Some(template), system) => {
                let messages: Vec<_> = system
                    .into_iter()
                    .chain([Message::new("user", text)])
                    .collect();
                template.encode(tokenizer, &messages)?
            }
            (None, None) => {
                let options = EncodeOptions {
                    add_special: true,
                    parse_special: true,
                };
                tokenizer.encode(text.as_bytes(), options)?
            }
            (None, Some(_)) => {
                let fault = "the model has no chat template; use --raw, with the system message in the prompt";
                return Err(Error::Input(fault.into()).into());
            }
        })
    }
}

/// Like llama.cpp, this drops the newline that editors end a file with.
fn read_prompt(path: &Path) -> Result<String, Error> {
    let text = text::decode_user_file(&files::read_text(path)?)?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
