use std::path::PathBuf;

use kiln_base::progress::Silent;
use kiln_formats::gguf::{self, TensorInfo};
use kiln_formats::quant::F32;
use kiln_ir::Bounds;

use super::*;
use crate::compile::Compiled;
use crate::runtime::{DeviceChoice, DeviceOptions, DeviceSet, Feed, Runtime, Sizes};

const ALPHA: f32 = 3.0;

/// Each tensor's dimensions and numbers.
type Arrays = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

fn zoo(name: &str) -> Gguf {
    let path = format!(
        "{}/../../tests/data/zoo/{name}.gguf",
        env!("CARGO_MANIFEST_DIR")
    );
    Gguf::open(Path::new(&path)).unwrap()
}

fn decoded(model: &Gguf) -> Arrays {
    let decode = |tensor: &Tensor| {
        let mut numbers = vec![0.0; tensor.dims.iter().product()];
        tensor.format.decode(model.data(tensor), &mut numbers);
        (tensor.name.clone(), (tensor.shape().to_vec(), numbers))
    };
    model.tensors().iter().map(decode).collect()
}

fn write(path: PathBuf, metadata: &Metadata, arrays: &Arrays) -> PathBuf {
    let infos = Vec::from_iter(arrays.iter().map(|(name, (dims, _))| TensorInfo {
        name: name.clone(),
        dims: dims.clone(),
        format: &F32,
    }));
    gguf::write(&path, metadata, &infos, |index, sink| {
        sink(bytemuck::cast_slice(&arrays[&infos[index].name].1))
    })
    .unwrap();
    path
}

/// Makes an adapter for every matrix, and adds its product to `merged`.
fn train(model: &Gguf, merged: &mut Arrays, rank: usize, scale: f32, folder: &Path) -> LoraAdapter {
    let (mut rng, mut factors) = (fastrand::Rng::with_seed(rank as u64), Arrays::new());
    let is_tied = model.tensor(OUTPUT).is_none();
    for Tensor { name, dims, .. } in model.tensors() {
        let ([cols, rows, stack, _], is_table) = (*dims, name == EMBEDDINGS);
        if rows == 1 || !name.ends_with(".weight") || is_table && is_tied {
            continue;
        }
        let mut random = |count| Vec::from_iter((0..count).map(|_| 0.2 * (rng.f32() - 0.5)));
        let (right, left) = (random(stack * rank * cols), random(stack * rows * rank));
        for (index, weight) in merged.get_mut(name).unwrap().1.iter_mut().enumerate() {
            let (row, col) = (index / cols, index % cols);
            let place = |r| {
                if is_table {
                    col * rank + r
                } else {
                    (row / rows * rank + r) * cols + col
                }
            };
            let sum: f32 = (0..rank)
                .map(|r| left[row * rank + r] * right[place(r)])
                .sum();
            *weight += scale * ALPHA / rank as f32 * sum;
        }
        let [a, b] = match is_table {
            true => [(vec![rank, rows], left), (vec![rank, cols], right)],
            false => [
                (vec![cols, rank, stack], right),
                (vec![rank, rows, stack], left),
            ],
        };
        factors.extend([(format!("{name}.lora_a"), a), (format!("{name}.lora_b"), b)]);
    }
    let mut metadata = Metadata::default();
    metadata.set(
        "general.architecture",
        models::architecture(&model.metadata).unwrap(),
    );
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    metadata.set("adapter.lora.alpha", ALPHA);
    LoraAdapter::open(
        &write(folder.join(format!("{rank}.gguf")), &metadata, &factors),
        scale,
    )
    .unwrap()
}

/// Of a prompt, and then of one more token.
fn logits(model: &Compiled, device: DeviceChoice) -> Vec<f32> {
    let sizes = Sizes {
        context: Some(32),
        longest: None,
        step: Bounds {
            tokens: 20,
            outputs: 20,
        },
        sequences: 1,
        pool: None,
        caps_context: false,
        cache_types: Default::default(),
    };
    let options = DeviceOptions::new(device, kiln_cpu::CpuOptions::with_threads(1));
    let probe = kiln_backend::conformance::Probe::new([&model.program.graph], sizes.cache_types);
    let devices = DeviceSet::open(&options, &probe, &Silent).unwrap();
    let mut runtime = Runtime::load(model, &devices, &sizes, &Silent).unwrap();
    let (mut sequence, mut logits) = (runtime.begin().unwrap(), Vec::new());
    for tokens in [&Vec::from_iter((0..20).map(|n| n * 17))[..], &[5]] {
        let (sequence, outputs) = (&mut sequence, tokens.len());
        runtime
            .submit(
                &mut [Feed::new(sequence, tokens, outputs)],
                Default::default(),
            )
            .unwrap();
        logits.extend(runtime.wait().unwrap().first().rows());
    }
    logits
}

/// Relative to the size of `expected`.
fn distance(found: &[f32], expected: &[f32]) -> f32 {
    let errors = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2));
    (errors.sum::<f32>() / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
}

