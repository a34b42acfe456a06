//! `kiln convert`, against what transformers makes of `tests/data/checkpoints`.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::support::{Kiln, data, kiln};

/// The values are around 1, and the cache rounds keys and values to f16.
const TOLERANCE: f32 = 0.01;

#[derive(Deserialize)]
struct Expected {
    text: String,
    ids: Vec<u32>,
    #[serde(flatten)]
    output: Output,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Output {
    LastLogits(Vec<f32>),
    Embedding(Vec<f32>),
    Scores(Vec<f32>),
}

pub fn checkpoint(name: &str) -> PathBuf {
    data("checkpoints").join(name)
}

/// Copies a folder and all that is under it.
pub fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        match from.is_dir() {
            true => copy(&from, &to),
            false => drop(fs::copy(from, to).unwrap()),
        }
    }
}

/// As on a full disk, a write fails once a file has some kilobytes.
#[cfg(unix)]
pub fn with_tiny_disk(Kiln(command): Kiln) -> Kiln {
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"trap "" XFSZ; ulimit -f 8; exec "$0" "$@""#]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    Kiln(shell)
}

fn convert(source: &Path, output: &Path) -> Kiln {
    kiln("convert", source).arg("-o").arg(output)
}

/// The largest difference from transformers' output. The token ids have to be the same.
fn error_of(name: &str, kind: &str) -> f32 {
    let folder = tempfile::tempdir().unwrap();
    let mut model = folder.path().join("model.gguf");
    let command = convert(&checkpoint(name), &model).arg("--type").arg(kind);
    if command.succeeds().1.contains("stay in MXFP4") {
        // A product with quantised weights rounds its input too, which transformers does not.
        let decoded = folder.path().join("decoded.gguf");
        let command = kiln("quantize", &model).arg(&decoded).arg(kind);
        command.arg("--allow-requantize").succeeds();
        model = decoded;
    }
    let expected = fs::read(checkpoint(name).join("expected.json")).unwrap();
    let Expected { text, ids, output } = serde_json::from_slice(&expected).unwrap();

    let found = kiln("tokenize", &model).arg("-p").arg(text).stdout();
    assert_eq!(found.trim(), format!("{ids:?}"), "{name}");
    let (command, expected) = match output {
        Output::LastLogits(logits) => (kiln("logits", &model), logits),
        Output::Embedding(mean) if checkpoint(name).join("modules.json").exists() => {
            (kiln("embed", &model).arg("--no-normalize"), mean)
        }
        Output::Embedding(mean) => {
            let command = kiln("embed", &model).flags("--no-normalize --pooling mean");
            (command, mean)
        }
        Output::Scores(scores) => (kiln("embed", &model), scores),
    };
    let found = command.flags("--device cpu").array(&ids).numbers;
    let pairs = found[found.len() - expected.len()..].iter().zip(expected);
    pairs
        .map(|(a, b)| (a - b).abs())
        .max_by(f32::total_cmp)
        .unwrap()
}

#[test]
fn every_family_gives_transformers_token_ids_and_outputs() {
    let folders = data("checkpoints").read_dir().unwrap();
    let names = folders.map(|folder| folder.unwrap().file_name().into_string().unwrap());
    // A draft head gives nothing without its model.
    let names = names.filter(|name| name != "gemma4-assistant");
    let mut errors: Vec<_> = names.map(|name| (error_of(&name, "F32"), name)).collect();
    errors.retain(|(error, _)| !(..TOLERANCE).contains(error));
    assert_eq!(errors, []);
}

#[test]
fn experts_and_transposed_matrices_are_quantised_too() {
    for name in ["qwen3moe", "gpt2"] {
        let error = error_of(name, "q8_0");
        assert!((TOLERANCE / 10.0..0.2).contains(&error), "{name}: {error}");
    }
}

#[test]
fn a_draft_head_is_kept_unless_the_flag_says_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("out.gguf");
    for (flags, is_kept) in [("--type f16", true), ("--no-mtp", false)] {
        let command = convert(&checkpoint("qwen35-mtp"), &model).flags(flags);
        assert!(!command.succeeds().1.contains("draft head"));
        let gguf = kiln_formats::gguf::Gguf::open(&model).unwrap();
        let key = gguf.metadata.value("qwen35.nextn_predict_layers");
        let tensor = gguf.tensor("blk.2.nextn.eh_proj.weight");
        assert_eq!([key.is_some(), tensor.is_some()], [is_kept; 2]);
    }
}

#[test]
fn rows_that_do_not_fit_the_type_fall_back_with_a_notice() {
    let folder = tempfile::tempdir().unwrap();
    let command = convert(&checkpoint("llama"), &folder.path().join("out.gguf"));
    let (stdout, stderr) = command.flags("--type q4_k_m").succeeds();
    assert!(stdout.contains("Q4_K_M") && stderr.contains("instead of Q4_K"));
}

