//! A model's own draft head: its logits against transformers', and what it leaves unchanged.

use std::collections::HashMap;
use std::sync::Mutex;

use kiln_backend::{
    Backend, Capacity, CheckedStep, DeviceId, Inbound, Outputs, Place, Program, Readback, Segment,
    Split, StepLimits, Weights,
};
use kiln_base::progress::Progress;
use kiln_base::{Cause, Result, lock};
use kiln_cpu::CpuDevice;
use kiln_ir::{FloatRows, Graph, Op, PAGE, Value};

use super::*;
use crate::compile::{CpuOffload, GpuShares, LayerMap};
use crate::runtime::ResumePoint;

/// The reference has the logits of three guesses, of which the first follows this token.
const LAST_SAMPLED: usize = 70;
const VOCABULARY: usize = 384;

struct Case {
    name: String,
    plain: Compiled,
    head: Option<PathBuf>,
    tokens: Vec<u32>,
}

impl Case {
    fn all() -> Vec<Self> {
        let manifest = std::fs::read(data("heads/manifest.json")).unwrap();
        let entries: Vec<serde_json::Value> = serde_json::from_slice(&manifest).unwrap();
        let case = |entry: &serde_json::Value| {
            let path = |key: &str| Some(data("heads").join(entry[key].as_str()?));
            Self {
                name: entry["name"].as_str().unwrap().into(),
                plain: Compiled::new(Gguf::open(&path("model").unwrap()).unwrap(), true).unwrap(),
                head: path("head"),
                tokens: serde_json::from_value(entry["tokens"].clone()).unwrap(),
            }
        };
        entries.iter().map(case).collect()
    }

    fn named(name: &str) -> Self {
        Self::all().into_iter().find(|it| it.name == name).unwrap()
    }

    fn with_head(&self) -> OpenedModel {
        let file = self.head.as_ref().map(|path| Gguf::open(path).unwrap());
        opened(self.plain.with_draft_head(file).unwrap().unwrap())
    }
}

fn drafting(len: usize, sequences: usize) -> EngineSettings {
    EngineSettings {
        speculation: Speculation {
            lookup: false,
            most: len,
            least: len,
        },
        ..settings(sequences)
    }
}

#[derive(Default)]
struct Log {
    /// The tokens that the model was fed.
    fed: usize,
    /// The most sequences that the head drafted for in one step.
    widest: usize,
    /// The head's logits in the second page of each sequence, by that page.
    guesses: HashMap<u32, Vec<f32>>,
}

/// Runs each step on a real backend, and then swaps the logits for some that dictate `text`. The head
/// is wrong about every fifth and every seventh token, and so about [`LAST_SAMPLED`].
struct Dictation {
    backend: Box<dyn Backend>,
    graph: Graph,
    text: Vec<u32>,
    log: Arc<Mutex<Log>>,
    step: Option<CheckedStep>,
    rows: [Vec<f32>; 2],
}

impl Backend for Dictation {
    fn limits(&self) -> &StepLimits {
        self.backend.limits()
    }

    fn submit_segment(&mut self, step: &CheckedStep, _: &Segment, _: Inbound) -> Result<()> {
        self.step = Some(step.clone());
        self.backend.submit(step)
    }

    fn wait(&mut self) -> Result<Outputs<'_>> {
        let Some(step) = self.step.take() else {
            return Ok(Outputs::default());
        };
        let outputs = self.backend.wait()?.0;
        let (values, states) = ([outputs[0].0, outputs[1].0], outputs[1].1.rows().to_vec());
        let best = match outputs[0].1 {
            Readback::TopK(entries) => entries.first().copied(),
            Readback::Rows(_) => None,
        };
        let real = self.backend.read(values[0])?;
        assert!(best.is_none_or(|it| real[..VOCABULARY].iter().all(|&other| other <= it.number)));

