//! `kiln chat`

mod commands;
mod input;
mod paths;
mod saved;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use kiln_base::media::Media;
use kiln_base::{Error, Result};
use kiln_engine::{Engine, Event, Finish, Prompt, Reason, Refusal, Request, Stream};
use kiln_text::sample::Seed;
use kiln_text::{Conversation, Ending, Message};

use super::engine_args::{EngineArgs, announce};
use super::media_args::MediaArgs;
use super::options::ModelArg;
use super::prompt::PromptArgs;
use super::prompt_cache::PromptCacheArgs;
use super::reply::{self, Printer, dim};
use super::{Outcome, output};
use input::{Line, LineReader};
use saved::Chat;

/// How often Ctrl-C is checked for while a reply is generated.
const POLL: Duration = Duration::from_millis(50);
/// A prefill that takes longer than this shows its progress.
const PROGRESS_DELAY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct ChatCommand {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    first: PromptArgs,
    /// Go on with a conversation that /save wrote
    #[arg(long, value_name = "FILE")]
    load: Option<PathBuf>,
    /// Neither read nor write the file of earlier input lines
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    cache: PromptCacheArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

struct Session {
    engine: Engine,
    input: LineReader,
    chat: Chat,
    /// The pictures and sounds for the next message.
    attached: Vec<Media>,
    /// The system message from the flags or the model, for a conversation that has none.
    system: Option<String>,
    last: Option<Finish>,
    /// How many times the last reply has been retried.
    retries: u64,
    /// Whether the user has left, or nobody reads the output.
    is_over: bool,
}

impl ChatCommand {
    pub fn run(mut self) -> Outcome {
        let first = self.first.take_optional(&mut self.model)?;
        let first = first.map(|prompt| prompt.read()).transpose()?;
        let loaded = self.load.as_deref().map(Chat::load).transpose()?;
        let files = self.media.read()?;
        let mut pending = self.engine.open(&self.model)?;
        pending.model.compiled = pending.model.compiled.generative()?;
        let prompter = &mut pending.model.prompter;
        for file in &files {
            prompter.media.tower(file.kind)?;
        }
        let is_assumed = match &prompter.template {
            Err(fault) if fault.cause() == Some(&kiln_base::Cause::NoChatTemplate) => {
                let fault = fault.explain(super::remedy::with_flags);
                return Err(
                    Error::Input(format!("{fault}, or continue a text with `kiln run`")).into(),
                );
            }
            Err(fault) => return Err(fault.clone().into()),
            Ok(template) => template.is_assumed(),
        };
        // The system message moves into the conversation, where /system can change it.
        let system = prompter.defaults.system.take();
        let engine = pending.start(&super::progress::Bars::default())?;
        let file = self.cache.restore(&engine)?;
        announce(&engine);
        if is_assumed {
            note!("The model has no chat template, so it gets its family's.");
        }

        let mut session = Session {
            engine,
            input: LineReader::open(!self.no_history)?,
            chat: Chat::default(),
            attached: Vec::new(),
            system,
            last: None,
            retries: 0,
            is_over: false,
        };
        session.adopt(loaded.unwrap_or_default());
        if session.input.is_terminal() {
            note!(
                "{}\n",
                dim("Type a message. /help lists the commands; Ctrl-D leaves.")
            );
            session.recap();
        }
        session.attach(files)?;
        session.converse(first)?;
        session.mention_unsent("sent");
        if let Some(file) = file
            && let Ok(tokens) = session.engine.encode(&session.prompt(Ending::Closed))
        {
            file.save(&session.engine, tokens)?;
        }
        Ok(())
    }
}

impl Session {
    fn adopt(&mut self, chat: Chat) {
        self.chat = chat;
        if let (Some(system), None) = (&self.system, self.chat.system()) {
            self.chat.set_system(system);
        }
    }

    fn converse(&mut self, first: Option<String>) -> Result<()> {
        let mut next = first.map(Line::Message);
        while !self.is_over {
            let line = next.take().map_or_else(|| self.input.read(), Ok)?;
            let outcome = match line {
                Line::Message(text) => self.say(text),
                Line::Command(name, argument) => self.obey(&name, &argument),
                Line::End => break,
            };
            // Someone at a terminal can try something else, and save the conversation. A script
            // must not go on as if all were well.
            match outcome {
                Err(error) if self.input.is_terminal() => {
                    note!(
                        "error: {}",
                        error
                            .explain(super::remedy::with_flags)
                            .replace(char::is_control, " ")
                    );
                }
                outcome => outcome?,
            }
            if self.input.is_terminal() && !self.is_over {
                note!("");
            }
        }
        Ok(())
    }

    fn say(&mut self, text: String) -> Result<()> {
        self.retries = 0;
        let mut message = Message::new("user", text);
        (self.attached.iter()).for_each(|file| message.attach(file.clone()));
        self.chat.messages.push(message);
        self.answer()
            .inspect_err(|_| drop(self.chat.messages.pop()))?;
        self.attached.clear();
        Ok(())
    }

    fn prompt(&self, ending: Ending) -> Prompt {
        let (system, turns) = self.chat.messages.split_at(self.chat.system().iter().len());
        Prompt::Chat(Conversation {
            messages: [system, &self.engine.defaults().messages, turns].concat(),
            is_complete: true,
            arguments: self.chat.template_arguments.clone(),
            ending,
            ..Conversation::default()
        })
    }

    /// Adds the assistant's turn, unless it fails.
    fn answer(&mut self) -> Result<()> {
        let mut sampling = self
            .chat
            .sampling
            .clone()
            .or(&self.engine.defaults().sampling);
        if let Some(Seed(seed @ 0..)) = &mut sampling.seed {
            *seed = (*seed as u64).wrapping_add(self.retries).into();
        }
        let request = Request {
            prompt: self.prompt(Ending::Reply),
            sampling,
            max_tokens: self.chat.max_tokens,
            ..Request::default()
        };
        let stream = self
            .engine
            .stream(request)
            .map_err(|refusal| match refusal {
                Refusal::Overflow { prompt, pictures: pictures @ 1.., context, .. } => Error::Input(format!(
                    "the conversation would have {prompt} tokens, and the context holds {context} (pictures \
                     take {pictures}); /save it and start with a lower --image-max-tokens or a larger -c"
                )),
                Refusal::Overflow { prompt, context, .. } => Error::Input(format!(
                    "the conversation would have {prompt} tokens, and the context holds {context}; \
                 /clear it, or /save it and start with a larger -c or with --context-shift"
                )),
                refusal => refusal.into(),
            })?;
        let (mut printer, mut message) = (Printer::default(), Message::new("assistant", ""));
        let finish = self.show(&stream, &mut printer, &mut message);
        printer.end_reasoning();
        self.is_over |= printer.is_mid_line && !output::stream("\n")?;
        let finish = finish?;

        if finish.reason == Reason::Cancelled && !self.is_over {
            note!("{}", dim("Stopped."));
        } else if finish.reason == Reason::Limit && finish.conforms {
            note!(
                "{}",
                dim("The reply reached its limit; /set max_tokens changes that.")
            );
        }
        for warning in reply::warnings(&finish, self.engine.info().context) {
            note!("{}", dim(&warning));
        }
        self.chat.messages.push(message);
        self.last = Some(finish);
        Ok(())
    }

    fn show(
        &mut self,
        stream: &Stream,
        printer: &mut Printer,
        message: &mut Message,
    ) -> Result<Finish> {
        let (started, mut progress) = (Instant::now(), PrefillIndicator::default());
        loop {
            if self.input.was_interrupted() || self.is_over {
                stream.ticket.cancel();
            }
            match stream.events.recv_timeout(POLL) {
                Ok(Event::Prefill { done, total, .. }) if started.elapsed() > PROGRESS_DELAY => {
                    progress.show(&format!("Reading: {done} of {total} tokens"));
                }
                Ok(Event::Output { parts, .. }) => {
                    progress.clear();
                    for part in &parts {
                        message.absorb(part);
                        self.is_over |= !printer.show(part)?;
                    }
                }
                Ok(Event::Finished { finish, .. }) => return Ok(finish),
                Ok(Event::Failed(error)) => return Err(error),
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => unreachable!("a request has a last event"),
            }
        }
    }
}

/// A line on the terminal that goes away again.
#[derive(Default)]
struct PrefillIndicator {
    width: usize,
}

impl PrefillIndicator {
    fn show(&mut self, text: &str) {
        if io::stderr().is_terminal() {
            self.width = text.len();
            let _ = write!(io::stderr(), "\r{}", dim(text));
        }
    }

    fn clear(&mut self) {
        if let width @ 1.. = std::mem::take(&mut self.width) {
            // The terminal may have echoed a Ctrl-C after it.
            let _ = write!(io::stderr(), "\r{:width$}  \r", "");
        }
    }
}

impl Drop for PrefillIndicator {
    fn drop(&mut self) {
        self.clear();
    }
}
