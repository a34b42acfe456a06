//! `kiln perplexity` and `kiln imatrix`.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::{Kiln, data, devices, kiln};

fn over_text(command: &str, model: &str) -> Kiln {
    kiln(command, data(model))
        .arg("-f")
        .arg(data("calibration/text.txt"))
}

fn json(command: Kiln) -> Value {
    serde_json::from_str(&command.arg("--json").stdout()).unwrap()
}

#[track_caller]
fn assert_close(actual: &Value, expected: f64) {
    let ratio = actual.as_f64().unwrap() / expected;
    assert!((ratio - 1.0).abs() < 0.005, "{actual} against {expected}");
}

#[test]
fn perplexities_are_llama_perplexitys() {
    for device in devices() {
        let command = over_text("perplexity", "zoo/mistral.gguf")
            .flags("-c 64 --device")
            .arg(device);
        let report = json(command.arg("--kl-against").arg(data("zoo/llama.gguf")));
        assert_eq!(report["tokens"], 3 * 31);
        assert_close(&report["perplexity"]["value"], 2562.51);
        assert_close(&report["reference_perplexity"]["value"], 4595.39);
        assert_close(&report["reference_perplexity"]["standard_error"], 1102.29);
    }
}

#[test]
fn a_text_from_windows_in_long_chunks_scores_as_in_llama_perplexity() {
    let folder = tempfile::tempdir().unwrap();
    let (path, text) = (
        folder.path().join("text"),
        fs::read_to_string(data("calibration/text.txt")).unwrap(),
    );
    let saved = format!("\u{FEFF}{text}{text}")
        .replace('\r', "")
        .replace('\n', "\r\n");
    fs::write(
        &path,
        Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes)),
    )
    .unwrap();
    let model = data("formats/f16.gguf");
    let command = kiln("perplexity", &model)
        .flags("--device cpu -c 320 -f")
        .arg(path);
    let report = json(command.arg("--kl-against").arg(model));
    assert_close(&report["perplexity"]["value"], 1846.96);
    assert_eq!(
        (&report["kl"]["value"], &report["same_top_token"]),
        (&0.0.into(), &1.0.into())
    );
}

#[test]
fn what_cannot_be_scored_gets_one_line() {
    let perplexity = |model, flags| {
        over_text("perplexity", model)
            .flags("--device cpu")
            .flags(flags)
    };
    perplexity("zoo/llama.gguf", "").fails(1, "one chunk needs 512");
    perplexity("zoo/llama.gguf", "-c 2").fails(1, "use -c 3 or more");
    perplexity("zoo/llama.gguf", "--chunks 0").fails(2, "--chunks");
    perplexity("zoo/llama.gguf", "--kl-divergence").fails(2, "--kl-against");
    perplexity("zoo/bert.gguf", "-c 8").fails(1, "kiln embed");
    perplexity("zoo/llama.gguf", "--kl-against")
        .arg(data("formats/f16.gguf"))
        .fails(1, "another vocabulary");
}

#[test]
fn an_imatrix_replaces_only_another_imatrix() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.gguf");
    let to = |output: &Path| {
        over_text("imatrix", "zoo/mixtral.gguf")
            .flags("-c 64 -o")
            .arg(output)
    };
    for _ in 0..2 {
        assert!(to(&output).stdout().contains("24 tensors, 192 tokens"));
    }
    to(&folder.path().join("absent/out.gguf")).fails(1, "cannot write");
    let other = folder.path().join("tokenizer.json");
    fs::write(&other, "{}").unwrap();
    to(&other).fails(1, "not a GGUF to replace");
    fs::copy(data("zoo/llama.gguf"), &output).unwrap();
    to(&output).fails(1, "is a model");
    let on_itself = kiln("imatrix", data("zoo/llama.gguf"))
        .arg("-f")
        .arg(&output)
        .arg("-o");
    on_itself.arg(&output).fails(1, "would replace the input");
}
