//! Flags that stand in for a model's own keys give the logits that transformers gave with those.

use std::path::Path;

use kiln_formats::gguf::{self, Gguf, Tensor};

use crate::support::{Reference, data, kiln};

/// Points a reference at a copy of its model without the keys of its RoPE scaling, and returns those.
fn without_scaling(reference: &mut Reference, folder: &Path) -> (f32, u32) {
    let model = Gguf::open(&reference.model).unwrap();
    let mut metadata = model.metadata.clone();
    let factor = metadata.require("llama.rope.scaling.factor").unwrap();
    let original = metadata
        .get("llama.rope.scaling.original_context_length")
        .unwrap();
    metadata.retain(|key| !key.starts_with("llama.rope.scaling."));
    reference.model = folder.join("unscaled.gguf");
    let tensors = Vec::from_iter(model.tensors().iter().map(Tensor::info));
    let fill =
        |index: usize, sink: &mut gguf::TensorSink| sink(model.data(&model.tensors()[index]));
    gguf::write(&reference.model, &metadata, &tensors, fill).unwrap();
    let unscaled = kiln("logits", &reference.model)
        .flags("--device cpu")
        .array(&reference.tokens);
    assert!(reference.expected.mean_kl(&unscaled) > 20.0 * reference.kl_limit);
    (factor, original.unwrap_or(0))
}

#[test]
fn rope_flags_and_overridden_keys_give_the_reference_logits() {
    let folder = tempfile::tempdir().unwrap();
    for kind in ["linear", "yarn"] {
        let mut reference = Reference::named("zoo", &format!("llama-rope-{kind}"));
        let (factor, original) = without_scaling(&mut reference, folder.path());
        let key = "llama.rope.scaling";
        let mut keys = format!("{key}.type=str:{kind},{key}.factor=float:{factor}");
        if original > 0 {
            keys += &format!(" --override-kv {key}.original_context_length=int:{original}");
        }
        for flags in [
            format!("--rope-scaling {kind} --rope-scale {factor} --yarn-orig-ctx {original}"),
            format!(
                "--rope-scaling {kind} --rope-freq-scale {} --yarn-orig-ctx {original} --yarn-ext-factor -1",
                1.0 / factor
            ),
            format!("--override-kv {keys}"),
        ] {
            reference.check_logits(&format!("--device cpu {flags}"));
        }
    }
}

#[test]
fn an_override_reaches_the_tokenizer_and_a_wrong_one_is_named() {
    let tokenize = || kiln("tokenize", data("zoo/llama.gguf")).flags("-p hello");
    let without = tokenize()
        .flags("--override-kv tokenizer.ggml.add_bos_token=bool:false")
        .stdout();
    assert!(without == tokenize().arg("--no-bos").stdout() && without != tokenize().stdout());
    tokenize()
        .flags("--override-kv tokenizer.ggml.add_bos_token=int:0")
        .fails(1, "type bool");
    tokenize()
        .flags("--override-kv a=bool:maybe")
        .fails(2, "KEY=TYPE:VALUE");
    kiln("compile", data("zoo/llama.gguf"))
        .flags("-o x.kiln --rope-scale 2")
        .fails(2, "as the model loads");
}
