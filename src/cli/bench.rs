//! `kiln bench`, by llama-bench's method: warm up, then time real steps on random tokens.

use std::path::PathBuf;
use std::time::Instant;

use kiln_backend::Counters;
use kiln_base::{Result, files};
use kiln_engine::compile::Compiled;
use kiln_engine::models::Published;
use kiln_engine::runtime::{Feed, GraphLimits, Runtime, SequenceState, Wanted};
use kiln_formats::gguf::Gguf;
use kiln_store::quantize::Recipe;
use serde_json::{Value, json};

use super::device_args::DeviceArgs;
use super::options::{ModelArg, between};
use super::profile::Profile;
use super::{Failure, Outcome, output};

#[derive(clap::Args)]
pub struct BenchCommand {
    #[command(flatten)]
    model: ModelArg,
    /// Time random weights in the shape of a published model, in place of MODEL
    #[arg(long, value_name = "NAME", conflicts_with_all = ["positional", "model", "hf_repo"])]
    #[arg(value_parser = super::options::one_of(Published::ALL.map(|model| (model.name, model))))]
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
    /// Decode this many sequences together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = between(1, 256))]
    parallel: usize,
    /// Then time each kernel, against the device's measured bandwidth and arithmetic
    #[arg(long)]
    profile: bool,
    /// Tune the GPU's kernels first, as `kiln compile --tune` does
    #[cfg(feature = "gpu")]
    #[arg(long)]
    tune: bool,
    /// Write the profile's kernels as a trace for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// The top-k of the default sampler. A GPU reads back no more logits than that.
const TOP_K: usize = 40;

#[derive(Clone, Copy)]
struct Test {
    name: &'static str,
    sequences: usize,
    /// Each sequence is fed `count` tokens, `calls` times.
    calls: usize,
    count: usize,
}

impl Test {
    fn tokens(self) -> usize {
        self.sequences * self.calls * self.count
    }
}

struct Bench {
    runtime: Runtime,
    rng: fastrand::Rng,
}

/// One timed run.
struct Sample {
    tokens_per_second: f64,
    /// The GPU's counters before and after the run.
    counters: Option<(Counters, Counters)>,
}

impl Bench {
    /// Feeds each sequence `count` random tokens, and waits for the top k of the last one's logits.
    fn feed(&mut self, sequences: &mut [SequenceState], count: usize) -> Result<()> {
        let vocabulary = self.runtime.vocabulary() as u32;
        let bounds = self.runtime.bounds();
        for together in sequences.chunks_mut(bounds.outputs.min(bounds.tokens)) {
            let chunk = bounds.tokens / together.len();
            for done in (0..count).step_by(chunk) {
                let len = chunk.min(count - done);
                let random = (0..len * together.len()).map(|_| self.rng.u32(..vocabulary));
                let tokens: Vec<_> = random.collect();
                let feed = |(sequence, tokens)| {
                    Feed::new(sequence, tokens, usize::from(done + len == count))
                };
                let mut feeds: Vec<_> = together
                    .iter_mut()
                    .zip(tokens.chunks(len))
                    .map(feed)
                    .collect();
                let wanted = Wanted {
                    top_k: Some(TOP_K),
                    ..Wanted::default()
                };
                self.runtime.submit(&mut feeds, wanted)?;
                self.runtime.wait()?;
            }
        }
        Ok(())
    }

    /// Times a test, after `depth` tokens that are not timed.
    fn sample(&mut self, depth: usize, test: Test) -> Result<Sample> {
        let sequences = (0..test.sequences).map(|_| self.runtime.begin());
        let mut sequences = sequences.collect::<Result<Vec<_>>>()?;
        self.feed(&mut sequences, depth)?;
        self.runtime.take_timings();
        let (before, started) = (self.runtime.counters(), Instant::now());
        (0..test.calls).try_for_each(|_| self.feed(&mut sequences, test.count))?;
        let tokens_per_second = test.tokens() as f64 / started.elapsed().as_secs_f64();
        sequences
            .into_iter()
            .for_each(|sequence| self.runtime.end(sequence));
        let counters = before.zip(self.runtime.counters());
        Ok(Sample {
            tokens_per_second,
            counters,
        })
    }
}

impl BenchCommand {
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
        let most = GraphLimits::of(&model.program.graph).positions;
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
        (sizes.sequences, sizes.step.outputs) = (self.parallel, self.parallel);
        if let Some(path) = &self.trace {
            output::refuse_to_replace_a_model(path)?;
        }
        let device = self.device.open([&model])?;
        #[cfg(feature = "gpu")]
        let model = match self.tune {
            true => {
                super::gpu::tune(model, device.gpus())
                    .inspect(|(_, lines)| note!("{lines}"))?
                    .0
            }
            false => model,
        };
        let runtime = Runtime::load(&model, &device, &sizes, &super::progress::Bars::default())?;
        let rng = fastrand::Rng::with_seed(0);
        let mut bench = Bench { runtime, rng };

        let mut report = json!({ "device": device.to_string(), "depth": self.n_depth, "sequences": self.parallel });
        let mut text = format!("{device}\n");
        let tests = [
            ("prefill", 1, 1, self.n_prompt),
            ("decode", self.parallel, self.n_gen, 1),
        ];
        let tests = tests.map(|(name, sequences, calls, count)| Test {
            name,
            sequences,
            calls,
            count,
        });
        for test in tests {
            let (name, tokens) = (test.name, test.tokens());
            report[format!("{name}_tokens")] = json!(tokens);
            report[format!("{name}_tps")] = Value::Null;
            if tokens == 0 {
                continue;
            }
            bench.sample(0, Test { calls: 1, ..test })?;
            let samples = (0..self.repetitions).map(|_| bench.sample(self.n_depth, test));
            let samples = samples.collect::<Result<Vec<_>>>()?;
            let (mean, deviation) = statistics(&samples);
            report[format!("{name}_tps")] = json!(mean);
            text += &format!("{name:8}{tokens:6} tokens  {mean:9.1} ± {deviation:.1} tokens/s\n");
            // Decode comes last, so the counts are its own unless it is skipped.
            if let Some((before, after)) = samples[0].counters {
                for (name, count) in [
                    ("dispatches", after.dispatches - before.dispatches),
                    ("submits", after.submits - before.submits),
                    (
                        "recorded_ahead",
                        after.recorded_ahead - before.recorded_ahead,
                    ),
                    (
                        "readback_bytes",
                        after.readback_bytes - before.readback_bytes,
                    ),
                    (
                        "streamed_bytes",
                        after.streamed_bytes - before.streamed_bytes,
                    ),
                ] {
                    report[format!("{name}_per_token")] = json!(count as f64 / tokens as f64);
                }
                report["weight_bytes"] = json!(after.weight_bytes);
            }
        }
        // Timing each kernel slows a step, so it has runs of its own.
        if self.profile || self.trace.is_some() {
            let mut profile = Profile::new(bench.runtime.start_profile()?);
            for test in tests.into_iter().filter(|test| test.tokens() > 0) {
                bench.sample(self.n_depth, test)?;
                profile.add(test.name, bench.runtime.take_timings());
            }
            if let Some(path) = &self.trace {
                files::write(path, profile.trace().to_string().as_bytes())?;
            }
            if self.profile {
                report["profile"] = profile.to_json();
                text += &profile.to_string();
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
