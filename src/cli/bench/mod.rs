//! `kiln bench`, by llama-bench's method: warm up, then time real steps on random tokens.

mod lists;
mod timing;

use std::path::PathBuf;

use kiln_base::{Result, files};
use kiln_engine::compile::Compiled;
use kiln_engine::models::Published;
use kiln_engine::runtime::{GraphLimits, Runtime};
use kiln_formats::gguf::Gguf;
use kiln_store::quantize::Recipe;
use serde_json::{Value, json};

use super::device_args::DeviceArgs;
use super::options::{ModelArg, between};
use super::profile::Profile;
use super::{Failure, Outcome, output};
use lists::{Counts, counts};
use timing::{Bench, Sample, Test, statistics};

pub use lists::expand_lists;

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
    /// Tokens in the prefill test; 0 skips it. This and most settings take a list, such as 128,512
    #[arg(short = 'p', long, value_name = "N", default_value = "512", value_parser = counts)]
    n_prompt: Counts,
    /// Tokens in the decode test; 0 skips it
    #[arg(short = 'n', long, value_name = "N", default_value = "128", value_parser = counts)]
    n_gen: Counts,
    /// Tokens already in the cache
    #[arg(short = 'd', long, value_name = "N", default_value = "0", value_parser = counts)]
    n_depth: Counts,
    /// Times to run each test; the mean is reported
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = between(1, 10_000))]
    repetitions: usize,
    /// Decode this many sequences together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = between(1, 256))]
    parallel: usize,
    /// Also check this many drafted tokens in each step of decode, and take them all back
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = between(0, 64))]
    n_draft: usize,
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
    /// Print in a format of llama-bench's, with its names
    #[arg(short, long, value_name = "FORMAT", conflicts_with_all = ["json", "profile"])]
    output: Option<Format>,
    /// The items of the lists that this run has.
    #[arg(long, hide = true, default_value = "", allow_hyphen_values = true)]
    label: String,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// The usual text
    Md,
    Json,
    Jsonl,
}

/// The results so far, in each form that they can be printed in.
#[derive(Default)]
struct Results {
    text: String,
    /// An object for each pair of a prefill test and a decode test.
    reports: Vec<Value>,
    /// An object for each test, with llama-bench's names.
    rows: Vec<Value>,
}

