//! The engine against a bare loop over a runtime, on tiny models of each kind of state.

mod batching;
mod draft_heads;
mod embedding;
mod faults;
mod isolation;
mod long;
mod media;
mod persistence;
mod signatures;
mod speculation;
mod steering;
mod streaming;

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use kiln_base::Error;
use kiln_base::progress::Silent;
use kiln_cpu as cpu;
use kiln_formats::gguf::Gguf;
use kiln_ir::Bounds;
use kiln_text::sample::{Grammars, Sampler, Seed};
use kiln_text::{Tokenizer, sample};

use super::*;
use crate::compile::Compiled;
use crate::models::Pooling;
use crate::runtime::{DeviceSet, Feed, Runtime, Sizes};
use crate::worker::WorkerMessage;

/// Dense, sliding windows, a mixture, two hybrids, two kinds of sparse attention, and one without
/// attention.
const MODELS: [&str; 8] = [
    "llama",
    "gemma3",
    "mixtral",
    "qwen35",
    "granitehybrid",
    "deepseek4",
    "qwen4exp",
    "mamba2",
];
/// Those of them that are newer, and that look tokens up in more than their embeddings.
const FRONTIER: [&str; 2] = ["deepseek4", "qwen4exp"];
const CONTEXT: usize = 512;

/// Each token with its log-probability, which shows the least change in the logits.
type Text = Vec<(u32, Option<f32>)>;

#[derive(Debug, Default)]
pub struct Answer {
    pub tokens: Text,
    text: String,
    prompt_scores: Vec<f32>,
    finish: Option<Finish>,
}

impl Answer {
    fn finish(&self) -> &Finish {
        self.finish.as_ref().unwrap()
    }
}

fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/data")
        .join(path)
}

fn compiled(name: &str) -> Compiled {
    let folder = if FRONTIER.contains(&name) {
        "frontier"
    } else {
        "zoo"
    };
    Compiled::new(
        Gguf::open(&data(&format!("{folder}/{name}.gguf"))).unwrap(),
        true,
    )
    .unwrap()
}

pub fn model(name: &str) -> OpenedModel {
    opened(compiled(name))
}

fn opened(compiled: Compiled) -> OpenedModel {
    OpenedModel {
        prompter: Prompter {
            media: Default::default(),
            tokenizer: Arc::new(Tokenizer::new(&compiled.metadata, None).unwrap()),
            template: Err(kiln_base::Cause::NoChatTemplate.into()),
            defaults: Defaults::default(),
        },
        draft: None,
        compiled,
    }
}

pub fn settings(sequences: usize) -> EngineSettings {
    EngineSettings::new(Sizes {
        context: Some(CONTEXT),
        longest: None,
        step: Bounds {
            tokens: 48,
            outputs: 1,
        },
        sequences,
        pool: None,
        caps_context: false,
        cache_types: Default::default(),
    })
}

fn one_thread() -> DeviceSet {
    DeviceSet::cpu(cpu::CpuOptions::with_threads(1))
}

fn runtime(model: &Compiled, sizes: &Sizes) -> Result<Runtime, Error> {
    Runtime::load(model, &one_thread(), sizes, &Silent)
}

pub fn start(model: OpenedModel, settings: EngineSettings) -> Engine {
    Engine::start(model, settings, one_thread(), &Silent).unwrap()
}

fn random_tokens(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(8..384)).collect()
}

pub fn request(prompt: &[u32], seed: u64, max_tokens: usize) -> Request {
    Request {
        prompt: Prompt::Tokens(prompt.to_vec()),
        sampling: sample::Settings {
            seed: Some(Seed(seed.into())),
            repeat_penalty: Some(1.1),
            ignore_eos: Some(true),
            n_probs: Some(0),
            ..Default::default()
        },
        max_tokens: Some(max_tokens),
        ..Default::default()
    }
}

/// What requests should give: one token a step, with no scheduler, cache or draft.
pub struct Oracle {
    runtime: Runtime,
    tokenizer: Arc<Tokenizer>,
}

impl Oracle {
    fn new(name: &str) -> Self {
        Self::of(model(name))
    }

    pub fn of(model: OpenedModel) -> Self {
        Self {
            runtime: runtime(&model.compiled, &settings(1).sizes).unwrap(),
            tokenizer: model.prompter.tokenizer,
        }
    }

