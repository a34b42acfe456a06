//! The commands that start with a slash.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use kiln_base::{Error, Result, quoted};
use kiln_text::{Ending, sample};
use serde_json::{Value, json};

use super::{Chat, Session};
use crate::cli::output::harmless;
use crate::cli::reply::{self, dim};

const HELP: &str = r#"/system [TEXT]     Show or set the system message; /system "" removes it
/set [NAME VALUE]  Show or change a setting, such as temp, top_p, seed, max_tokens or think
/retry             Answer the last message again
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
            ("retry" | "regen", "") => self.retry()?,
            ("clear", "") => {
                self.chat.messages.truncate(self.chat.system().iter().len());
                confirm("The conversation is cleared.");
            }
            ("save", file) if !file.is_empty() => {
                self.chat.save(&path(file))?;
                confirm(&format!("Saved as {}.", path(file).display()));
            }
            ("load", file) if !file.is_empty() => {
                self.adopt(Chat::load(&path(file))?);
                self.recap();
            }
            ("stats", "") => self.show_stats(),
            ("save" | "load", _) => return fault(format!("give a file, as in /{name} chat.json")),
            ("exit" | "quit" | "bye" | "retry" | "regen" | "clear" | "stats", _) => {
                return fault(format!("/{name} takes nothing after it"));
            }
            _ => return fault(format!("there is no command /{name}; /help lists them")),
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
            note!(
                "{mark}{}",
                harmless(&message.content, io::stderr().is_terminal())
            );
        }
    }
}

fn confirm(text: &str) {
    note!("{}", dim(text));
}

fn fault(text: String) -> Result<()> {
    Err(Error::Input(text))
}

fn unquote(text: &str) -> &str {
    let inner = |quote: char| {
        let inner = text.strip_prefix(quote)?.strip_suffix(quote)?;
        (!inner.contains(quote)).then_some(inner)
    };
    inner('"').or_else(|| inner('\'')).unwrap_or(text)
}

/// Reads a path as a shell would: without its quotes, and with `~/` expanded.
fn path(typed: &str) -> PathBuf {
    let typed = unquote(typed);
    match (typed.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => typed.into(),
    }
}