/// Runs a command for each combination of the listed settings.
pub fn run_all(commands: Vec<BenchCommand>) -> Outcome {
    let (first, mut results) = (&commands[0], Results::default());
    if (first.profile || first.trace.is_some()) && commands.len() * first.rounds().count() > 1 {
        return Err(Failure::Usage(
            "a profile is of one setting; give no lists".into(),
        ));
    }
    for command in &commands {
        if commands.len() > 1 {
            results.text += &format!("\n{}\n", command.label);
        }
        command.run(&mut results)?;
    }
    output::print(match (first.output, &results.reports[..]) {
        (Some(Format::Json), _) => format!("{:#}", Value::from(results.rows)),
        (Some(Format::Jsonl), _) => results.rows.iter().map(|row| format!("{row}\n")).collect(),
        (_, [report]) if first.json => format!("{report:#}"),
        _ if first.json => format!("{:#}", Value::from(results.reports)),
        _ => results.text.trim_start().into(),
    })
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

    /// Pairs the prefill tests with the decode tests, at each depth.
    fn rounds(&self) -> impl Iterator<Item = (usize, [Test; 2])> {
        let (prompts, replies) = (&self.n_prompt.0, &self.n_gen.0);
        let pair = move |index: usize| {
            let [prompt, reply] = [prompts, replies].map(|it| it.get(index).copied().unwrap_or(0));
            [
                ("prefill", 1, 1, prompt, 0),
                ("decode", self.parallel, reply, 1, self.n_draft),
            ]
            .map(|(name, sequences, calls, count, draft)| Test {
                name,
                sequences,
                calls,
                count,
                draft,
            })
        };
        let indices = 0..prompts.len().max(replies.len());
        (self.n_depth.0.iter())
            .flat_map(move |&depth| indices.clone().map(move |at| (depth, pair(at))))
    }

    fn run(&self, results: &mut Results) -> Outcome {
        let model = self.model()?;
        let reply = self.n_gen.most() + self.n_draft;
        let longest = (self.n_depth.most() + self.n_prompt.most().max(reply)).max(1);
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
        sizes.step.outputs = self.parallel * (1 + self.n_draft);
        sizes.sequences = match GraphLimits::of(&model.program.graph).is_recurrent {
            true => sizes.step.outputs,
            false => self.parallel,
        };
        if self.n_draft > 0 {
            sizes.step.tokens = sizes.step.tokens.max(sizes.step.outputs);
        }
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

        results.text += &format!("{device}\n");
        let (settings, mut rows) = (self.describe(&model, &device.to_string()), Vec::new());
        for (depth, tests) in self.rounds() {
            let mut report =
                json!({ "device": device.to_string(), "depth": depth, "sequences": self.parallel });
            for test in tests {
                let (name, tokens) = (test.name, test.tokens());
                report[format!("{name}_tokens")] = json!(tokens);
                report[format!("{name}_tps")] = Value::Null;
                if tokens == 0 {
                    continue;
                }
                bench.sample(0, Test { calls: 1, ..test })?;
                let samples = (0..self.repetitions).map(|_| bench.sample(depth, test));
                let samples = samples.collect::<Result<Vec<_>>>()?;
                let (mean, deviation) = statistics(&samples);
                report[format!("{name}_tps")] = json!(mean);
                let place = if self.n_depth.0.len() > 1 {
                    format!(" at depth {depth}")
                } else {
                    String::new()
                };
                results.text += &format!(
                    "{name:8}{tokens:6} tokens  {mean:9.1} ± {deviation:.1} tokens/s{place}\n"
                );
                // Decode comes last, so the counts are its own unless it is skipped.
                add_counters(&mut report, &samples[0], tokens);
                rows.push((
                    (depth, test.name == "decode"),
                    row(&settings, depth, test, &samples),
                ));
            }
            // Timing each kernel slows a step, so it has runs of its own.
            if self.profile || self.trace.is_some() {
                let mut profile = Profile::new(bench.runtime.start_profile()?);
                for test in tests.into_iter().filter(|test| test.tokens() > 0) {
                    let seconds =
                        test.tokens() as f64 / bench.sample(depth, test)?.tokens_per_second;
                    profile.add(test.name, seconds, bench.runtime.take_timings());
                }
                if let Some(path) = &self.trace {
                    files::write(path, profile.trace().to_string().as_bytes())?;
                }
                if self.profile {
                    report["profile"] = profile.to_json();
                    results.text += &profile.to_string();
                }
            }
            results.reports.push(report);
        }
        rows.sort_by_key(|&(order, _)| order);
        results.rows.extend(rows.into_iter().map(|(_, row)| row));
        Ok(())
    }

    /// The settings, under llama-bench's names.
    fn describe(&self, model: &Compiled, device: &str) -> Value {
        let (tensors, sizes) = (model.gguf.tensors(), self.device.sizes());
        let placement = self.device.options().placement;
        json!({
            "build_commit": concat!("kiln-", env!("CARGO_PKG_VERSION")),
            "backends": device,
            "model_filename": model.gguf.path().to_string_lossy(),
            "model_size": tensors.iter().map(|it| it.bytes()).sum::<usize>(),
            "model_n_params": tensors.iter().map(|it| it.shape().iter().product::<usize>()).sum::<usize>(),
            "n_ubatch": sizes.step.tokens,
            "n_threads": self.device.threads(),
            "type_k": sizes.cache_types.keys.name(),
            "type_v": sizes.cache_types.values.name(),
            "n_gpu_layers": placement.gpu_layers.map_or(-1, |count| count.min(999) as i64),
            "n_cpu_moe": placement.cpu_experts.min(999),
        })
    }
}

fn row(settings: &Value, depth: usize, test: Test, samples: &[Sample]) -> Value {
    let ((mean, deviation), mut row) = (statistics(samples), settings.clone());
    let speeds = samples.iter().map(|sample| sample.tokens_per_second);
    let times: Vec<_> = speeds
        .clone()
        .map(|speed| (1e9 * test.tokens() as f64 / speed) as u64)
        .collect();
    let (prompt, reply) = if test.name == "decode" {
        (0, test.calls)
    } else {
        (test.count, 0)
    };
    for (name, value) in [
        ("n_prompt", json!(prompt)),
        ("n_gen", json!(reply)),
        ("n_depth", json!(depth)),
        (
            "avg_ns",
            json!(times.iter().sum::<u64>() / times.len() as u64),
        ),
        ("avg_ts", json!(mean)),
        ("stddev_ts", json!(deviation)),
        ("samples_ns", json!(times)),
        ("samples_ts", speeds.collect()),
    ] {
        row[name] = value;
    }
    row
}

/// Adds what a GPU did for each token.
fn add_counters(report: &mut Value, sample: &Sample, tokens: usize) {
    let Some((before, after)) = sample.counters else {
        return;
    };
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
