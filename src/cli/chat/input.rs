//! What the user types: from a line editor, or from a pipe.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kiln_base::{Error, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::cli::reply::dim;

const QUOTES: &str = r#"""""#;
const HISTORY_LINES: usize = 1000;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(Debug, PartialEq)]
pub enum Line {
    Message(String),
    /// A command's name without the slash, and the rest of the line.
    Command(String, String),
    End,
}

pub struct LineReader {
    editor: DefaultEditor,
    history: Option<PathBuf>,
    is_terminal: bool,
}

impl LineReader {
    pub fn open(keeps_history: bool) -> Result<Self> {
        let is_terminal = io::stdin().is_terminal();
        let config = Config::builder().max_history_size(HISTORY_LINES);
        // With stdout in a file, what is typed still shows on the terminal.
        let config = config.map_err(unreadable)?.behavior(match is_terminal {
            true => Behavior::PreferTerm,
            false => Behavior::Stdio,
        });
        let mut editor = DefaultEditor::with_config(config.build()).map_err(unreadable)?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let history = (keeps_history && is_terminal)
            .then(kiln_store::chat_history)
            .flatten();
        // A chat works without its history and without a Ctrl-C handler, so failures here are
        // ignored.
        if let Some(path) = &history {
            let _ = editor.load_history(path);
        }
        if is_terminal {
            let _ = ctrlc::set_handler(|| INTERRUPTED.store(true, Relaxed));
        }
        Ok(Self {
            editor,
            history,
            is_terminal,
        })
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// Whether Ctrl-C was pressed since the last line was read.
    pub fn was_interrupted(&self) -> bool {
        INTERRUPTED.load(Relaxed)
    }

    pub fn read(&mut self) -> Result<Line> {
        let mut typed = String::new();
        loop {
            let line = match self.line(if typed.is_empty() { "> " } else { ". " }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => {
                    note!("{}", dim("Ctrl-D or /exit leaves."));
                    typed.clear();
                    continue;
                }
                Err(ReadlineError::Eof) if typed.is_empty() || self.is_terminal => {
                    return Ok(Line::End);
                }
                Err(ReadlineError::Eof) => return Ok(parse(&typed).unwrap_or(Line::End)),
                Err(error) => return Err(unreadable(error)),
            };
            typed += line.trim_start_matches('\u{FEFF}');
            if is_quote_open(&typed) {
                typed.push('\n');
            } else if typed.ends_with('\\') {
                typed.replace_range(typed.len() - 1.., "\n");
            } else if let Some(line) = parse(&typed) {
                self.remember(&typed);
                INTERRUPTED.store(false, Relaxed);
                return Ok(line);
            } else {
                typed.clear();
            }
        }
    }

    fn line(&mut self, prompt: &str) -> rustyline::Result<String> {
        self.editor
            .readline(if self.is_terminal { prompt } else { "" })
    }

    fn remember(&mut self, typed: &str) {
        let _ = self.editor.add_history_entry(typed);
        if let Some(path) = &self.history {
            let _ = self.editor.append_history(path);
        }
    }
}

fn unreadable(error: ReadlineError) -> Error {
    match error {
        ReadlineError::Io(error) if error.kind() != io::ErrorKind::InvalidData => {
            Error::io("read", Path::new("the input"))(error)
        }
        error => Error::Input(format!("cannot read the input: {error}; give it as UTF-8")),
    }
}

/// A command's name and the rest. A path such as `/etc/hosts` is no command.
fn split_command(typed: &str) -> Option<(&str, &str)> {
    let rest = typed.strip_prefix('/')?;
    let (name, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphabetic() || c == '?');
    is_name.then_some((name, rest.trim()))
}

fn is_quote_open(typed: &str) -> bool {
    let text = split_command(typed).map_or(typed.trim(), |(_, rest)| rest);
    (text.strip_prefix(QUOTES)).is_some_and(|rest| !rest.contains(QUOTES))
}

/// Parses what was typed. Returns `None` for a blank line.
fn parse(typed: &str) -> Option<Line> {
    let unquoted = |text: &str| {
        let inner = (text.trim().strip_prefix(QUOTES)).and_then(|it| it.strip_suffix(QUOTES));
        inner.unwrap_or(text).trim_matches('\n').to_owned()
    };
    match split_command(typed) {
        Some((name, rest)) => Some(Line::Command(name.into(), unquoted(rest))),
        None => Some(unquoted(typed))
            .filter(|it| !it.trim().is_empty())
            .map(Line::Message),
    }
}

#[test]
fn a_line_is_a_command_only_if_it_starts_with_a_slash_and_a_word() {
    let message = |text: &str| Some(Line::Message(text.into()));
    assert_eq!(parse("/etc/hosts is what?"), message("/etc/hosts is what?"));
    assert_eq!(parse("\"\"\"\n/clear\n  b\n\"\"\""), message("/clear\n  b"));
    assert_eq!(parse(" "), None);
    let command = Line::Command("system".into(), "a\nb".into());
    assert_eq!(parse("/system \"\"\"a\nb\"\"\""), Some(command));
    assert!(is_quote_open("/system \"\"\"a") && !is_quote_open("\"\"\"a\"\"\" is a docstring"));
}
