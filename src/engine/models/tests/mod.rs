mod real_sizes;
mod recent_sizes;

use std::path::{Path, PathBuf};

use kiln_formats::gguf::{Gguf, MetadataValue};
use kiln_formats::quant::F32;
use kiln_ir::{Op, Window, passes};

use super::*;

/// All that lowering sees of a model.
#[derive(Clone)]
struct Header {
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
}

fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/data/{path}"))
}

impl Header {
    /// Without the tokenizer, which is most of what there is to copy.
    fn read(path: &Path) -> Self {
        let gguf = Gguf::open(path).unwrap();
        let tensors = gguf.tensors().iter().map(|t| t.info()).collect();
        let metadata = gguf.metadata;
        Self { metadata, tensors }.without("tokenizer.")
    }

    fn named(name: &str) -> Self {
        Self::read(&data(&format!("{name}.gguf")))
    }

    fn all() -> impl Iterator<Item = Self> {
        let folders =
            ["zoo", "zoo-extra", "frontier", "ollama"].map(|name| data(name).read_dir().unwrap());
        let paths = folders.into_iter().flatten().map(|e| e.unwrap().path());
        let models = paths.filter(|path| path.extension() == Some("gguf".as_ref()));
        let models = models.filter(|path| !path.to_string_lossy().ends_with("-lora.gguf"));
        models.map(|path| Self::read(&path))
    }

    fn with(&self, key: &str, value: impl Into<MetadataValue>) -> Self {
        let mut changed = self.clone();
        changed.metadata.set(key, value);
        changed
    }

    /// Less the keys and tensors that start with `prefix`.
    fn without(&self, prefix: &str) -> Self {
        let (mut metadata, mut tensors) = (Metadata::default(), self.tensors.clone());
        for (key, value) in self.metadata.iter() {
            if !key.starts_with(prefix) {
                metadata.set(key, value.clone());
            }
        }
        tensors.retain(|tensor| !tensor.name.starts_with(prefix));
        Self { metadata, tensors }
    }

    fn with_vector(&self, name: &str, width: usize) -> Self {
        let mut changed = self.without(name);
        changed.tensors.push(TensorInfo {
            name: name.into(),
            dims: vec![width],
            format: &F32,
        });
        changed
    }

    fn lower(&self) -> Result<Graph> {
        crate::compile::lower_as_declared(&self.metadata, &self.tensors)
    }

