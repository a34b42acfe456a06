//! Rows in place of tokens, explicit positions, and several outputs from one step.

use kiln_ir::{FloatRows, OutputSet, Position};

use super::*;
use crate::compile::Signature;
use crate::models::{INPUT_EMBEDDINGS, Output};
use crate::runtime::Wanted;

const LEN: usize = 70;

fn sizes() -> Sizes {
    let mut sizes = settings(2).sizes;
    (sizes.context, sizes.step.outputs) = (Some(128), sizes.step.tokens);
    sizes
}

fn load(model: Compiled, takes_embeddings: bool, outputs: &[Output]) -> Runtime {
    let outputs = outputs.into();
    let signature = Signature {
        drafts: false,
        takes_adapter_scales: false,
        takes_embeddings,
        outputs,
    };
    runtime(&model.with_signature(signature).unwrap(), &sizes()).unwrap()
}

/// The bits of the first output for every token. The text takes two steps.
fn bits(
    runtime: &mut Runtime,
    tokens: &[u32],
    floats: &[FloatRows],
    positions: &[Position],
) -> Vec<u32> {
    let (mut sequence, mut bits) = (runtime.begin().unwrap(), Vec::new());
    let feed = Feed {
        floats,
        positions,
        ..Feed::new(&mut sequence, tokens, tokens.len())
    };
    let keep = |row: &[f32]| {
        bits.extend(row.iter().map(|x| x.to_bits()));
        Ok(())
    };
    runtime.feed(feed, keep).unwrap();
    runtime.end(sequence);
    bits
}

/// The rows of the embedding table, decoded straight from the file.
fn embedding_rows(model: &Compiled, tokens: &[u32]) -> Vec<f32> {
    let table = model.gguf.tensor("token_embd.weight").unwrap();
    let (width, mut all) = (table.dims[0], vec![0.0; table.dims[0] * table.dims[1]]);
    table.format.decode(model.gguf.data(table), &mut all);
    let rows = tokens
        .iter()
        .flat_map(|&token| &all[token as usize * width..][..width]);
    rows.copied().collect()
}

#[test]
fn a_token_s_embedding_row_gives_that_token_s_logits_bit_for_bit() {
    let zoo = MODELS.into_iter().filter(|name| !FRONTIER.contains(name));
    let zoo = zoo.chain(["granite", "gpt2"]);
    for name in zoo
        .map(|name| format!("zoo/{name}"))
        .chain(["formats/q4_k".into()])
    {
        let model =
            Compiled::new(Gguf::open(&data(&format!("{name}.gguf"))).unwrap(), true).unwrap();
        let tokens: Vec<_> = random_tokens(1, LEN)
            .iter()
            .map(|token| token % 128)
            .collect();
        let expected = bits(&mut runtime(&model, &sizes()).unwrap(), &tokens, &[], &[]);

        let given = 5..60;
        let mut numbers = embedding_rows(&model, &tokens[given.clone()]);
        if name.contains("gemma") {
            let scale = ((numbers.len() / given.len()) as f32).sqrt();
            numbers.iter_mut().for_each(|x| *x *= scale);
        }
        let mut blanked = tokens.clone();
        blanked[given.clone()].fill(0);
        let rows = FloatRows {
            input: INPUT_EMBEDDINGS.into(),
            tokens: given,
            numbers,
        };
        let mut runtime = load(model, true, &[Output::Logits]);
        assert!(
            bits(&mut runtime, &blanked, &[rows], &[]) == expected,
            "{name}"
        );
        assert!(bits(&mut runtime, &tokens, &[], &[]) == expected, "{name}");
        assert!(bits(&mut runtime, &blanked, &[], &[]) != expected, "{name}");
    }
}

#[test]
fn one_step_gives_a_hidden_state_beside_the_logits() {
    for name in MODELS {
        let (tokens, outputs) = (random_tokens(2, 20), [Output::Logits, Output::Embeddings]);
        let alone = outputs.map(|output| {
            bits(
                &mut load(compiled(name), false, &[output]),
                &tokens,
                &[],
                &[],
            )
        });
        let mut runtime = load(compiled(name), false, &outputs);
        let mut sequence = runtime.begin().unwrap();
        let wanted = Wanted {
            outputs: OutputSet::all(2),
            top_k: None,
        };
        (runtime.submit(
            &mut [Feed::new(&mut sequence, &tokens, tokens.len())],
            wanted,
        ))
        .unwrap();
        let given = runtime.wait().unwrap().0.into_iter();
        let together =
            given.map(|(_, rows)| Vec::from_iter(rows.rows().iter().map(|x| x.to_bits())));
        assert!(together.eq(alone), "{name}");
    }
}

#[test]
fn a_position_need_not_be_an_index_and_only_m_rope_sees_its_other_axes() {
    let tokens = random_tokens(3, LEN);
    for (name, has_axes) in [("llama", false), ("qwen35", true)] {
        let mut runtime = load(compiled(name), false, &[Output::Logits]);
        let mut at = |position: fn(u32) -> Position| {
            let positions: Vec<_> = (0..LEN as u32).map(position).collect();
            bits(&mut runtime, &tokens, &[], &positions)
        };
        let (text, spread) = (at(|i| [i; 3]), at(|i| [2 * i; 3]));
        let grid = at(|i| [i, i / 8, i % 8]);
        assert!(text == bits(&mut runtime, &tokens, &[], &[]), "{name}");
        assert!(text != spread && (text != grid) == has_axes, "{name}");
    }
}

#[test]
fn rows_for_a_graph_that_takes_none_are_refused() {
    let mut runtime = load(compiled("llama"), false, &[Output::Logits]);
    let mut sequence = runtime.begin().unwrap();
    let numbers = embedding_rows(&compiled("llama"), &[1]);
    let floats = &[FloatRows {
        input: INPUT_EMBEDDINGS.into(),
        tokens: 0..1,
        numbers,
    }];
    let feed = Feed {
        floats,
        ..Feed::new(&mut sequence, &[1], 1)
    };
    assert!(runtime.submit(&mut [feed], Wanted::default()).is_err());
    assert_eq!(sequence.len(), 0);
}
