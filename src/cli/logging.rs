//! Where the log goes: stderr, and the file that `--log-file` names.
//!
//! Kiln's crates emit `tracing` events, which must never hold a prompt, a reply or a key.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use kiln_base::{Error, Result};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use super::log_sink::LogSink;
use super::output::{harmless, holds_a_model};

static STDERR: OnceLock<LogSink> = OnceLock::new();
static FILE: OnceLock<LogSink> = OnceLock::new();

/// The target of the events that copy a [`note`] to the log file. Stderr already has its text.
const NOTE_TARGET: &str = "kiln::note";
/// These modules show a conversation on stderr, so their notes stay out of the log.
const CONVERSATION_MODULES: [&str; 2] = ["kiln::cli::chat", "kiln::cli::reply"];

#[derive(clap::Args)]
pub struct LogArgs {
    /// Also log what Kiln does inside, with times, levels and sources
    #[arg(
        short,
        long,
        alias = "log-verbose",
        global = true,
        help_heading = "Log"
    )]
    verbose: bool,
    /// Also append the log to this file, with times
    #[arg(long, value_name = "FILE", global = true, help_heading = "Log")]
    log_file: Option<PathBuf>,
}

impl LogArgs {
    /// Installs the process's `tracing` subscriber for the command called `command`.
    pub fn install(&self, command: &str) -> Result<()> {
        // A server drops lines rather than wait for a reader.
        let must_not_block = command == "serve";
        let no_thread = |error| Error::Device(format!("cannot start the log's thread: {error}"));
        let stderr = LogSink::new(io::stderr(), must_not_block).map_err(no_thread)?;
        let stderr = STDERR.get_or_init(|| stderr);
        let file = self.log_file.as_deref().map(open).transpose()?;
        let file = file
            .map(|file| LogSink::new(file, must_not_block).map_err(no_thread))
            .transpose()?;
        let file = file.map(|file| FILE.get_or_init(|| file));
        let (level, stderr_format) = match self.verbose {
            true => (LevelFilter::DEBUG, LineFormat::Detailed),
            false => (LevelFilter::INFO, LineFormat::Brief),
        };
        // A target matches by prefix, so this admits every crate of Kiln's and no dependency,
        // whose events could hold a request's headers.
        let mut own_crates = Targets::new().with_target("kiln", level);
        if command == "batch" && !self.verbose {
            // A batch reports its models and its requests itself, but not the fields that are skipped.
            own_crates = (own_crates.with_target("kiln_server", LevelFilter::OFF))
                .with_target("kiln_server::fields", level);
        }
        // The layer would report a failed write with `eprintln!`, which panics on a closed pipe.
        let layer = || tracing_subscriber::fmt::layer().log_internal_errors(false);
        let stderr = layer()
            .event_format(stderr_format)
            .with_writer(move || stderr)
            .with_filter(
                own_crates
                    .clone()
                    .with_target(NOTE_TARGET, LevelFilter::OFF),
            )
            .boxed();
        let file = file.map(|file| {
            let layer = layer().event_format(LineFormat::Detailed);
            layer
                .with_writer(move || file)
                .with_filter(own_crates)
                .boxed()
        });
        let layers: Vec<_> = [stderr].into_iter().chain(file).collect();
        // This fails only if the process already has a subscriber, which then gets the events.
        let _ =
            tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layers));
        Ok(())
    }
}

fn open(path: &Path) -> Result<File> {
    // The extension also protects a model that this very command is about to write.
    let extension = path.extension().unwrap_or_default();
    let has_model_name = ["gguf", "kiln", "safetensors"]
        .iter()
        .any(|it| extension.eq_ignore_ascii_case(it));
    if has_model_name || holds_a_model(path) {
        let path = path.display();
        return Err(Error::Input(format!(
            "{path} names a model; give --log-file another name"
        )));
    }
    let file = File::options().append(true).create(true).open(path);
    file.map_err(Error::io("write the log to", path))
}

/// Gives the queued lines a moment to be written, before the process ends.
pub fn drain() {
    [&STDERR, &FILE]
        .into_iter()
        .filter_map(OnceLock::get)
        .for_each(LogSink::drain);
}

/// Writes `text` to stderr without its control characters, and copies its lines to the log file. A
/// `module` that shows conversations cleans and styles its own text, and that is not logged.
pub fn note(module: &str, text: &str) {
    let is_conversation = CONVERSATION_MODULES.iter().any(|it| module.starts_with(it));
    let line = format!("{}\n", harmless(text, !is_conversation));
    // `eprintln!` would panic on a closed pipe, which is no reason to stop the work.
    let _ = match STDERR.get() {
        Some(mut sink) => sink.write_all(line.as_bytes()),
        None => io::stderr().write_all(line.as_bytes()),
    };
    if is_conversation {
        return;
    }
    for line in text.lines().filter(|line| !line.is_empty()) {
        match line.split_once(": ") {
            Some(("error", _)) => tracing::error!(target: NOTE_TARGET, "{line}"),
            Some(("warning", _)) => tracing::warn!(target: NOTE_TARGET, "{line}"),
            _ => tracing::info!(target: NOTE_TARGET, "{line}"),
        }
    }
}

/// How an event becomes one line of the log.
enum LineFormat {
    /// The local time in seconds, and the message.
    Brief,
    /// The local time in milliseconds, the level, the target and the message.
    Detailed,
}

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let (now, metadata) = (chrono::Local::now(), event.metadata());
        let mut line = match self {
            Self::Brief => now.format("%F %T").to_string(),
            Self::Detailed => {
                let (level, target) = (metadata.level(), metadata.target());
                format!("{} {level:5} {target}:", now.format("%F %T%.3f"))
            }
        };
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        // Names come from files and clients, and must not forge a line or drive the terminal.
        writeln!(out, "{}", line.replace(char::is_control, " "))
    }
}
