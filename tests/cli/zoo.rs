//! Tiny random-weight models of every family, against what transformers makes of them.

use std::fs;

use serde::Deserialize;

use crate::support::{Array, KL_FLOOR, Reference, data, devices, devices_for, kiln};

/// Rounding the cache to f16 moves a number by up to a quarter of this.
const EMBEDDING_TOLERANCE: f32 = 3e-3;

/// Between them, every operation.
const GPU_SAMPLE: &str = "llama gpt2 gemma4-moe gpt-oss deepseek-v3 granitehybrid-moe qwen35";

/// The operations that only newer families have.
const FRONTIER_GPU_SAMPLE: &str = "qwen4exp";

/// An entry in the manifest of `zoo-extra`: logits for `tokens`, or else a result for `arguments`.
#[derive(Deserialize)]
struct Extra {
    name: String,
    gguf: String,
    expected: String,
    #[serde(default)]
    tokens: Vec<u32>,
    /// With more than one, only the last rows of the logits are kept.
    #[serde(default)]
    repeats: usize,
    #[serde(default)]
    arguments: Vec<String>,
}

impl Extra {
    fn all() -> Vec<Self> {
        let manifest = fs::read(data("zoo-extra/manifest.json")).unwrap();
        let mut manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
        serde_json::from_value(manifest["models"].take()).unwrap()
    }

    fn expected(&self) -> Array {
        Array::read(&data("zoo-extra").join(&self.expected))
    }

    fn check_logits(&self, flags: &str) {
        let command = kiln("logits", data("zoo-extra").join(&self.gguf)).flags(flags);
        let (all, expected) = (
            command.array(&self.tokens.repeat(self.repeats)),
            self.expected(),
        );
        let last = Array {
            shape: expected.shape.clone(),
            numbers: all.numbers[all.numbers.len() - expected.numbers.len()..].into(),
        };
        let kl = expected.mean_kl(&last);
        assert!(kl <= KL_FLOOR, "{} {flags}: KL {kl:.1e}", self.name);
    }
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], name: &str) {
    assert_eq!(actual.len(), expected.len(), "{name}");
    for (actual, expected) in actual.iter().zip(expected) {
        let is_close = (actual - expected).abs() <= EMBEDDING_TOLERANCE;
        assert!(is_close, "{name}: {actual} is not {expected}");
    }
}

/// A prompt and single tokens take different kernels, and uneven chunks carry state between them.
fn check_zoo(batch: impl Fn(&str, &str) -> usize) {
    let zoo = Reference::all("zoo");
    assert_eq!(zoo.len(), 47);
    for reference in zoo.iter().filter(|r| r.expected.shape.len() == 2) {
        for device in devices_for(&reference.name, GPU_SAMPLE) {
            let batch = batch(&reference.name, device);
            reference.check_logits(&format!("--device {device} --batch {batch}"));
        }
    }
}

#[test]
fn every_family_gives_the_logits_of_transformers_in_chunks() {
    // A last chunk of ten tokens has kernels of its own, which a software GPU is slow to compile.
    check_zoo(|name, device| match device == "cpu" || name == "llama" {
        true => 19,
        false => 29,
    });
}

#[test]
fn every_family_gives_the_logits_of_transformers_token_by_token() {
    check_zoo(|_, _| 1);
}

#[test]
fn every_newer_family_gives_the_logits_of_transformers() {
    let frontier = Reference::all("frontier");
    assert_eq!(frontier.len(), 43);
    for reference in frontier.iter().filter(|r| r.expected.shape.len() == 2) {
        for device in devices_for(&reference.name, FRONTIER_GPU_SAMPLE) {
            // The last token has a step of its own.
            reference.check_logits(&format!("--device {device} --batch 47"));
        }
        reference.check_logits("--device cpu --batch 7");
    }
}

#[test]
fn variants_and_older_files_give_the_logits_of_transformers() {
    for extra in Extra::all().iter().filter(|extra| extra.repeats == 1) {
        for device in devices_for(&extra.name, "gemma2-loud") {
            // The last token has a step of its own.
            extra.check_logits(&format!("--device {device} --batch 23"));
        }
    }
}

#[test]
fn logits_are_right_far_into_a_text() {
    for extra in Extra::all().iter().filter(|extra| extra.repeats > 1) {
        for device in devices_for(&extra.name, "llama-long") {
            // No step starts where a chunk does.
            extra.check_logits(&format!("--device {device} --batch 500"));
        }
    }
}

#[test]
fn every_embedder_and_reranker_gives_the_result_of_transformers() {
    let encoders = [("zoo", "bert"), ("frontier", "modern-bert")];
    for device in devices() {
        let flags = format!("--no-normalize --device {device}");
        for (folder, name) in encoders {
            if devices_for(name, "bert").contains(device) {
                let bert = Reference::named(folder, name);
                let actual = kiln("embed", &bert.model).flags(&flags).array(&bert.tokens);
                assert_eq!(actual.shape, bert.expected.shape);
                assert_close(&actual.numbers, &bert.expected.numbers, name);
            }
        }

        for extra in Extra::all().iter().filter(|extra| extra.tokens.is_empty()) {
            if !devices_for(&extra.name, "bert-cross-encoder").contains(device) {
                continue;
            }
            let mut command = kiln("embed", data("zoo-extra").join(&extra.gguf)).flags(&flags);
            command.0.args(&extra.arguments);
            let actual: Vec<f32> = serde_json::from_str(&command.stdout()).unwrap();
            assert_close(&actual, &extra.expected().numbers, &extra.name);
        }
    }
}