        let (is_head, mut log) = (self.graph.is_drafting(step.wanted), lock(&self.log));
        // Gemma's head has nothing to go on without a state.
        let is_blank = |rows: &FloatRows| rows.numbers.iter().all(|&it| it == 0.0);
        let has_cache =
            (self.graph.nodes().iter()).any(|it| it.is_draft() && matches!(it.op, Op::Cache(_)));
        assert!(has_cache || !step.floats.iter().any(is_blank));
        let positions = Vec::from_iter(step.each_position().map(|it| it[0] as usize));
        let mut logits = vec![0.0; real.len()];
        let rows = logits.chunks_mut(VOCABULARY).zip(real.chunks(VOCABULARY));
        for (index, (&row, (logits, real))) in step.outputs.iter().zip(rows).enumerate() {
            let (token, position) = (step.tokens[row as usize], positions[row as usize]);
            // Gemma's head makes all its guesses at one position.
            let ahead = self.text[position..].iter().position(|&it| it == token);
            let next = position + ahead.unwrap_or(0) + 1;
            let is_wrong = is_head && (next % 5 == 0 || next % 7 == 0);
            logits[self.text[next] as usize ^ usize::from(is_wrong)] = 100.0;
            if is_head && position >= PAGE {
                let page = step.page_table(&step.sequences[index], 0)[1];
                log.guesses.entry(page).or_default().extend(real);
                log.widest = log.widest.max(step.sequences.len());
            }
        }
        log.fed += if is_head { 0 } else { step.tokens.len() };
        self.rows = [logits, states];
        let rows = self.rows.iter().map(|rows| Readback::Rows(rows));
        Ok(Outputs(values.into_iter().zip(rows).collect()))
    }

    fn read(&mut self, _: Value) -> Result<&[f32]> {
        Ok(&self.rows[0])
    }

    fn save(&mut self, place: Place, out: &mut Vec<u8>) -> Result<()> {
        self.backend.save(place, out)
    }

    fn restore(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()> {
        self.backend.restore(place, bytes)
    }

    fn state_layout(&self) -> String {
        self.backend.state_layout()
    }
}

type Load = fn(&Program, &Weights, &Capacity) -> Result<Box<dyn Backend>>;

fn on_cpu(program: &Program, weights: &Weights, capacity: &Capacity) -> Result<Box<dyn Backend>> {
    let cpu = CpuDevice::new(cpu::CpuOptions::with_threads(1));
    Ok(Box::new(cpu.load(program, weights, capacity)?))
}

/// Replies read the first `lens` tokens of the reference's prompt, and come by the rest through drafts
/// that are accepted to every length.
fn dictate(
    case: &Case,
    load: Load,
    settings: EngineSettings,
    lens: &[usize],
) -> (Engine, Vec<Answer>, Arc<Mutex<Log>>) {
    let (text, log) = ([&case.tokens[..], &[8, 9, 10]].concat(), Arc::default());
    let shared = (text.clone(), Arc::clone(&log));
    let load = move |model: &_, sizes: &_, _: &dyn Progress| {
        Runtime::load_with(model, sizes, |program, weights, capacity| {
            Ok(Box::new(Dictation {
                backend: load(program, weights, capacity)?,
                graph: program.graph.clone(),
                text: shared.0.clone(),
                log: Arc::clone(&shared.1),
                step: None,
                rows: Default::default(),
            }))
        })
    };
    let engine = Engine::start_with(case.with_head(), settings, "".into(), load, &Silent).unwrap();
    let requests = lens.iter().map(|&len| {
        let mut request = request(&text[..len], 1, LAST_SAMPLED + 5 - len);
        request.sampling.n_probs = None;
        request
    });
    let answers = ask_together(&engine, &Vec::from_iter(requests));
    for (answer, &len) in answers.iter().zip(lens) {
        let tokens = Vec::from_iter(answer.tokens.iter().map(|it| it.0));
        assert_eq!(tokens, text[len..LAST_SAMPLED + 5], "{}", case.name);
    }
    (engine, answers, log)
}

/// Returns the logits of the last three guesses of each of two replies.
fn check_logits(case: &Case, load: Load) -> Vec<Vec<f32>> {
    let (_, answers, log) = dictate(case, load, drafting(3, 5), &[45, 58]);
    let (name, log) = (&case.name, lock(&log));
    let mut fed = 0;
    for answer in answers {
        let usage = answer.finish().usage;
        assert!(
            3 < usage.accepted && usage.accepted < usage.drafted,
            "{name}"
        );
        fed += LAST_SAMPLED + 4 + usage.drafted - usage.accepted;
    }
    assert_eq!(
        (log.fed, log.widest),
        (fed, 2),
        "{name}: no token is read twice"
    );

    let file = std::fs::read(data(&format!("heads/{name}.npy"))).unwrap();
    let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&file[file.len() - 12 * VOCABULARY..]);
    let squares = |numbers: &mut dyn Iterator<Item = f32>| numbers.map(|it| it * it).sum::<f32>();
    let last = |all: &Vec<f32>| all[all.len() - expected.len()..].to_vec();
    let guesses = Vec::from_iter(log.guesses.values().map(last));
    assert_eq!(guesses.len(), 2, "{name}");
    for actual in &guesses {
        let error = squares(&mut actual.iter().zip(&expected).map(|(a, b)| a - b));
        let error = (error / squares(&mut expected.iter().copied())).sqrt();
        assert!(error < 3e-3, "{name}: {error}");
    }
    guesses
}

