//! The flags of an engine that has many callers.

use kiln_engine::EngineSettings;
use kiln_engine::models::Pooling;

use super::options::between;

/// A step scores about this many tokens of a prompt. Each takes a row of logits, of up to a megabyte.
const SCORING_ROWS: usize = 32;

#[derive(clap::Args)]
#[command(next_help_heading = "Batching")]
pub struct BatchArgs {
    /// The most replies that are computed at once (also -np) [default: 8]
    #[arg(
        long,
        value_name = "N",
        default_value = "-1",
        hide_default_value = true
    )]
    #[arg(value_parser = parallel, allow_negative_numbers = true)]
    parallel: usize,
    /// The tokens that all requests together have room for [default and least: the context]
    #[arg(long, value_name = "N", value_parser = between(1, 1 << 26))]
    kv_tokens: Option<usize>,
    /// The most requests that wait; more are told to retry [default: 256]
    #[arg(long, value_name = "N", value_parser = between(0, 1 << 16))]
    max_queue: Option<usize>,
    /// Let a chat model give embeddings too
    #[arg(long, aliases = ["embedding", "rerank", "reranking"])]
    embeddings: bool,
    /// How a text's tokens become one vector [default: as the model says]
    #[arg(long, value_parser = super::options::pooling())]
    pooling: Option<Pooling>,
}

fn parallel(text: &str) -> Result<usize, String> {
    let most = EngineSettings::MOST_PARALLEL;
    match text.parse() {
        _ if text == "-1" => Ok(EngineSettings::DEFAULT_PARALLEL),
        Ok(count) if (1..=most).contains(&count) => Ok(count),
        _ => Err(format!("use 1 to {most}")),
    }
}

impl BatchArgs {
    /// The most requests at once, counting both those that run and those that wait.
    pub fn most_requests(&self) -> usize {
        self.parallel + self.max_queue.unwrap_or(EngineSettings::DEFAULT_QUEUE)
    }

    pub fn apply(&self, mut settings: EngineSettings) -> EngineSettings {
        settings.sizes.sequences = self.parallel;
        settings.sizes.pool = self.kv_tokens;
        settings.queue = self.max_queue.unwrap_or(settings.queue);
        settings.scoring_rows = SCORING_ROWS;
        settings.embeddings = self.embeddings;
        settings.pooling = self.pooling;
        settings
    }
}
