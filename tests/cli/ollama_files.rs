//! Files that Ollama's converter wrote, against what transformers makes of their checkpoints. They
//! come from `scripts/make_ollama_files.py`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use kiln_formats::gguf::{self, Gguf, MetadataValue, StringArray, Tensor};
use serde::Deserialize;

use crate::support::{Array, KL_FLOOR, Kiln, Reference, data, devices_for, kiln};
use crate::zoo::assert_close;

const EMBEDDERS: [&str; 2] = ["bert", "nomic-bert"];
/// The experts of gpt-oss are MXFP4, and a product with those rounds its input to bytes.
const QUANTIZED_KL_LIMIT: f64 = 2e-4;

#[derive(Deserialize)]
struct Manifest {
    text: String,
    models: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    tokens: Vec<u32>,
}

fn manifest() -> Manifest {
    serde_json::from_slice(&fs::read(data("ollama/manifest.json")).unwrap()).unwrap()
}

fn file(name: &str) -> PathBuf {
    data(&format!("ollama/{name}.gguf"))
}

fn expected(name: &str) -> Array {
    Array::read(&data(&format!("ollama/{name}.npy")))
}

/// The KL divergence over the last rows, which are all that a fixture keeps.
fn divergence(command: Kiln, tokens: &[u32], expected: &Array) -> f64 {
    let all = command.array(tokens).numbers;
    expected.mean_kl(&Array {
        shape: expected.shape.clone(),
        numbers: all[all.len() - expected.numbers.len()..].into(),
    })
}

/// Writes a copy of a model with further keys.
fn with_keys(model: &Path, keys: Vec<(&str, MetadataValue)>, folder: &Path) -> PathBuf {
    let (model, path) = (Gguf::open(model).unwrap(), folder.join("edited.gguf"));
    let mut metadata = model.metadata.clone();
    for (key, value) in keys {
        metadata.set(key, value);
    }
    let tensors = Vec::from_iter(model.tensors().iter().map(Tensor::info));
    let fill =
        |index: usize, sink: &mut gguf::TensorSink| sink(model.data(&model.tensors()[index]));
    gguf::write(&path, &metadata, &tensors, fill).unwrap();
    path
}

#[test]
fn every_family_gives_the_logits_of_transformers() {
    for (name, Entry { tokens }) in manifest().models {
        if EMBEDDERS.contains(&&*name) {
            continue;
        }
        let is_quantized = name.starts_with("gptoss");
        let limit = if is_quantized {
            QUANTIZED_KL_LIMIT
        } else {
            KL_FLOOR
        };
        for device in devices_for(&name, "gptoss-old") {
            let command = kiln("logits", file(&name)).flags(&format!("-c 128 --device {device}"));
            let kl = divergence(command, &tokens, &expected(&name));
            assert!(kl <= limit, "{name} on the {device}: KL {kl:.1e}");
        }
    }
}

#[test]
fn every_embedder_gives_the_embedding_of_transformers() {
    for name in EMBEDDERS {
        let command = kiln("embed", file(name)).flags("--no-normalize --device cpu -p");
        let actual: Vec<f32> =
            serde_json::from_str(&command.arg(manifest().text).stdout()).unwrap();
        assert_close(&actual, &expected(name).numbers, name);
    }
}

#[test]
fn every_vocabulary_gives_the_ids_of_its_tokenizer() {
    let Manifest { text, models } = manifest();
    for (name, Entry { tokens }) in models {
        let command = kiln("tokenize", file(&name)).arg("-p").arg(&text);
        let (ids, warnings) = command.succeeds();
        let ids: Vec<u32> = serde_json::from_str(&ids).unwrap();
        assert_eq!((ids, &*warnings), (tokens, ""), "{name}");
    }
}

#[test]
fn an_adapter_gives_the_logits_of_the_merged_model() {
    for name in ["llama", "gemma2"] {
        let (adapter, tokens) = (format!("{name}-lora"), &manifest().models[name].tokens);
        let command = kiln("logits", file(name)).flags("--device cpu --lora");
        let kl = divergence(command.arg(file(&adapter)), tokens, &expected(&adapter));
        assert!(kl <= KL_FLOOR, "{name}: KL {kl:.1e}");
    }
}

#[test]
fn keys_of_ollamas_converter_change_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let llama = vec![
        ("llama.attention.head_dim", 16u32.into()),
        ("llama.rope.scaling.type", "".into()),
        ("llama.rope.scaling.original_context_length", 0u32.into()),
        ("llama.source_quantization", "hf_fp8".into()),
        ("llama.quantize.imatrix.file", "a.dat".into()),
    ];
    let ministral = vec![("mistral3.rope.scaling.mscale", 1f32.into())];
    for (name, keys) in [("llama", llama), ("ministral3", ministral)] {
        let mut reference = Reference::named("zoo", name);
        reference.model = with_keys(&reference.model, keys, folder.path());
        reference.check_logits("--device cpu");
    }
}

#[test]
fn an_unknown_key_is_refused_with_the_flag_that_overrides_that() {
    let folder = tempfile::tempdir().unwrap();
    for (key, value) in [
        ("llama.from_the_future", 2f32.into()),
        ("llama.from_the_future", true.into()),
        (
            "llama.from_the_future",
            StringArray::from_iter(["a"]).into(),
        ),
        ("prism.hadamard.enabled", true.into()),
    ] {
        let mut reference = Reference::named("zoo", "llama");
        reference.model = with_keys(&reference.model, vec![(key, value)], folder.path());
        let flag = format!("--override-kv {key}=bool:false");
        kiln("ir", &reference.model).fails(1, &flag);
        reference.check_logits(&format!("--device cpu {flag}"));
    }
    let keys = vec![("llama.$(reboot)", 1u32.into())];
    let model = with_keys(&data("zoo/llama.gguf"), keys, folder.path());
    kiln("ir", model).fails(1, "--override-kv KEY=bool:false");
}