#[test]
fn each_kind_of_head_gives_the_logits_of_transformers() {
    for case in Case::all() {
        let logits = check_logits(&case, on_cpu);
        assert!(logits[0] == logits[1], "{}", case.name);
    }
}

#[cfg(feature = "gpu")]
#[test]
fn heads_give_those_logits_on_a_gpu_and_across_devices() {
    use kiln_gpu::{Gpu, GpuLoadOptions};

    fn adapter() -> kiln_gpu::Adapter {
        let first = kiln_gpu::adapters().into_iter().next();
        first.expect("no GPU: run scripts/test, or set KILN_SKIP_GPU_TESTS=1")
    }
    let whole: Load = |program, weights, capacity| {
        let gpu = Gpu::load(&adapter(), program, weights, capacity, Default::default());
        Ok(Box::new(gpu?))
    };
    // The head has its embeddings on the CPU, and one of the caches that it attends to.
    let split: Load = |program, weights, capacity| {
        let offload = CpuOffload {
            tables: true,
            experts: 0,
            layers: 3,
        };
        let shares = GpuShares::ByLayers(&[1.0]);
        let placement = LayerMap::of(program, &[]).place(offload, shares, capacity, None);
        let [cpu, gpu] = [DeviceId::Cpu, DeviceId::Gpu(0)];
        let segments = placement.segments(&program.graph, false).into_iter();
        let options = GpuLoadOptions {
            segments: &Vec::from_iter(segments.filter(|it| it.0 == gpu).map(|it| it.1)),
            ..Default::default()
        };
        let share = |device| placement.share(program, device).unwrap();
        let on_gpu = Gpu::load(&adapter(), &share(gpu), weights, capacity, options)?;
        let stages = vec![
            (gpu, Box::new(on_gpu) as _),
            (cpu, on_cpu(&share(cpu), weights, capacity)?),
        ];
        Ok(Box::new(Split::new(program, &placement, stages)))
    };
    if std::env::var_os("KILN_SKIP_GPU_TESTS").is_none_or(|value| value != "1") {
        check_logits(&Case::named("qwen35"), whole);
        check_logits(&Case::named("gemma4"), split);
    }
}

#[test]
fn a_reply_that_was_preempted_drafts_again() {
    for case in ["gemma4", "qwen35"].map(Case::named) {
        let mut settings = drafting(2, 4);
        settings.sizes.context = Some(80);
        let lens = [20, 21, 22, 23].repeat(2);
        let (engine, ..) = dictate(&case, on_cpu, settings, &lens);
        assert!(case.name != "gemma4" || engine.stats().preemptions > 0);
        assert_no_leak(&engine);
    }
}

#[test]
fn a_head_that_does_not_fit_is_left_out() {
    let load = |model: &Compiled, sizes: &_, _: &dyn Progress| match model.signature.drafts {
        true => Err(Error::from(Cause::GpuOutOfMemory {
            gpu: "the card".into(),
            needs: "the model".into(),
            while_loading: true,
        })),
        false => runtime(model, sizes),
    };
    let model = Case::named("gemma4").with_head();
    let engine = Engine::start_with(model, drafting(2, 1), "".into(), load, &Silent).unwrap();
    let usage = ask(&engine, &request(&[9], 1, 5)).finish().usage;
    assert_eq!((usage.generated, usage.drafted), (5, 0));
}

#[test]
fn a_split_names_its_state_alike_and_offloads_the_heads_bulk_first() {
    let case = Case::named("qwen35moe");
    let split = |model: &Compiled| {
        let (program, step) = (&model.program, Sizes::default().step);
        let capacity = Capacity::for_one(program, step, 64);
        let offload = CpuOffload {
            layers: 1,
            ..Default::default()
        };
        let layers = LayerMap::of(program, &[]);
        let placement = layers.place(offload, GpuShares::ByLayers(&[1.0]), &capacity, None);
        let stage = |device| {
            let share = placement.share(program, device).unwrap();
            (
                device,
                on_cpu(&share, &model.weights().unwrap(), &capacity).unwrap(),
            )
        };
        let stages = [DeviceId::Gpu(0), DeviceId::Cpu].map(stage).into();
        let layout = Split::new(program, &placement, stages).state_layout();
        (layout, layers.describe(&placement, DeviceId::Gpu(0)))
    };
    assert_eq!(split(&case.with_head().compiled), split(&case.plain));
}

