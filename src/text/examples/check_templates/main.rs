//! Checks every `.jinja` chat template in a folder, or those whose names contain one of some words:
//!
//! ```sh
//! cargo run --release -p kiln-text --features fixtures --example check_templates -- DIR [WORD...]
//! ```
//!
//! `--replies`, `--tags`, `--orders` and `--long` choose among the checks. `--skip WORD` only
//! compiles the templates whose names contain the word, such as those for speech.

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

const CHECKS: [(&str, Check); 4] = [
    ("--replies", replies::check),
    ("--tags", messages::check_tags),
    ("--orders", messages::check_orders),
    ("--long", messages::check_long),
];

fn main() -> Result<ExitCode> {
    let (mut flags, mut skips, mut arguments) = (Vec::new(), Vec::new(), Vec::new());
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        match &*word {
            "--skip" => skips.push(words.next().ok_or("give a word after --skip")?),
            _ if word.starts_with("--") => flags.push(word),
            _ => arguments.push(word),
        }
    }
    let folder = arguments.first().ok_or("give a folder of .jinja files")?;
    if let Some(flag) = flags
        .iter()
        .find(|flag| CHECKS.iter().all(|(name, _)| name != flag))
    {
        return Err(
            format!("{flag} is not a check; use --replies, --tags, --orders or --long").into(),
        );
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
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let is_skipped = skips.iter().any(|word| name.contains(word));
        let outcome = compile(path).and_then(|template| match is_skipped {
            true => Ok("it compiles".into()),
            false => check(&template, &flags),
        });
        let (count, verdict, note) = match outcome {
            Ok(note) if is_skipped => (&mut skipped, "skip", note),
            Ok(note) => (&mut passed, "ok  ", note),
            Err(error) => (&mut failed, "FAIL", error.to_string()),
        };
        *count += 1;
        println!("{verdict} {name}: {note}");
    }
    println!("{passed} passed, {skipped} only compiled, {failed} failed");
    Ok(ExitCode::from(u8::from(failed > 0 || paths.is_empty())))
}

fn compile(path: &Path) -> Result<ChatTemplate> {
    Ok(ChatTemplate::new(&std::fs::read_to_string(path)?)?)
}

fn check(template: &ChatTemplate, flags: &[String]) -> Result<String> {
    messages::check_question(template)?;
    let mut notes = Vec::new();
    for (name, check) in CHECKS {
        if flags.is_empty() || flags.iter().any(|flag| flag == name) {
            let start = Instant::now();
            notes.push(format!("{} ({:.1?})", check(template)?, start.elapsed()));
        }
    }
    Ok(notes.join("; "))
}