    pub fn answer(&mut self, request: &Request) -> Text {
        self.answer_editing(request, |_| false)
    }

    /// `edit` may change the history before each token, and says whether it did.
    fn answer_editing(&mut self, request: &Request, edit: impl Fn(&mut Vec<u32>) -> bool) -> Text {
        let Prompt::Tokens(mut history) = request.prompt.clone() else {
            panic!("give tokens")
        };
        let grammars = Grammars::new(self.tokenizer.clone());
        let constraint = request
            .grammar
            .as_ref()
            .map(|it| grammars.compile(it).unwrap());
        let mut sampler = Sampler::new(&request.sampling, &self.tokenizer, constraint).unwrap();
        let (mut sequence, mut text) = (self.runtime.begin().unwrap(), Text::new());
        for position in (history.len()..).take(request.max_tokens.unwrap()) {
            if edit(&mut history) {
                self.runtime.rewind(&mut sequence, 0);
            }
            let (tokens, mut choice) = (&history[sequence.len()..], None);
            let feed = Feed::new(&mut sequence, tokens, 1);
            let sample = |row: &[f32]| {
                choice = sampler.sample(sample::Logits::All(row), &history, position)?;
                Ok(())
            };
            self.runtime.feed(feed, sample).unwrap();
            let choice = choice.unwrap();
            if self.tokenizer.is_end(choice.token) {
                break;
            }
            history.push(choice.token);
            text.push((choice.token, choice.probabilities.map(|it| it.logprob)));
        }
        self.runtime.end(sequence);
        text
    }
}

/// The answer of each choice.
fn collect(stream: Stream) -> Result<Vec<Answer>, Error> {
    let mut answers = std::collections::BTreeMap::<_, Answer>::new();
    for event in stream {
        match event {
            Event::Output {
                choice,
                parts,
                tokens,
                logprobs,
            } => {
                let answer = answers.entry(choice).or_default();
                let logprob = |index: usize| logprobs.get(index).map(|it| it.logprob);
                (answer.tokens).extend(tokens.into_iter().zip((0..).map(logprob)));
                for part in parts {
                    if let kiln_text::Event::Text(text) = part {
                        answer.text += &text;
                    }
                }
            }
            Event::Finished { choice, finish } => {
                answers.entry(choice).or_default().finish = Some(finish);
            }
            Event::Scored { choice, logprobs } => {
                let scores = logprobs.iter().map(|it| it.logprob);
                answers
                    .entry(choice)
                    .or_default()
                    .prompt_scores
                    .extend(scores);
            }
            Event::Failed(error) => return Err(error),
            Event::Queued { .. } | Event::Prefill { .. } => {}
        }
    }
    Ok(answers.into_values().collect())
}

fn ask(engine: &Engine, request: &Request) -> Answer {
    collect(engine.stream(request.clone()).unwrap())
        .unwrap()
        .remove(0)
}

/// The engine takes no step until the result is dropped.
fn pause(engine: &Engine) -> mpsc::Sender<()> {
    let (release, wait) = mpsc::channel();
    let between_steps = Box::new(move |_: &mut _| assert!(wait.recv().is_err()));
    engine
        .order(WorkerMessage::BetweenSteps(between_steps))
        .unwrap();
    release
}

/// The requests arrive between the same two steps.
pub fn ask_together(engine: &Engine, requests: &[Request]) -> Vec<Answer> {
    let paused = pause(engine);
    let streams: Vec<_> = requests
        .iter()
        .map(|it| engine.stream(it.clone()).unwrap())
        .collect();
    drop(paused);
    streams
        .into_iter()
        .flat_map(|it| collect(it).unwrap())
        .collect()
}

/// Once the cache has given everything up, every page is free.
#[track_caller]
fn assert_no_leak(engine: &Engine) {
    let stats = engine.stats();
    assert_eq!((stats.waiting, stats.running, stats.pages_used), (0, 0, 0));
    let pages = engine.between_steps(|it| {
        while it.cache.evict(&mut it.runtime) {}
        it.runtime.occupancy()
    });
    assert_eq!(pages.map(|it| (it.in_use, it.kept)).unwrap(), (0, 0));
}
