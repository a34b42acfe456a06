//! Tests that the logits of whole models do not depend on batching, chunking or the number of
//! threads.

use std::path::Path;

use kiln_backend::Capacity;
use kiln_backend::conformance::RunStep;
use kiln_cpu::{CpuDevice, CpuOptions};
use kiln_formats::gguf::Gguf;
use kiln_ir::{Bounds, PAGE, Sequence, Step};

use crate::compile::Compiled;

/// The length of each text, which reaches past the first KV split of the attention kernel.
const LEN: usize = 540;
const PAGES: usize = LEN.div_ceil(PAGE);

/// The bits of the first text's logits. Each step takes `chunks[n]` tokens of text `n`.
fn logits(model: &Compiled, texts: &[Vec<u32>], chunks: &[usize], threads: usize) -> Vec<u32> {
    let (groups, tokens) = (
        model.program.graph.cache_groups().len(),
        chunks.iter().sum(),
    );
    let capacity = Capacity {
        step: Bounds {
            tokens,
            outputs: tokens,
        },
        sequences: texts.len(),
        context: LEN,
        pages: vec![texts.len() * PAGES; groups],
        cache_types: Default::default(),
    };
    let (options, weights) = (CpuOptions::with_threads(threads), model.weights().unwrap());
    let mut cpu = CpuDevice::new(options)
        .load(&model.program, &weights, &capacity)
        .unwrap();
    let mut bits = Vec::new();
    for round in 0..LEN.div_ceil(chunks[0]) {
        let mut step = Step::default();
        // The first text comes last, so that its rows start anywhere.
        for (slot, &chunk) in chunks.iter().enumerate().rev() {
            let Some(tokens) = texts[slot].chunks(chunk).nth(round) else {
                continue;
            };
            let sequence = Sequence {
                rows: step.tokens.len()..step.tokens.len() + tokens.len(),
                position: round * chunk,
                slot,
                tables: step.pages.len(),
            };
            for _ in 0..groups {
                let pages = (slot * PAGES) as u32..;
                step.pages.extend(pages.take(sequence.end().div_ceil(PAGE)));
            }
            step.tokens.extend(tokens);
            step.outputs = sequence.rows.clone().map(|row| row as u32).collect();
            step.sequences.push(sequence);
        }
        bits.extend(cpu.run(&step).unwrap().iter().map(|x| x.to_bits()));
    }
    bits
}

#[test]
fn logits_are_bit_identical_across_chunk_sizes_companions_and_threads() {
    let mut rng = fastrand::Rng::with_seed(3);
    let texts = [(); 3].map(|()| (0..LEN).map(|_| rng.u32(..128)).collect::<Vec<_>>());
    // These are dense models (quantised and not), an MoE model, the two kinds of hybrid, and
    // models with sparse attention, hyper-connections, n-grams, ALiBi and the other recurrences.
    for name in [
        "formats/q4_k",
        "zoo/gemma3",
        "zoo/qwen3moe",
        "zoo/granitehybrid",
        "zoo/qwen3next",
        "frontier/deepseek4",
        "frontier/glm5-next",
        "frontier/qwen4exp",
        "frontier/jamba",
        "frontier/bloom",
        "frontier/minimax-m3",
        "frontier/glm-dsa",
    ] {
        let path =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/data/{name}.gguf"));
        let model = Compiled::new(Gguf::open(&path).unwrap(), true).unwrap();
        let expected = logits(&model, &texts, &[LEN], 1);
        assert!(expected.iter().all(|&x| f32::from_bits(x).is_finite()));
        for (chunks, threads) in [(&[1][..], 2), (&[7, 1, 2], 3), (&[130, 65], 5)] {
            let actual = logits(&model, &texts, chunks, threads);
            assert!(actual == expected, "{name}: {chunks:?}, {threads} threads");
        }
    }
}