#[test]
fn a_head_leaves_the_text_as_it_is() {
    let requests = speculation::requests();
    for case in ["qwen35", "gemma4", "glm-dsa", "deepseek4"].map(Case::named) {
        let mut oracle = Oracle::of(opened(case.plain.clone()));
        let expected = Vec::from_iter(requests.iter().map(|it| oracle.answer(it)));
        // With the default settings, a head that is so often wrong falls silent and lags behind.
        for settings in [drafting(4, 3), settings(3)] {
            let engine = start(case.with_head(), settings);
            for (answer, expected) in ask_together(&engine, &requests).iter().zip(&expected) {
                assert_eq!(&answer.tokens, expected, "{}", case.name);
            }
            assert!(engine.stats().drafted_tokens > 0);
            assert_no_leak(&engine);
        }
    }
}

#[test]
fn a_saved_state_serves_with_and_without_the_head() {
    let (case, folder) = (Case::named("glm4moe"), tempfile::tempdir().unwrap());
    let request = request(&case.tokens, 1, 8);
    let model = |has_head| match has_head {
        true => case.with_head(),
        false => opened(case.plain.clone()),
    };
    let expected = Oracle::of(model(false)).answer(&request);
    for writer_has_head in [false, true] {
        let path = folder.path().join(writer_has_head.to_string());
        for has_head in [writer_has_head, !writer_has_head] {
            let engine = start(model(has_head), drafting(2, 1));
            let (file, restored) = StateFile::open(&engine, &path).unwrap();
            let answer = ask(&engine, &request);
            assert_eq!(answer.tokens, expected);
            let is_cached = answer.finish().usage.cached == case.tokens.len() - 1;
            assert_eq!(is_cached, has_head != writer_has_head, "{restored:?}");
            file.save(&engine, case.tokens.clone()).unwrap();
        }
    }
}

#[test]
fn the_cache_of_a_head_goes_wherever_that_of_its_model_does() {
    let case = Case::named("glm4moe");
    let (engine, len) = (start(case.with_head(), settings(1)), case.tokens.len());
    ask(&engine, &request(&case.tokens, 1, 1));
    let pages = engine.between_steps(move |scheduler| {
        let (runtime, scales) = (&mut scheduler.runtime, Arc::default());
        let prefix = crate::prefix_cache::Prefix {
            scales: &scales,
            tokens: &case.tokens,
        };
        let origin = scheduler.cache.origin(scheduler.cache.find(prefix));
        let first = runtime.export(origin.unwrap()).unwrap();
        let expected = first.groups[0].pages.clone();
        // The state comes back from bytes, and then its last page is copied on write.
        let snapshot = &runtime.import(first, len, None).unwrap();
        let mut sequence = runtime.resume(ResumePoint { snapshot, len }).unwrap();
        let shared = runtime.snapshot(&sequence).unwrap();
        assert!(runtime.reserve(&mut sequence, 1).unwrap());
        runtime.discard(shared);
        let snapshot = &runtime.snapshot(&sequence).unwrap();
        let second = runtime.export(ResumePoint { snapshot, len }).unwrap();
        (expected, second.groups[0].pages.clone())
    });
    let (expected, actual) = pages.unwrap();
    assert!(expected == actual);
    // The head's values end a page.
    assert!(actual[0].last_chunk() != Some(&[0; 32]));
}

#[test]
fn a_head_is_refused_by_another_model_and_does_not_run_alone() {
    let head = |name: &str| Gguf::open(&data(&format!("heads/mtp-{name}.gguf"))).unwrap();
    let mut wider = head("gemma4");
    (wider.metadata).set("gemma4-assistant.attention.sliding_window", 99u32);
    for (model, head, expected) in [
        ("qwen35", head("gemma4"), "its architecture is"),
        ("gemma4", wider, "no cache to share"),
    ] {
        let model = Case::named(model).plain;
        let error = model.with_draft_head(Some(head)).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
    for name in ["gemma4", "qwen35"] {
        let error = Compiled::new(head(name), true).err().unwrap();
        assert!(error.to_string().contains("only a draft head"), "{error}");
    }
    let glm = Case::named("glm4moe").plain;
    let mut tensors = Vec::from_iter(glm.gguf.tensors().iter().map(|it| it.info()));
    let table = tensors
        .iter_mut()
        .find(|it| it.name.contains("embed_tokens"));
    table.unwrap().dims[1] = 32;
    let error = crate::models::lower_with_draft_head((&glm.metadata, &tensors), None);
    assert!(error.unwrap_err().to_string().contains("lacks tokens"));
    assert!(compiled("qwen35").with_draft_head(None).unwrap().is_none());
}
