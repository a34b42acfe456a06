//! What the fuzzers in `fuzz/` and the seeded mutation tests run. See `docs/fuzzing.md`.
//!
//! The first byte of an input chooses settings, and the rest is the text or file. Files come without
//! their weights and checksums, which a target fills in, so that mutations land where they matter.

#[cfg(feature = "server")]
mod batch;
mod calls;
mod gbnf;
mod gguf;
mod ir;
#[cfg(feature = "server")]
mod markdown;
mod media;
mod mutate;
mod plan;
mod schema;
mod settings;
mod state;
mod steps;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use kiln_base::Result;

pub use mutate::mutate;

pub const GGUF: Target = Target::new("gguf", gguf::run, gguf::seeds);
pub const PLAN: Target = Target::new("plan", plan::run, plan::seeds);
pub const IR: Target = Target::new("ir", ir::run, ir::seeds);
pub const STATE: Target = Target::new("state", state::run, state::seeds);
pub const GBNF: Target = Target::new("gbnf", gbnf::run, gbnf::seeds);
pub const SCHEMA: Target = Target::new("schema", schema::run, schema::seeds);
pub const SETTINGS: Target = Target::new("settings", settings::run, settings::seeds);
pub const MEDIA: Target = Target::new("media", media::run_file, media::file_seeds);
pub const PROJECTOR: Target =
    Target::new("projector", media::run_projector, media::projector_seeds);
#[cfg(feature = "server")]
pub const MARKDOWN: Target = Target::new("markdown", markdown::run, markdown::seeds);
#[cfg(feature = "server")]
pub const BATCH: Target = Target::new("batch", batch::run, batch::seeds);
pub const CALLS: Target = Target::new("calls", calls::run, calls::seeds);

/// How far an input came.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reached {
    Nothing,
    /// Past the checksums and the parser.
    Parsed,
    /// It was put to use: a step ran, a token was sampled, or a call or a formula was read.
    Used,
}

/// Takes the settings and the rest of an input, and notes how far it has come.
type Run = fn(u8, &[u8], &mut Reached) -> Result<()>;
/// Makes well-formed inputs from these models.
type Seeds = fn(&[PathBuf]) -> Vec<(u8, Vec<u8>)>;

pub struct Target {
    pub name: &'static str,
    run: Run,
    seeds: Seeds,
}

impl Target {
    const fn new(name: &'static str, run: Run, seeds: Seeds) -> Self {
        Self { name, run, seeds }
    }

    /// # Panics
    /// If Kiln does, or refuses the input with anything but one line.
    pub fn run(&self, input: &[u8]) -> Reached {
        let mut reached = Reached::Nothing;
        if let [settings, rest @ ..] = input
            && let Err(error) = (self.run)(*settings, rest, &mut reached)
        {
            let message = error.to_string();
            assert_eq!(message.lines().count(), 1, "{message:?}");
        }
        reached
    }

    fn seeds(&self, models: &[PathBuf]) -> Vec<Vec<u8>> {
        let seeds = (self.seeds)(models).into_iter();
        Vec::from_iter(seeds.map(|(settings, rest)| [vec![settings], rest].concat()))
    }

    /// Fills `folder` with seeds, unless it has files.
    pub fn sow(&self, folder: &Path) {
        fs::create_dir_all(folder).expect("a folder for the corpus");
        if files_in(folder).is_empty() {
            for (index, seed) in self.seeds(&MODELS).into_iter().enumerate() {
                put(folder, &format!("seed-{index}"), &seed);
            }
        }
    }
}

/// Stands in for weights and state. No float in it, of any width, is 2 or more.
static FILLER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 512 << 10];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes.iter().map(|byte| byte & 0xbf).collect()
});

/// The test models whose weights the filler covers.
static MODELS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let files = ["zoo", "zoo-extra", "formats"].map(|folder| files_in(&data(folder)));
    let is_model = |path: &PathBuf| path.extension().is_some_and(|it| it == "gguf");
    let is_small =
        |path: &PathBuf| (path.metadata()).is_ok_and(|it| it.len() < FILLER.len() as u64);
    let files = files.concat().into_iter();
    files.filter(is_model).filter(is_small).collect()
});

fn data(name: &str) -> PathBuf {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data")).join(name)
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).expect("a folder").flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}

fn temporary_folder() -> tempfile::TempDir {
    tempfile::tempdir().expect("a temporary folder")
}

fn put(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    let path = folder.join(name);
    fs::write(&path, bytes).expect("room on the disk");
    path
}

/// The parts of `bytes` before, between and after each `mark`.
fn split<'a>(bytes: &'a [u8], mark: &[u8]) -> Vec<&'a [u8]> {
    let (mut parts, mut rest) = (Vec::new(), bytes);
    while let Some(at) = rest.windows(mark.len()).position(|it| it == mark) {
        parts.push(&rest[..at]);
        rest = &rest[at + mark.len()..];
    }
    parts.push(rest);
    parts
}