    #[track_caller]
    fn is_refused(&self, expected: &str) {
        let error = self.lower().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    fn lowers_or_says_one_line(&self) {
        if let Err(error) = self.lower() {
            assert_eq!(error.to_string().lines().count(), 1, "{error}");
        }
    }

    fn kernels(&self) -> usize {
        let passes = passes::SIMPLIFY.iter().chain(passes::FUSE);
        let fused = passes::run(passes, self.lower().unwrap()).unwrap();
        fused.nodes().iter().filter(|n| !n.op.is_leaf()).count()
    }
}

#[test]
fn an_unknown_architecture_is_refused_with_the_known_ones() {
    let model = Header::named("zoo/llama").with("general.architecture", "camel");
    model.is_refused("`camel` is not supported");
    model.is_refused("qwen3moe, qwen3next");
}

#[test]
fn a_key_that_may_change_the_arithmetic_is_refused() {
    let llama = Header::named("zoo/llama");
    for key in [
        "llama.attention.max_alibi_bias",
        "llama.residual_scale",
        "llama.from_the_future",
        "prism.hadamard.version",
    ] {
        llama.with(key, 2u32).is_refused(key);
    }
    (llama.with("llama.rope.scaling.type", "dynamic")).is_refused("`dynamic`");
    (Header::named("zoo/mixtral").with("llama.expert_gating_func", 9u32)).is_refused("gating");
    (Header::named("zoo/lfm2").with("lfm2.attention.causal", false)).is_refused("causal");
}

#[test]
fn notes_and_switches_that_are_off_change_nothing() {
    let llama = Header::named("zoo/llama");
    let noted = (llama.with("quantize.imatrix.file", "a.dat"))
        .with("llama.attention.max_alibi_bias", 0.0f32)
        .with("llama.attention.sliding_window", 0u32);
    assert_eq!(noted.lower().unwrap(), llama.lower().unwrap());
}

#[test]
fn a_tensor_that_is_unknown_missing_or_of_the_wrong_size_is_refused() {
    let llama = Header::named("zoo/llama");
    for name in ["blk.1.attn_q_norm.weight", "blk.3.attn_norm.weight"] {
        llama.with_vector(name, 64).is_refused(name);
    }
    (llama.without("blk.2.attn_v.")).is_refused("blk.2.attn_v.weight");
    // A map would repeat this bias to fit.
    (llama.with_vector("blk.0.attn_q.bias", 32)).is_refused("blk.0.attn_q.bias");
}

#[test]
fn a_count_may_be_any_integer_or_an_array_with_one_for_each_layer() {
    let (llama, key) = (Header::named("zoo/llama"), "llama.attention.head_count_kv");
    for count in [MetadataValue::from(2u8), 2u64.into(), [2i32; 3][..].into()] {
        let same = llama.with(key, count);
        assert_eq!(same.lower().unwrap(), llama.lower().unwrap());
    }
    llama.with(key, &[2i32; 4][..]).is_refused("has 4 values");
}

#[test]
fn gemma_3n_may_count_its_shared_caches_as_a_float() {
    let (model, key) = (
        Header::named("zoo-extra/gemma3n-shared"),
        "gemma3n.attention.shared_kv_layers",
    );
    assert_eq!(
        model.with(key, 2f32).lower().unwrap(),
        model.lower().unwrap()
    );
    model.with(key, 1.5f32).is_refused("is not a count");
}

#[test]
fn a_window_pattern_may_be_a_period_or_a_flag_for_each_layer() {
    let windows = |pattern: MetadataValue| {
        let model = Header::named("zoo/gemma2");
        let model = model.with("gemma2.attention.sliding_window_pattern", pattern);
        let is_local = |node: &kiln_ir::Node| match &node.op {
            Op::Cache(cache) => Some(cache.window == Window::Sliding(12)),
            _ => None,
        };
        let graph = model.lower().unwrap();
        let caches = graph.nodes().iter().filter_map(is_local);
        caches.step_by(2).collect::<Vec<_>>()
    };
    assert_eq!(windows(3u32.into()), [true, true, false, true]);
    assert_eq!(
        windows([0u8, 1, 1, 0][..].into()),
        [false, true, true, false]
    );
}

#[test]
fn a_cross_encoder_without_its_pooler_embeds_but_does_not_rank() {
    let model = Header::named("zoo-extra/bert-cross-encoder");
    let model = model.without("cls.weight").without("cls.bias");
    let graph = lower(&model.metadata, &model.tensors).unwrap();
    assert!(graph.output_index("hidden").is_some() && graph.output_index("scores").is_none());
    let error = Output::Scores
        .why_missing(&model.metadata, &model.tensors)
        .unwrap();
    assert!(error.to_string().contains("pooler"));
}

#[test]
fn no_value_of_a_key_and_no_shape_of_a_tensor_causes_a_panic() {
    let counts = [0, 1, 3, 1 << 24, 1 << 30, u64::MAX].map(MetadataValue::from);
    let others = [
        f32::NAN.into(),
        (-1).into(),
        "a\nb".into(),
        [1u32; 2][..].into(),
    ];
    for model in Header::all() {
        for (key, _) in model.metadata.iter() {
            model.without(key).lowers_or_says_one_line();
            for value in counts.iter().chain(&others) {
                model.with(key, value.clone()).lowers_or_says_one_line();
            }
        }
        for index in 0..model.tensors.len() {
            for dims in [vec![1], vec![3, 5, 7], vec![1 << 20, 1 << 20]] {
                let mut changed = model.clone();
                changed.tensors[index].dims = dims;
                changed.lowers_or_says_one_line();
            }
        }
    }
}

/// Counted as the difference that the last layer makes.
#[test]
fn a_layer_fuses_into_few_kernels() {
    for (name, kernels) in [
        ("llama", 5),
        ("llama-rope-linear", 5),
        ("ministral3", 5),
        ("granite", 5),
        ("phi3-longrope", 5),
        ("gpt2", 5),
        ("gptneox-sequential", 5),
        ("qwen3", 7),
        ("mixtral", 8),
    ] {
        let model = Header::named(&format!("zoo/{name}"));
        let key = format!("{}.block_count", architecture(&model.metadata).unwrap());
        let shorter = model.without("blk.2.").with(&key, 2u32);
        assert_eq!(model.kernels() - shorter.kernels(), kernels, "{name}");
    }
}

impl Header {
    /// With `from` replaced in the architecture, in every key and in every tensor's name.
    fn respelled(&self, from: &str, to: &str) -> Self {
        let mut changed = self.without("");
        for (key, value) in self.metadata.iter() {
            let is_from = *value == MetadataValue::from(from);
            let value = if is_from { to.into() } else { value.clone() };
            changed.metadata.set(key.replace(from, to), value);
        }
        let rename = |t: &TensorInfo| TensorInfo {
            name: t.name.replace(from, to),
            ..t.clone()
        };
        changed.tensors = self.tensors.iter().map(rename).collect();
        changed
    }