#[test]
fn adapters_give_the_logits_of_the_merged_weights() {
    let has_gpu = cfg!(feature = "gpu")
        && std::env::var_os("KILN_SKIP_GPU_TESTS").is_none_or(|value| value != "1");
    // Plain weights, fused ones, and stacks of experts and of heads.
    for name in ["llama", "gptneox", "deepseek-v2"] {
        let (folder, model) = (tempfile::tempdir().unwrap(), zoo(name));
        let compile = |file: &str, arrays: &Arrays| {
            let path = write(folder.path().join(file), &model.metadata, arrays);
            Compiled::new(Gguf::open(&path).unwrap(), true).unwrap()
        };
        let mut merged = decoded(&model);
        let base = compile("base", &merged);
        let adapters = [(8, 1.0), (3, -0.5)];
        let adapters =
            adapters.map(|(rank, scale)| train(&model, &mut merged, rank, scale, folder.path()));
        let expected = logits(&compile("merged", &merged), DeviceChoice::Cpu);
        assert!(
            distance(&logits(&base, DeviceChoice::Cpu), &expected) > 0.05,
            "{name}"
        );

        // A software GPU takes a minute to compile the kernels of each model.
        let has_gpu = has_gpu && name == "llama";
        let adapted = base.with_adapters(adapters.into()).unwrap();
        for device in [DeviceChoice::Cpu]
            .into_iter()
            .chain(has_gpu.then_some(DeviceChoice::Gpus(vec![0])))
        {
            let error = distance(&logits(&adapted, device.clone()), &expected);
            assert!(error < 2e-3, "{name} on {device:?}: {error}");
        }
    }
}

#[test]
fn requests_in_one_step_each_get_their_own_scales() {
    use crate::tests::{Oracle, ask_together, model, request, settings, start};
    for name in ["llama", "mixtral"] {
        let (folder, gguf) = (tempfile::tempdir().unwrap(), zoo(name));
        let adapters =
            [4, 2].map(|rank| train(&gguf, &mut decoded(&gguf), rank, 1.0, folder.path()));
        let with = |scales: [f32; 2]| {
            let scaled = adapters.iter().zip(scales).map(|(it, scale)| LoraAdapter {
                scale,
                ..it.clone()
            });
            let mut model = model(name);
            model.compiled = model.compiled.with_adapters(scaled.collect()).unwrap();
            model
        };
        let (all, prompt) = (
            [[1.0, 0.5], [0.0, 0.0], [0.0, -2.0]],
            Vec::from_iter(10..110),
        );
        let requests = all.map(|scales| crate::Request {
            adapter_scales: Some(scales.into()).filter(|_| scales != all[0]),
            ..request(&prompt, 1, 6)
        });
        let engine = start(with(all[0]), settings(3));
        // The second round finds the first's state in the cache, for the right scales only.
        for answers in [(); 2].map(|()| ask_together(&engine, &requests)) {
            assert!(
                answers[0].tokens != answers[1].tokens && answers[1].tokens != answers[2].tokens
            );
            for (answer, scales) in answers.iter().zip(all) {
                let expected = Oracle::of(with(scales)).answer(&requests[0]);
                type Scored = (u32, Option<f32>);
                let is_close = |(a, b): (&Scored, &Scored)| {
                    a.0 == b.0 && (a.1.unwrap() - b.1.unwrap()).abs() < 2e-3
                };
                assert!(
                    answer.tokens.iter().zip(&expected).all(is_close),
                    "{name} at {scales:?}"
                );
            }
        }
    }
}

#[test]
fn another_models_adapter_is_refused() {
    let (folder, model) = (tempfile::tempdir().unwrap(), zoo("mixtral"));
    let adapter = train(&model, &mut decoded(&model), 2, 1.0, folder.path());
    for (other, expected) in [
        ("qwen2", "architecture is `llama`"),
        ("llama", "has no `blk.0."),
    ] {
        let other = Compiled::new(zoo(other), true).unwrap();
        let error = other.with_adapters(vec![adapter.clone()]).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
    let mut narrower = adapter.clone();
    narrower
        .factors
        .values_mut()
        .for_each(|[a, _]| a.dims[0] -= 1);
    let error = Compiled::new(zoo("mixtral"), true)
        .unwrap()
        .with_adapters(vec![narrower]);
    assert!(error.err().unwrap().to_string().contains("another shape"));
    let error = LoraAdapter::open(model.path(), 1.0).err().unwrap();
    assert!(error.to_string().contains("not a LoRA adapter"));
}

#[test]
fn an_adapter_for_a_table_of_n_grams_is_refused() {
    let (folder, model) = (tempfile::tempdir().unwrap(), zoo("../frontier/qwen4exp"));
    let mut adapter = train(&model, &mut decoded(&model), 2, 1.0, folder.path());
    (adapter.factors).retain(|name, _| name == "per_layer_token_embd.weight");
    let compiled = Compiled::new(model, true).unwrap();
    let error = compiled.with_adapters(vec![adapter]).err().unwrap();
    assert!(error.to_string().contains("no product uses"), "{error}");
}
