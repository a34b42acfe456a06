//! `kiln run`

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use super::options::{DeviceArgs, ModelArg, TokenizerArgs};
use super::prompt::{self, Prompt, PromptArgs};
use super::sampling_args::SamplingArgs;
use super::{Outcome, output};
use crate::engine::{self, Request, Stop};
use crate::error::Error;
use crate::gguf::Metadata;
use crate::sample::Sampler;
use crate::text::{self, ChatTemplate, Conversation, EncodeOptions, Message, Tokenizer};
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

impl Args {
    pub fn run(mut self) -> Outcome {
        let (text, presets) = (self.prompt_text()?, self.model.presets()?);
        if text.is_empty() && !self.raw {
            return Err(Error::Input("the prompt is empty; give some text".into()).into());
        }
        let settings = self.sampling.settings()?.or(&presets.sampling());
        self.predict = self.predict.or(presets.num_predict);
        self.device.ctx_size = self.device.ctx_size.or(presets.num_ctx);
        self.system_prompt = self.system_prompt.or(presets.system.filter(|_| !self.raw));
        let model = self.model.compile(!self.device.no_fuse)?.generative()?;
        let tokenizer = Arc::new(self.tokenizer.load(&model.metadata)?);
        let sampler = Sampler::new(&settings, &tokenizer, None)?;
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
        let (mut written, stops) = (Ok(true), [&presets.stop[..], &self.sampling.stop].concat());
        let outcome = engine::generate(&mut runtime, &tokenizer, &request, &stops, |piece| {
            if let Ok(true) = written {
                written = output::stream(piece);
            }
            if matches!(written, Ok(true)) {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        if !(written? && output::stream("\n")?) {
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
        tokenizer: &Arc<Tokenizer>,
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
                template
                    .prepare(
                        tokenizer,
                        &Conversation {
                            messages,
                            ..Conversation::default()
                        },
                    )?
                    .tokens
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
