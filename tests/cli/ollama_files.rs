//! Files that Ollama's converter wrote, against what transformers makes of their checkpoints. They
//! come from `scripts/make_ollama_files.py`, and those in `towers` from `make_ollama_towers.py`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use kiln_formats::gguf::{self, Gguf, MetadataValue, StringArray, Tensor, TensorInfo};
use kiln_formats::quant::{Encoder, F32, Q8_0};
use serde::Deserialize;

use crate::support::{Array, KL_FLOOR, Kiln, Reference, data, devices_for, kiln};
use crate::zoo::assert_close;

const EMBEDDERS: [&str; 2] = ["bert", "nomic-bert"];
/// The experts of gpt-oss are MXFP4, and a product with those rounds its input to bytes.
const QUANTIZED_KL_LIMIT: f64 = 2e-4;
/// Q8_0 also rounds its inputs to bytes. A mirrored picture is 40 times further off than this.
const QUANTIZED_TOWER_KL_LIMIT: f64 = 1e-2;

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
    last_rows_divergence(&command.array(tokens), expected)
}

fn last_rows_divergence(all: &Array, expected: &Array) -> f64 {
    let all = &all.numbers;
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
fn a_default_pre_tokenizer_stands_for_that_of_the_family() {
    let (Manifest { text, models }, folder) = (manifest(), tempfile::tempdir().unwrap());
    for name in ["laguna", "lfm2", "lfm2moe", "nemotron_h", "nemotron_h_moe"] {
        let keys = vec![("tokenizer.ggml.pre", "default".into())];
        let command = kiln("tokenize", with_keys(&file(name), keys, folder.path()));
        let ids: Vec<u32> = serde_json::from_str(&command.arg("-p").arg(&text).stdout()).unwrap();
        assert_eq!(ids, models[name].tokens, "{name}");
    }
}

/// The file lacks gpt-oss's original context, which then follows from its own factor.
#[test]
fn repeating_the_rope_scale_of_gpt_oss_changes_nothing() {
    let tokens = &manifest().models["gptoss"].tokens;
    let command = kiln("logits", file("gptoss")).flags("-c 128 --device cpu --rope-scale 4");
    let kl = divergence(command, tokens, &expected("gptoss"));
    assert!(kl <= QUANTIZED_KL_LIMIT, "KL {kl:.1e}");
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

#[derive(Deserialize)]
struct MediaCase {
    prompt: String,
    media: Vec<String>,
    positions: usize,
}

fn media_cases() -> BTreeMap<String, MediaCase> {
    serde_json::from_slice(&fs::read(data("ollama/towers/manifest.json")).unwrap()).unwrap()
}

fn with_towers(name: &str) -> PathBuf {
    file(&format!("towers/{name}"))
}

/// The command that gives `model` the prompt and the media of the case `name`.
fn media_logits(name: &str, model: &Path, output: &Path) -> Kiln {
    let MediaCase { prompt, media, .. } = &media_cases()[name];
    let command = kiln("logits", model).flags("-c 512 -o").arg(output);
    let add =
        |command: Kiln, file| (command.arg("--media")).arg(data(&format!("ollama/towers/{file}")));
    media.iter().fold(command.arg("-p").arg(prompt), add)
}

#[track_caller]
fn check_media(name: &str, model: &Path, device: &str, limit: f64) {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.npy");
    let command = media_logits(name, model, &output);
    assert_eq!(command.arg("--device").arg(device).succeeds().1, "");
    let (all, expected) = (Array::read(&output), expected(&format!("towers/{name}")));
    assert_eq!(all.shape[0], media_cases()[name].positions, "{name}");
    let kl = last_rows_divergence(&all, &expected);
    assert!(kl <= limit, "{name} on the {device}: KL {kl:.1e}");
}

type Tensors = BTreeMap<String, (TensorInfo, Vec<u8>)>;

/// Writes a copy of a model with other tensors.
fn with_tensors(model: &Path, folder: &Path, edit: impl FnOnce(&mut Tensors)) -> PathBuf {
    let (model, path) = (Gguf::open(model).unwrap(), folder.join("edited.gguf"));
    let entry = |it: &Tensor| (it.name.clone(), (it.info(), model.data(it).to_vec()));
    let mut tensors = model.tensors().iter().map(entry).collect();
    edit(&mut tensors);
    let (infos, bytes): (Vec<_>, Vec<_>) = tensors.into_values().unzip();
    let fill = |index: usize, sink: &mut gguf::TensorSink| sink(&bytes[index]);
    gguf::write(&path, &model.metadata, &infos, fill).unwrap();
    path
}

#[test]
fn the_towers_inside_a_model_give_the_logits_of_transformers() {
    for name in media_cases().keys() {
        for device in devices_for(name, "") {
            check_media(name, &with_towers(name), device, KL_FLOOR);
        }
    }
}

#[test]
fn a_tower_may_be_quantised() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["mistral3", "qwen3vl"] {
        let model = with_tensors(&with_towers(name), folder.path(), |tensors| {
            for (info, bytes) in tensors.values_mut() {
                let is_towers = info.name.starts_with("v.") || info.name.starts_with("mm.");
                if is_towers && info.dims.len() == 2 && info.dims[0].is_multiple_of(32) {
                    let mut numbers = vec![0.0; info.dims.iter().product()];
                    info.format.decode(bytes, &mut numbers);
                    info.format = &Q8_0;
                    *bytes = vec![0; info.bytes()];
                    Encoder::of(&Q8_0).unwrap().encode(&numbers, bytes);
                }
            }
        });
        check_media(name, &model, "cpu", QUANTIZED_TOWER_KL_LIMIT);
    }
}

#[test]
fn the_bounds_of_gemma_4s_linears_may_be_one_tensor() {
    let folder = tempfile::tempdir().unwrap();
    let model = with_tensors(&with_towers("gemma4"), folder.path(), |tensors| {
        let mut packed = Vec::new();
        for layer in 0..2 {
            for linear in "attn_q attn_k attn_v attn_out ffn_gate ffn_up ffn_down".split(' ') {
                for bound in ["input_min", "input_max", "output_min", "output_max"] {
                    let name = format!("v.blk.{layer}.{linear}.{bound}");
                    packed.extend(tensors.remove(&name).unwrap().1);
                }
            }
        }
        // The last four are the projection's, which does not clip.
        packed.extend([0; 16]);
        let info = TensorInfo {
            name: "v.clamp_data".into(),
            dims: vec![packed.len() / 4],
            format: &F32,
        };
        tensors.insert(info.name.clone(), (info, packed));
    });
    check_media("gemma4", &model, "cpu", KL_FLOOR);
}

#[test]
fn a_towers_key_that_the_converter_did_not_know_has_the_published_value() {
    let folder = tempfile::tempdir().unwrap();
    let keys = vec![
        ("mistral3.spatial_merge_size", 0u32.into()),
        ("mistral3.vision.attention.layer_norm_epsilon", 0f32.into()),
        ("mistral3.vision.image_mean", [0f32; 0][..].into()),
    ];
    let model = with_keys(&with_towers("mistral3"), keys, folder.path());
    check_media("mistral3", &model, "cpu", KL_FLOOR);
}

#[test]
fn a_model_that_does_not_split_pictures_gets_no_tiles() {
    let folder = tempfile::tempdir().unwrap();
    let keys = vec![("lfm2.vision.do_image_splitting", false.into())];
    let model = with_keys(&with_towers("lfm2"), keys, folder.path());
    let output = folder.path().join("out.npy");
    let command = media_logits("lfm2", &model, &output);
    command.flags("--device cpu").succeeds();
    // Each of the six tiles has a marker and 16 rows, and the thumbnail has a marker.
    let positions = media_cases()["lfm2"].positions - 6 * 17 - 1;
    assert_eq!(Array::read(&output).shape[0], positions);
}

#[test]
fn a_tower_with_impossible_keys_is_refused_in_one_line() {
    let folder = tempfile::tempdir().unwrap();
    for (name, key, expected) in [
        ("gemma3", "mm.tokens_per_image", "merging is impossible"),
        ("lfm2", "vision.max_image_tokens", "max_image_tokens"),
        ("mistral3", "vision.attention.head_count", "wrong shape"),
        ("qwen25vl", "vision.block_count", "block_count"),
    ] {
        let key = format!("{name}.{key}");
        let keys = vec![(&*key, u32::MAX.into())];
        let model = with_keys(&with_towers(name), keys, folder.path());
        let command = media_logits(name, &model, &folder.path().join("out.npy"));
        (command.flags("--device cpu --mmproj").arg(&model)).fails(1, expected);
    }
}

#[test]
fn a_plan_keeps_the_towers_of_its_model() {
    for (name, flags) in [("gemma4", ""), ("qwen3vl", "--pack")] {
        let folder = tempfile::tempdir().unwrap();
        let [model, plan] = ["model.gguf", "model.kiln"].map(|it| folder.path().join(it));
        fs::copy(with_towers(name), &model).unwrap();
        let command = kiln("compile", &model).flags(flags);
        command.arg("-o").arg(&plan).succeeds();
        if flags == "--pack" {
            fs::remove_file(model).unwrap();
        }
        check_media(name, &plan, "cpu", KL_FLOOR);
    }
}

#[test]
fn a_model_with_an_unsupported_tower_compiles_without_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["glmocr", "llama4"] {
        let command = kiln("compile", file(name)).arg("-o");
        let (summary, warnings) = command.arg(folder.path().join(name)).succeeds();
        assert!(!summary.contains("projector") && warnings.is_empty());
    }
}
