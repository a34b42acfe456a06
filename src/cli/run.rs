//! `kiln run`

use std::path::PathBuf;

use kiln_base::media::Media;
use kiln_base::{Error, Result};
use kiln_engine::{Engine, Event, Finish, Prompt, Prompter, Request, Stream};
use kiln_text::sample::Probabilities;
use kiln_text::{ChatTemplate, Content, Conversation, Message, Part, Tokenizer, Tool, ToolChoice};
use serde_json::{Value, json};

use super::engine_args::{EngineArgs, announce};
use super::media_args::MediaArgs;
use super::options::ModelArg;
use super::prompt::{self, PromptArgs};
use super::prompt_cache::PromptCacheArgs;
use super::reply::{self, Printer};
use super::{Outcome, output};
use crate::load;

#[derive(clap::Args)]
pub struct RunCommand {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    prompt: PromptArgs,
    /// Continue the text as it is, without the chat template
    #[arg(long, alias = "no-conversation")]
    #[arg(conflicts_with_all = ["system_prompt", "system_prompt_file", "tools"])]
    raw: bool,
    /// A JSON array of tools in OpenAI's form; each call is printed as a line of JSON
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    /// auto, required, or the name of the tool to call
    #[arg(long, value_name = "CHOICE", requires = "tools")]
    tool_choice: Option<String>,
    /// Print a line of JSON for each token, with its log-probability and the N likeliest
    #[arg(long, alias = "logprobs", value_name = "N")]
    n_probs: Option<usize>,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    cache: PromptCacheArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

impl RunCommand {
    pub fn run(mut self) -> Outcome {
        let media = self.media.read()?;
        let text = match media.is_empty() {
            true => self.prompt.take_or_piped(&mut self.model)?,
            false => self
                .prompt
                .take_if_any(&mut self.model)?
                .unwrap_or_default(),
        };
        if text.is_empty() && media.is_empty() && !self.raw {
            return Err(Error::Input("the prompt is empty; give some text".into()).into());
        }
        if self.raw {
            self.engine.template.ignore();
        }
        let mut options = self.engine.options(self.model.source()?)?;
        options.model.media.is_needed = Some(!media.is_empty());
        let mut pending = load::open(options, &super::progress::Bars::default())?;
        pending.model.compiled = pending.model.compiled.generative()?;
        let prompter = &mut pending.model.prompter;
        prompter.defaults.sampling.n_probs = self.n_probs;
        let prompt = self.prompt(text, media, prompter)?;
        let is_continued = !self.raw && !matches!(prompt, Prompt::Chat(_));
        let mut tokens = prompter.encode(&prompt).map_err(Error::from)?;
        let max_tokens = prompter.defaults.max_tokens;
        pending.settings.sizes.longest = max_tokens.map(|count| tokens.len().saturating_add(count));
        let engine = pending.start(&super::progress::Bars::default())?;
        let file = self.cache.restore(&engine)?;
        let request = Request {
            prompt,
            no_cache: !self.cache.is_given() && self.engine.cache_dir.is_none(),
            ..Request::default()
        };
        let stream = engine.stream(request).map_err(Error::from)?;
        announce(&engine);
        if is_continued {
            note!("The model has no chat template, so the text is continued as it is.");
        }
        let (has_mentioned_stdin, mut generated) = (prompt::mention_unread_stdin(), Vec::new());
        let finish = show(&engine, stream, &mut generated)?;
        // A slow program at the other end of the pipe may have written only by now.
        let _ = has_mentioned_stdin || prompt::mention_unread_stdin();

        if let Some(file) = file {
            if self.cache.prompt_cache_all {
                tokens.extend(generated);
            } else {
                // The last token is left out, since a run of the same prompt computes it again for
                // its logits.
                tokens.pop();
            }
            file.save(&engine, tokens)?;
        }
        if let Some(finish) = finish {
            let warnings = reply::warnings(&finish, engine.info().context);
            note!("{}", [warnings, reply::speeds(&finish)].concat().join("\n"));
        }
        Ok(())
    }

