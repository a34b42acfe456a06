//! Checks every `.jinja` chat template in a folder, or those whose names contain one of some words:
//!
//! ```sh
//! cargo run --release -p kiln-text --features fixtures --example check_templates -- DIR [WORD...]
//! ```
//!
//! `--replies`, `--orders` and `--long` choose among the checks.

mod messages;
mod replies;

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use kiln_text::ChatTemplate;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A check returns a note on what it has done.
type Check = fn(&ChatTemplate) -> Result<String>;

const CHECKS: [(&str, Check); 3] = [
    ("--replies", replies::check),
    ("--orders", messages::check_orders),
    ("--long", messages::check_long),
];

fn main() -> Result<ExitCode> {
    let (flags, arguments): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|it| it.starts_with("--"));
    let folder = arguments.first().ok_or("give a folder of .jinja files")?;
    if let Some(flag) = flags
        .iter()
        .find(|flag| CHECKS.iter().all(|(name, _)| name != flag))
    {
        return Err(format!("{flag} is not a check; use --replies, --orders or --long").into());
    }
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let (path, name) = entry.map(|it| (it.path(), it.file_name()))?;
        let (name, words) = (name.to_string_lossy(), &arguments[1..]);
        let is_chosen = words.is_empty() || words.iter().any(|word| name.contains(word));
        if is_chosen && path.extension().is_some_and(|it| it == "jinja") {
            paths.push(path);
        }
    }
    paths.sort();

    let (mut passed, mut skipped, mut failed) = (0, 0, 0);
    for path in &paths {
        let name = path.file_stem().unwrap_or_default().display();
        let (count, verdict, note) = match check(path, &flags) {
            Ok(Outcome::Passed(note)) => (&mut passed, "ok  ", note),
            Ok(Outcome::NotForChat(note)) => (&mut skipped, "skip", note),
            Err(error) => (&mut failed, "FAIL", error.to_string()),
        };
        *count += 1;
        println!("{verdict} {name}: {note}");
    }
    println!("{passed} passed, {skipped} compile but render no chat, {failed} failed");
    Ok(ExitCode::from(u8::from(failed > 0 || paths.is_empty())))
}

enum Outcome {
    Passed(String),
    /// The template is for another task, such as speech.
    NotForChat(String),
}

fn check(path: &Path, flags: &[String]) -> Result<Outcome> {
    let template = ChatTemplate::new(&std::fs::read_to_string(path)?)?;
    if let Err(error) = messages::check_question(&template) {
        return Ok(Outcome::NotForChat(error.to_string()));
    }
    let mut notes = Vec::new();
    for (name, check) in CHECKS {
        if flags.is_empty() || flags.iter().any(|flag| flag == name) {
            let start = Instant::now();
            notes.push(format!("{} ({:.1?})", check(&template)?, start.elapsed()));
        }
    }
    Ok(Outcome::Passed(notes.join("; ")))
}
