//! Shows a reply as it arrives: the answer on stdout, and the reasoning, dimmed, on stderr.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use kiln_base::Result;
use kiln_engine::{Finish, Reason};
use kiln_text::Event;

use super::output::{self, harmless};

#[derive(Default)]
pub struct Printer {
    is_reasoning: bool,
    /// Whether the last line on stdout has not been ended.
    pub is_mid_line: bool,
}

impl Printer {
    /// Prints a part of the reply, and returns whether anyone is still reading.
    pub fn show(&mut self, part: &Event) -> Result<bool> {
        match part {
            Event::Reasoning(text) => {
                self.is_reasoning = true;
                let text = harmless(text, io::stderr().is_terminal());
                let _ = write!(io::stderr(), "{}", dim(&text));
                Ok(true)
            }
            Event::Text(text) if !text.is_empty() => {
                self.end_reasoning();
                self.is_mid_line = !text.ends_with('\n');
                output::stream(text)
            }
            _ => Ok(true),
        }
    }

    pub fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.is_reasoning) {
            note!("\n");
        }
    }
}

/// Dims a text for stderr, if that is a terminal that allows colour.
pub fn dim(text: &str) -> Cow<'_, str> {
    // On Windows, asking also turns on the console's escape sequences.
    match console::colors_enabled_stderr() {
        true => format!("\x1b[2m{text}\x1b[0m").into(),
        false => text.into(),
    }
}

/// What the user has to know about how a reply ended.
pub fn warnings(finish: &Finish, context: usize) -> Vec<String> {
    let mut lines = Vec::new();
    if finish.reason == Reason::ContextFull {
        lines.push(format!(
            "The context of {context} tokens is full, so the text is cut short; raise -c, or use \
             --context-shift."
        ));
    }
    if let dropped @ 1.. = finish.usage.dropped {
        lines.push(format!(
            "The context of {context} tokens was full, so the model forgot {dropped} earlier ones."
        ));
    }
    if !finish.conforms && finish.reason != Reason::Cancelled {
        let remedy = match finish.reason {
            Reason::Limit => "; raise -n",
            Reason::StopString(_) => "; leave out --stop",
            _ => "",
        };
        lines.push(format!(
            "The text was cut off, and does not match its format{remedy}."
        ));
    }
    lines
}

pub fn speeds(Finish { usage, timings, .. }: &Finish) -> Vec<String> {
    let speed = |tokens: usize, time: Duration| {
        let rate = tokens as f64 / time.as_secs_f64().max(1e-9);
        format!("{tokens} tokens, {rate:.1} tokens/s")
    };
    let mut prefill = format!(
        "prefill: {}",
        speed(usage.prompt - usage.cached, timings.prefill)
    );
    if usage.cached > 0 {
        prefill += &format!(", after {} from the cache", usage.cached);
    }
    // The prompt's last step gave the first token.
    let decode = speed(usage.generated.saturating_sub(1), timings.decode);
    let mut lines = vec![prefill, format!("decode: {decode}")];
    if usage.drafted > 0 {
        lines.push(format!(
            "draft: {} of {} tokens accepted",
            usage.accepted, usage.drafted
        ));
    }
    lines
}