    fn prompt(&self, text: String, media: Vec<Media>, prompter: &Prompter) -> Result<Prompt> {
        let plain = |text: String, media: Vec<Media>| match media.is_empty() {
            true => Ok(Prompt::Text(text)),
            false => Part::list(&text, media).map(Prompt::Parts),
        };
        let is_missing = |fault: &Error| fault.cause() == Some(&kiln_base::Cause::NoChatTemplate);
        let defaults = &prompter.defaults;
        let wants_chat =
            defaults.system.is_some() || !defaults.messages.is_empty() || self.tools.is_some();
        match &prompter.template {
            _ if self.raw => plain(text, media),
            Err(fault) if !is_missing(fault) || self.tools.is_some() => Err(fault.clone()),
            Err(_) if wants_chat => Err(Error::Input(
                "the model has no chat template; use --raw, with the system message in the prompt"
                    .into(),
            )),
            // Its family's format would only confuse a base model.
            template if !wants_chat && template.as_ref().map_or(true, ChatTemplate::is_assumed) => {
                plain(text, media)
            }
            _ => Ok(Prompt::Chat(Conversation {
                messages: vec![user_turn(text, media)?],
                tools: self.tools()?,
                tool_choice: match self.tool_choice.as_deref() {
                    None | Some("auto") => ToolChoice::Auto,
                    Some("none") => ToolChoice::None,
                    Some("required") => ToolChoice::Required,
                    Some(name) => ToolChoice::Named(name.into()),
                },
                ..Conversation::default()
            })),
        }
    }

    fn tools(&self) -> Result<Vec<Tool>> {
        let Some(path) = &self.tools else {
            return Ok(Vec::new());
        };
        serde_json::from_str(&prompt::read(path)?).map_err(|fault| {
            let path = path.display();
            Error::Input(format!(
                "{path}: {fault}; give a JSON array of tools in OpenAI's form"
            ))
        })
    }
}

fn user_turn(text: String, media: Vec<Media>) -> Result<Message> {
    if media.is_empty() {
        return Ok(Message::new("user", text));
    }
    let content = Part::list(&text, media)?
        .into_iter()
        .map(|part| match part {
            Part::Markup(text) | Part::Text(text) => Content::from(text),
            Part::Media(media) => media.into(),
        });
    Ok(Content::from_iter(content).into_message("user"))
}

/// Prints the reply, and adds its tokens to `generated`. Returns `None` if the reader went away.
fn show(engine: &Engine, stream: Stream, generated: &mut Vec<u32>) -> Result<Option<Finish>> {
    let wants_logprobs = engine.defaults().sampling.n_probs.is_some();
    let (mut printer, mut message) = (Printer::default(), Message::new("assistant", ""));
    for event in stream {
        let mut is_read = true;
        match event {
            Event::Output {
                parts,
                tokens,
                logprobs,
                ..
            } => {
                for (&token, probabilities) in tokens.iter().zip(&logprobs) {
                    let line = describe(engine.tokenizer(), token, probabilities);
                    is_read &= output::stream(&format!("{line}\n"))?;
                }
                for part in parts.iter().filter(|_| !wants_logprobs) {
                    message.absorb(part);
                    is_read &= printer.show(part)?;
                }
                generated.extend(tokens);
            }
            Event::Finished { finish, .. } => {
                printer.end_reasoning();
                let is_text = !wants_logprobs && message.tool_calls.is_empty();
                let mut rest = String::from(if is_text || printer.is_mid_line {
                    "\n"
                } else {
                    ""
                });
                for call in &message.tool_calls {
                    let arguments = serde_json::from_str(&call.arguments);
                    let arguments = arguments.unwrap_or(Value::from(call.arguments.as_str()));
                    rest += &format!("{}\n", json!({"name": call.name, "arguments": arguments}));
                }
                return Ok(output::stream(&rest)?.then_some(finish));
            }
            Event::Failed(error) => return Err(error),
            Event::Queued { .. } | Event::Prefill { .. } | Event::Scored { .. } => {}
        }
        if !is_read {
            break;
        }
    }
    Ok(None)
}

fn describe(tokenizer: &Tokenizer, token: u32, probabilities: &Probabilities) -> Value {
    let entry = |&(id, logprob): &(u32, f32)| {
        let text = String::from_utf8_lossy(&tokenizer.token_bytes(id)).into_owned();
        json!({"id": id, "token": text, "logprob": logprob})
    };
    let mut line = entry(&(token, probabilities.logprob));
    line["top_logprobs"] = probabilities.top.iter().map(entry).collect();
    line
}
