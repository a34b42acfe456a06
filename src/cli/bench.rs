//! `kiln bench`, by llama-bench's method: warm up, then time real steps on random tokens.

use std::time::Instant;

use clap::builder::PossibleValue;
use serde_json::{Value, json};

use super::options::{DeviceArgs, ModelArg, between};
use super::{Failure, Outcome, output};
use crate::backend::Counters;
use crate::compile::Compiled;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::models::Published;
use crate::quantize::Recipe;
use crate::runtime::{Feed, Limits, Runtime, Sequence};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Time random weights in the shape of a published model, in place of MODEL
    #[arg(long, value_name = "NAME", conflicts_with_all = ["positional", "model", "hf_repo"])]
    synthetic: Option<Published>,
    /// The type of those weights, as in `kiln quantize` [default: Q4_K_M]
    #[arg(long = "type", value_name = "TYPE", requires = "synthetic", value_parser = Recipe::from_name)]
    recipe: Option<Recipe>,
    /// Tokens in the prefill test; 0 skips it
    #[arg(short = 'p', long, value_name = "N", default_value_t = 512, value_parser = between(0, 1 << 22))]
    n_prompt: usize,
    /// Tokens in the decode test; 0 skips it
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128, value_parser = between(0, 1 << 22))]
    n_gen: usize,
    /// Tokens already in the cache
    #[arg(short = 'd', long, value_name = "N", default_value_t = 0, value_parser = between(0, 1 << 22))]
    n_depth: usize,
    /// Times to run each test; the mean is reported
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = between(1, 10_000))]
    repetitions: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

struct Bench {
    runtime: Runtime,
    rng: fastrand::Rng,
}

/// One timed run.
struct Sample {
    tokens_per_second: f64,
    /// Before and after.
    counters: Option<(Counters, Counters)>,
}

impl Bench {
    /// Feeds random tokens, and waits for the last one's logits.
    fn feed(&mut self, sequence: &mut Sequence, count: usize) -> Result<()> {
        let vocabulary = self.runtime.vocabulary() as u32;
        let tokens: Vec<_> = (0..count).map(|_| self.rng.u32(..vocabulary)).collect();
        let feed = Feed {
            sequence,
            tokens: &tokens,
            outputs: 1,
        };
        self.runtime.feed(feed, |_| Ok(()))
    }

    /// Times `calls` feeds of `count` tokens, after `depth` that are not timed.
    fn sample(&mut self, depth: usize, calls: usize, count: usize) -> Result<Sample> {
        let mut sequence = self.runtime.begin()?;
        if depth > 0 {
            self.feed(&mut sequence, depth)?;
        }
        let (before, started) = (self.runtime.counters(), Instant::now());
        (0..calls).try_for_each(|_| self.feed(&mut sequence, count))?;
        let tokens_per_second = (calls * count) as f64 / started.elapsed().as_secs_f64();
        self.runtime.end(sequence);
        let counters = before.zip(self.runtime.counters());
        Ok(Sample {
            tokens_per_second,
            counters,
        })
    }
}

impl clap::ValueEnum for Published {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(self.name.into())
    }
}

impl Args {
    fn model(&self) -> Outcome<Compiled> {
        let fuse = !self.device.no_fuse;
        let Some(shapes) = self.synthetic else {
            return self.model.compile(fuse);
        };
        let (mut metadata, mut tensors) = (shapes.metadata(), shapes.tensors());
        let recipe = self
            .recipe
            .map_or_else(|| Recipe::from_name("Q4_K_M"), Ok)?;
        recipe.apply(&mut metadata, &mut tensors);
        Ok(Compiled::new(Gguf::synthetic(metadata, &tensors)?, fuse)?)
    }

    pub fn run(self) -> Outcome {
        let model = self.model()?;
        let longest = (self.n_depth + self.n_prompt.max(self.n_gen)).max(1);
        let mut sizes = self.device.sizes();
        let most = Limits::of(&model.program.graph).positions;
        let most = sizes
            .context
            .filter(|&context| context > 0)
            .map_or(most, |c| c.min(most));
        if longest > most {
            let fault = format!(
                "the tests need {longest} tokens, and the context holds {most}; lower -p, -n or -d"
            );
            return Err(Failure::Usage(fault));
        }
        (sizes.context, sizes.longest) = (sizes.context.or(Some(longest)), Some(longest));
        let (runtime, device) = self.device.load(&model, &sizes)?;
        let rng = fastrand::Rng::with_seed(0);
        let mut bench = Bench { runtime, rng };

        let mut report = json!({ "device": device.to_string(), "depth": self.n_depth });
        let mut text = format!("{device}\n");
        for (name, calls, count) in [("prefill", 1, self.n_prompt), ("decode", self.n_gen, 1)] {
            report[format!("{name}_tokens")] = json!(calls * count);
            report[format!("{name}_tps")] = Value::Null;
            if calls * count == 0 {
                continue;
            }
            bench.sample(0, 1, count)?;
            let samples = (0..self.repetitions).map(|_| bench.sample(self.n_depth, calls, count));
            let samples = samples.collect::<Result<Vec<_>>>()?;
            let (mean, deviation) = statistics(&samples);
            report[format!("{name}_tps")] = json!(mean);
            text += &format!(
                "{name:8}{:6} tokens  {mean:9.1} ± {deviation:.1} tokens/s\n",
                calls * count
            );
            if let Some((before, after)) = samples[0].counters {
                let per_token =
                    |before: u64, after: u64| (after - before) as f64 / (calls * count) as f64;
                // Decode comes last, so the counts are its own unless it is skipped.
                report["dispatches_per_token"] =
                    json!(per_token(before.dispatches, after.dispatches));
                report["submits_per_token"] = json!(per_token(before.submits, after.submits));
                report["readback_bytes_per_token"] =
                    json!(per_token(before.readback_bytes, after.readback_bytes));
                report["weight_bytes"] = json!(after.weight_bytes);
            }
        }
        output::print(if self.json {
            format!("{report:#}")
        } else {
            text
        })
    }
}

/// The mean speed and its sample standard deviation.
fn statistics(samples: &[Sample]) -> (f64, f64) {
    let (speeds, count) = (
        samples.iter().map(|s| s.tokens_per_second),
        samples.len() as f64,
    );
    let mean = speeds.clone().sum::<f64>() / count;
    let squares: f64 = speeds.map(|speed| (speed - mean).powi(2)).sum();
    (mean, (squares / (count - 1.0).max(1.0)).sqrt())
}