    /// The graph's operations, less those that name a tensor.
    fn arithmetic(&self) -> Vec<Op> {
        let graph = self.lower().unwrap();
        let ops = graph.nodes().iter().map(|node| node.op.clone());
        ops.filter(|op| !matches!(op, Op::Weight(_) | Op::Param(_)))
            .collect()
    }
}

#[test]
fn ollamas_spellings_give_the_same_graph() {
    let gpt_oss = [
        ("gpt-oss", "gptoss"),
        ("attn_output", "attn_out"),
        ("attn_sinks.weight", "attn_sinks"),
        ("post_attention_norm", "ffn_norm"),
    ];
    let ministral = [
        ("yarn_beta", "beta"),
        ("yarn_log_multiplier", "mscale_all_dim"),
        ("attention.temperature_scale", "rope.scaling_beta"),
    ];
    let cases: [(&str, &[(&str, &str)]); 5] = [
        ("gpt-oss", &gpt_oss),
        ("ministral3", &ministral),
        ("qwen35", &[("ssm_dt.bias", "ssm_dt")]),
        ("lfm2", &[("token_embd_norm", "output_norm")]),
        (
            "gemma4-moe",
            &[("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")],
        ),
    ];
    for (name, changes) in cases {
        let usual = Header::named(&format!("zoo/{name}"));
        let other = (changes.iter()).fold(usual.clone(), |model, (a, b)| model.respelled(a, b));
        assert_eq!(other.arithmetic(), usual.arithmetic(), "{name}");
    }
}

/// No fixture has these two forms, so they follow Ollama's source.
#[test]
fn ollamas_embeddinggemma_and_its_gemma_3_with_text_keys_give_the_same_graph() {
    let usual = Header::named("zoo-extra/embeddinggemma");
    let other = (usual.without("gemma-embedding.dense_"))
        .respelled("gemma-embedding", "gemma3")
        .respelled("dense_2", "dense.0")
        .respelled("dense_3", "dense.1")
        .respelled("output_norm", "norm");
    assert_eq!(other.arithmetic(), usual.arithmetic());

    let usual = Header::named("ollama/gemma3-old");
    let other = (usual.respelled("gemma3.rope", "gemma3.text.rope"))
        .respelled("gemma3.final", "gemma3.text.final");
    assert_eq!(other.arithmetic(), usual.arithmetic());
}

#[test]
fn a_gemma_3_that_really_has_a_soft_cap_keeps_it() {
    let model = Header::named("ollama/gemma3");
    let capped = model.with("gemma3.final_logit_softcapping", 30f32);
    assert_ne!(capped.arithmetic(), model.arithmetic());
}

#[test]
fn what_converters_write_needlessly_changes_nothing() {
    let granite = Header::named("zoo/granite");
    let with_mamba_keys = granite.with("granite.ssm.group_count", 1u32);
    assert_eq!(with_mamba_keys.arithmetic(), granite.arithmetic());

    let (yarn, magnitude) = (Header::named("zoo/llama-rope-yarn"), 1.0 + 0.1 * 8f32.ln());
    for (key, value) in [
        ("attn_factor", magnitude),
        ("yarn_attn_factor", 1.0 / magnitude),
    ] {
        let key = format!("llama.rope.scaling.{key}");
        assert_eq!(yarn.with(&key, value).arithmetic(), yarn.arithmetic());
        assert_ne!(yarn.with(&key, 1.5f32).arithmetic(), yarn.arithmetic());
    }
}

#[test]
fn a_laguna_from_ollama_with_other_arithmetic_is_refused() {
    let model = Header::named("ollama/laguna");
    (model.with("laguna.rope.swa.scaling.factor", 2f32)).is_refused("rope.swa.scaling");
    (model.with("laguna.attention.gating_type", 2u32)).is_refused("gating_type");
    (model.with("laguna.attention.sink_enabled", true)).is_refused("sink_enabled");
}

#[test]
fn a_modern_bert_with_a_masked_lm_head_embeds() {
    let model = Header::named("frontier/modern-bert").without("modern-bert.pooling_type");
    let reranker = Header::named("zoo-extra/modern-bert-reranker").without("cls.output");
    let head = (reranker.tensors.into_iter()).filter(|tensor| tensor.name.starts_with("cls."));
    let mut masked = model.clone();
    masked.tensors.extend(head);
    assert_eq!(masked.tensors.len(), model.tensors.len() + 2);
    assert_eq!(
        Output::of(&masked.metadata, &masked.tensors).unwrap(),
        Output::Embeddings
    );
    assert_eq!(masked.lower().unwrap(), model.lower().unwrap());
}

#[test]
fn a_glm_5_is_known_by_its_context_before_scaling() {
    let key = "glm-dsa.attention.indexer.types";
    let model = Header::named("frontier/glm-dsa");
    // Its three layers all have an indexer in GLM-5.2 too, so it gets a fourth.
    let mut model = model.without(key).with("glm-dsa.block_count", 4u32);
    for to in ["blk.2.", "blk.3."] {
        model = model.without(to);
        let copy = model.respelled("blk.1.", to).tensors.into_iter();
        model
            .tensors
            .extend(copy.filter(|tensor| tensor.name.starts_with(to)));
    }
    let long = model.with("glm-dsa.context_length", 1u32 << 20);
    let scaled = long.with("glm-dsa.rope.scaling.original_context_length", 256u32);
    let listed = |last| model.with(key, &[1u8, 1, 1, last][..]).arithmetic();
    assert_eq!(scaled.arithmetic(), listed(1));
    assert_eq!(long.arithmetic(), listed(0));
}

#[test]
fn a_laguna_from_ollama_without_layer_types_has_no_window() {
    let (model, key) = (
        Header::named("ollama/laguna"),
        "laguna.attention.sliding_window_pattern",
    );
    let global = model.with(key, &[0u8; 3][..]);
    assert_eq!(model.without(key).arithmetic(), global.arithmetic());
}