#[test]
fn a_wrong_source_or_type_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.gguf");
    convert(&data("zoo/llama.gguf"), &output).fails(1, "kiln quantize");
    convert(folder.path(), &output).fails(1, "no GGUF or safetensors");
    convert("owner/repo:Q8_0".as_ref(), &output).fails(1, "--type");
    (convert(&checkpoint("llama"), &output).flags("--type q9")).fails(2, "Q4_K_M");
    assert!(!output.exists());
}

#[test]
fn an_input_is_never_the_output() {
    let folder = tempfile::tempdir().unwrap();
    copy(&checkpoint("qwen2"), folder.path());
    for name in ["model.safetensors", "./config.json"] {
        convert(folder.path(), &folder.path().join(name)).fails(1, "give the output another name");
        let read = |folder: &Path| fs::read(folder.join(name)).unwrap();
        assert_eq!(read(folder.path()), read(&checkpoint("qwen2")));
    }
    convert(folder.path(), folder.path()).fails(1, "give the output another name");
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_earlier_output_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.gguf");
    fs::write(&output, "GGUF of old").unwrap();
    with_tiny_disk(convert(&checkpoint("llama"), &output)).fails(1, "free some disk space");
    assert_eq!(fs::read(&output).unwrap(), b"GGUF of old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_cross_encoder_keeps_its_pooler_and_its_classifier() {
    use safetensors::tensor::TensorView;
    use safetensors::{Dtype, SafeTensors};

    let folder = tempfile::tempdir().unwrap();
    let (source, model) = (folder.path().join("in"), folder.path().join("out.gguf"));
    copy(&checkpoint("bert"), &source);
    fs::remove_dir_all(source.join("1_Pooling")).unwrap();
    fs::remove_file(source.join("modules.json")).unwrap();
    let config = fs::read(source.join("config.json")).unwrap();
    let mut config: serde_json::Value = serde_json::from_slice(&config).unwrap();
    config["architectures"] = serde_json::json!(["BertForSequenceClassification"]);
    config["id2label"] = serde_json::json!({ "0": "relevance" });
    fs::write(source.join("config.json"), config.to_string()).unwrap();

    // A pooler that ignores its input, so the score can be worked out by hand.
    let width = config["hidden_size"].as_u64().unwrap() as usize;
    let head = [
        ("pooler.dense.weight", vec![width, width], 0.0f32),
        ("pooler.dense.bias", vec![width], 0.5),
        ("classifier.weight", vec![1, width], 0.25),
        ("classifier.bias", vec![1], -1.0),
    ];
    let head =
        head.map(|(name, shape, x)| (name, x.to_le_bytes().repeat(shape.iter().product()), shape));
    let encoder = fs::read(source.join("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&encoder).unwrap().tensors();
    tensors.retain(|(name, _)| !name.contains("pooler"));
    for (name, bytes, shape) in &head {
        tensors.push((
            name.to_string(),
            TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap(),
        ));
    }
    fs::write(
        source.join("model.safetensors"),
        safetensors::serialize(tensors, None).unwrap(),
    )
    .unwrap();

    convert(&source, &model).flags("--type f32").succeeds();
    let score = kiln("embed", &model)
        .flags("--device cpu")
        .array(&[2, 9, 3])
        .numbers;
    assert!(
        (score[0] - (width as f32 * 0.25 * 0.5f32.tanh() - 1.0)).abs() < 1e-4,
        "{score:?}"
    );
}

#[test]
fn a_text_ends_with_the_token_that_the_post_processor_adds() {
    let folder = tempfile::tempdir().unwrap();
    let (source, model) = (folder.path().join("in"), folder.path().join("out.gguf"));
    copy(&checkpoint("qwen3"), &source);
    let path = source.join("tokenizer.json");
    let mut tokenizer: serde_json::Value =
        serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let mut added = tokenizer["added_tokens"].as_array().unwrap().iter();
    let id = added
        .find(|token| token["content"] == "<|endoftext|>")
        .unwrap()["id"]
        .clone();
    tokenizer["post_processor"] = serde_json::json!({
        "type": "TemplateProcessing",
        "single": [{ "Sequence": { "id": "A" } }, { "SpecialToken": { "id": "<|endoftext|>" } }],
    });
    fs::write(path, tokenizer.to_string()).unwrap();
    convert(&source, &model).succeeds();
    assert!(
        kiln("tokenize", &model)
            .arg("hi")
            .stdout()
            .ends_with(&format!(" {id}]\n"))
    );
}
