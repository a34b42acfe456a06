//! `--prompt-cache`

use std::path::PathBuf;

use kiln_engine::{Engine, Restored, StateFile};

use super::Outcome;

#[derive(clap::Args)]
#[command(next_help_heading = "Generation")]
pub struct PromptCacheArgs {
    /// Keep the prompt's computed state in this file, so that the next run starts from it
    #[arg(long, value_name = "FILE")]
    prompt_cache: Option<PathBuf>,
    /// Keep the reply's state too
    #[arg(long, requires = "prompt_cache")]
    pub prompt_cache_all: bool,
    /// Use the file, and do not change it
    #[arg(long, requires = "prompt_cache")]
    prompt_cache_ro: bool,
}

impl PromptCacheArgs {
    pub fn is_given(&self) -> bool {
        self.prompt_cache.is_some()
    }

    /// Restores the file's state into the engine, and returns the file if it is to be written
    /// afterwards.
    pub fn restore(&self, engine: &Engine) -> Outcome<Option<StateFile>> {
        let Some(path) = &self.prompt_cache else {
            return Ok(None);
        };
        let (file, restored) = StateFile::open(engine, path)?;
        if let Restored::TokensOnly { tokens } = restored {
            note!(
                "{} was saved with another device, cache type or version, so its {tokens} tokens \
                 will be computed again.",
                path.display()
            );
        }
        Ok((!self.prompt_cache_ro).then_some(file))
    }
}
