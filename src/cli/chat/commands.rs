//! The commands that start with a slash.

use std::io::{self, IsTerminal};

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Error, Result, quoted};
use kiln_engine::{Prompt, media};
use kiln_text::{Ending, Part, sample};
use serde_json::{Value, json};

use super::paths::{self, path, unquote};
use super::{Chat, Session};
use crate::cli::output::harmless;
use crate::cli::reply::{self, dim};

const HELP: &str = r#"/system [TEXT]     Show or set the system message; /system "" removes it
/set [NAME VALUE]  Show or change a setting, such as temp, top_p, seed, max_tokens or think
/image FILE        Attach a picture to the next message; dropping a file here types its path
/audio FILE        The same for a sound
/retry             Answer the last message again
/undo              Take back the last file attached, or else the last message and its answer
/clear             Start over, with the same system message and settings
/save FILE         Save the conversation and its settings
/load FILE         Go on with a saved conversation
/stats             Show the last reply's speed, and how full the context is
/exit              Leave, as Ctrl-D does

Ctrl-C stops a reply. For several lines, paste them, press Alt-Enter, end a line
with \, or put """ before and after them."#;

/// How many messages are shown when a conversation is loaded.
const RECAP: usize = 2;

impl Session {
    pub(super) fn obey(&mut self, name: &str, argument: &str) -> Result<()> {
        match (name, argument) {
            ("help" | "?", _) => note!("{HELP}"),
            ("exit" | "quit" | "bye", "") => self.is_over = true,
            ("system", "") => match self.chat.system() {
                Some(text) => note!("{}", harmless(text, io::stderr().is_terminal())),
                None => note!("There is no system message; /system TEXT sets one."),
            },
            ("system", text) => {
                self.chat.set_system(unquote(text));
                confirm("The system message is changed.");
            }
            ("set", "") => self.show_settings(),
            ("set", setting) => self.set(setting)?,
            ("image" | "audio", "") => return fault(format!("give a file, as in /{name} FILE")),
            ("image" | "audio", files) => {
                let files = paths::existing(files).into_iter();
                self.attach(files.map(|it| media::read(&it)).collect::<Result<_>>()?)?;
            }
            ("retry" | "regen", "") => self.retry()?,
            ("undo", "") => self.undo()?,
            ("clear", "") => {
                self.chat.messages.truncate(self.chat.system().iter().len());
                self.attached.clear();
                confirm("The conversation is cleared.");
            }
            ("save", file) if !file.is_empty() => {
                self.chat.save(&path(file))?;
                confirm(&format!("Saved as {}.", path(file).display()));
                self.mention_unsent("saved");
            }
            ("load", file) if !file.is_empty() => {
                self.adopt(Chat::load(&path(file))?);
                self.recap();
            }
            ("stats", "") => self.show_stats(),
            ("save" | "load", _) => return fault(format!("give a file, as in /{name} chat.json")),
            ("exit" | "quit" | "bye" | "retry" | "regen" | "undo" | "clear" | "stats", _) => {
                return fault(format!("/{name} takes nothing after it"));
            }
            _ => return fault(format!("there is no command /{name}; /help lists them")),
        }
        Ok(())
    }

    /// Keeps files for the next message. They are decoded now, so that a bad one does not cost the
    /// user that message.
    pub(super) fn attach(&mut self, files: Vec<Media>) -> Result<()> {
        let parts = self.attached.iter().chain(&files).cloned().map(Part::Media);
        if !files.is_empty() {
            self.engine.encode(&Prompt::Parts(parts.collect()))?;
        }
        for file in files {
            confirm(&format!("{} goes with the next message.", label(&file)));
            self.attached.push(file);
        }
        Ok(())
    }

    pub(super) fn mention_unsent(&self, undone: &str) {
        for file in &self.attached {
            note!(
                "{} is not {undone}, as no message came after it.",
                label(file)
            );
        }
    }

    fn undo(&mut self) -> Result<()> {
        let messages = &mut self.chat.messages;
        let question = messages.iter().rposition(|message| message.role == "user");
        match (self.attached.pop(), question) {
            (Some(file), _) => confirm(&format!("{} is taken back.", label(&file))),
            (None, Some(question)) => {
                messages.truncate(question);
                confirm("The last message is taken back.");
            }
            (None, None) => return fault("there is nothing to take back; type a message".into()),
        }
        Ok(())
    }

    fn retry(&mut self) -> Result<()> {
        let messages = &mut self.chat.messages;
        let Some(question) = messages.iter().rposition(|message| message.role == "user") else {
            return fault("there is nothing to answer yet; type a message".into());
        };
        let before = messages.split_off(question + 1);
        self.retries += 1;
        self.answer()
            .inspect_err(|_| self.chat.messages.extend(before))
    }

    fn set(&mut self, setting: &str) -> Result<()> {
        // Ollama says `/set parameter NAME VALUE`.
        let setting = setting.strip_prefix("parameter ").unwrap_or(setting).trim();
        let Some((name, value)) = setting.split_once([' ', '=']) else {
            return fault("give a name and a value, as in /set temp 0.5".into());
        };
        let (name, value) = (
            name.trim_start_matches('-'),
            value.trim_start_matches([' ', '=']),
        );
        match (name.replace('-', "_").as_str(), value) {
            ("max_tokens" | "n" | "n_predict" | "num_predict", count) => {
                let Ok(count @ (-1 | 1..)) = count.parse::<i64>() else {
                    return fault(format!(
                        "{name} cannot be {}; use 1 or more, or -1",
                        quoted(count)
                    ));
                };
                self.chat.max_tokens = Some(count.try_into().unwrap_or(usize::MAX));
            }
            ("think", "on" | "true" | "off" | "false") => {
                let is_on = matches!(value, "on" | "true");
                (self.chat.template_arguments).insert("enable_thinking".into(), is_on.into());
            }
            ("think", _) => return fault("use /set think on, or off".into()),
            _ => self.chat.sampling.set(name, value)?,
        }
        confirm(&format!("{name} is now {value}."));
        Ok(())
    }

    fn show_settings(&self) {
        let (chat, defaults) = (&self.chat, self.engine.defaults());
        let sampling = chat.sampling.clone().or(&defaults.sampling);
        // The settings go through text, which keeps the short form of an f32.
        let text = serde_json::to_string(&sampling.or(&sample::Settings::defaults()));
        let mut all: serde_json::Map<_, _> =
            (text.and_then(|text| serde_json::from_str(&text))).unwrap_or_default();
        let limit = chat
            .max_tokens
            .or(defaults.max_tokens)
            .filter(|&it| it < usize::MAX);
        all.insert("max_tokens".into(), limit.map_or(json!(-1), Value::from));
        let arguments = [&chat.template_arguments, &defaults.arguments];
        let think = arguments.iter().find_map(|it| it.get("enable_thinking"));
        all.extend(think.map(|think| ("think".into(), think.clone())));
        all.iter()
            .for_each(|(name, value)| note!("{name:22} {value}"));
    }

    fn show_stats(&self) {
        for line in self.last.iter().flat_map(reply::speeds) {
            note!("{line}");
        }
        let tokens = self.engine.encode(&self.prompt(Ending::Closed));
        let used = tokens.map_or(0, |tokens| tokens.len());
        match self.engine.info().context {
            context if used <= context => note!("context: {used} of {context} tokens"),
            context => note!("context: {context} tokens, too few for the conversation's {used}"),
        }
    }

    /// Reminds the user where a conversation stopped.
    pub(super) fn recap(&self) {
        let said = &self.chat.messages[self.chat.system().iter().len()..];
        if said.is_empty() {
            return;
        }
        confirm(&format!(
            "The conversation has {} messages, and ends:",
            said.len()
        ));
        for message in &said[said.len().saturating_sub(RECAP)..] {
            let mark = if message.role == "user" { "> " } else { "" };
            let text = message
                .parts(Part::Text)
                .into_iter()
                .map(|part| match part {
                    Part::Text(text) | Part::Markup(text) => text,
                    Part::Media(media) => format!("[{}] ", media.kind.name()),
                });
            let text = String::from_iter(text);
            note!("{mark}{}", harmless(&text, io::stderr().is_terminal()));
        }
    }
}

fn label(file: &Media) -> String {
    let name = file.name.as_deref().unwrap_or_default();
    match file.kind {
        MediaKind::Image => format!("The picture {name}"),
        MediaKind::Audio => format!("The sound {name}"),
    }
}

fn confirm(text: &str) {
    note!("{}", dim(text));
}

fn fault(text: String) -> Result<()> {
    Err(Error::Input(text))
}
