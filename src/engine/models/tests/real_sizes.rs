//! Published models, from their shapes alone. Their published parameter counts check the shapes.

use std::time::Instant;

use kiln_formats::gguf::{Metadata, TensorInfo};
use kiln_formats::quant::Format;
use kiln_ir::{Bounds, Graph, Op, Window, passes};

use super::Header;
use crate::compile::{self, Footprint};

const CONTEXT: usize = 32_768;
pub(super) const STEP: Bounds = Bounds {
    tokens: 512,
    outputs: 1,
};

/// A module's name, its format and its weight's dimensions.
type Module<'a> = (&'a str, &'a str, &'a [usize]);

pub(super) struct Shapes {
    architecture: &'static str,
    pub header: Header,
    /// There have to be more kernels than this for each shader.
    pub sharing: usize,
}

impl Shapes {
    pub fn new(
        architecture: &'static str,
        counts: &[(&str, u32)],
        numbers: &[(&str, f32)],
    ) -> Self {
        let (mut metadata, tensors) = (Metadata::default(), Vec::new());
        metadata.set("general.architecture", architecture);
        for &(key, count) in [("context_length", 131_072)].iter().chain(counts) {
            metadata.set(format!("{architecture}.{key}"), count);
        }
        let eps = ("attention.layer_norm_rms_epsilon", 1e-6);
        for &(key, number) in [eps].iter().chain(numbers) {
            metadata.set(format!("{architecture}.{key}"), number);
        }
        let header = Header { metadata, tensors };
        Self {
            architecture,
            header,
            sharing: 4,
        }
    }

    fn yarn(mut self) -> Self {
        let key = format!("{}.rope.scaling.type", self.architecture);
        self.header.metadata.set(key, "yarn");
        self
    }

    pub fn add(mut self, prefix: &str, modules: &[Module]) -> Self {
        for &(name, format, dims) in modules {
            // A name that ends in a dot has no suffix at all.
            let suffix = if name.contains('.') { "" } else { ".weight" };
            let name = name.trim_end_matches('.');
            self.header.tensors.push(TensorInfo {
                name: format!("{prefix}{name}{suffix}"),
                dims: dims.into(),
                format: Format::from_name(format).unwrap(),
            });
        }
        self
    }

    pub fn ends(self, width: usize, vocabulary: usize, is_tied: bool) -> Self {
        let modules: &[Module] = &[
            ("output", "q8_0", &[width, vocabulary]),
            ("token_embd", "q8_0", &[width, vocabulary]),
            ("output_norm", "f32", &[width]),
        ];
        self.add("", &modules[is_tied.into()..])
    }

    fn layers(self, layers: std::ops::Range<usize>, modules: &[Module]) -> Self {
        layers.fold(self, |all, layer| {
            all.add(&format!("blk.{layer}."), modules)
        })
    }

    /// Compiles it for a GPU, which validates every shader and holds every buffer to the limits.
    pub fn compile(self, billions: f64) -> (Graph, Footprint) {
        let started = Instant::now();
        let portable = passes::run(passes::SIMPLIFY, self.header.lower().unwrap()).unwrap();
        let program = compile::schedule(&portable, true).unwrap();
        let allocated = started.elapsed();
        println!("{}: allocated in {allocated:.0?}", self.architecture);
        #[cfg(feature = "gpu")]
        {
            use kiln_backend::Capacity;
            use kiln_gpu::{Class, TierChoice};

            let capacity = Capacity::for_one(&program, STEP, CONTEXT);
            let kernels = kiln_gpu::kernels(&program, &capacity, Class::Discrete, TierChoice::Auto);
            let count = kernels.unwrap().0.len();
            println!("{count} shaders by {:.0?}", started.elapsed());
            let computed = program.graph.nodes().iter().filter(|n| !n.op.is_leaf());
            assert!(
                self.sharing * count < computed.count(),
                "layers do not share shaders"
            );
        }

        let tensors = &self.header.tensors;
        let parameters: usize = tensors
            .iter()
            .map(|t| t.dims.iter().product::<usize>())
            .sum();
        assert!(
            (parameters as f64 / 1e9 / billions - 1.0).abs() < 0.01,
            "{parameters}"
        );
        let footprint = Footprint::new(&program, STEP, CONTEXT);
        let in_file: usize = tensors.iter().map(TensorInfo::bytes).sum();
        assert_eq!(
            footprint.weights, in_file,
            "a weight is held twice, or not at all"
        );
        assert!(footprint.activations < 1 << 30, "{footprint:?}");
        (program.graph, footprint)
    }
}

#[test]
fn llama_3_1_8b() {
    let counts = [
        ("block_count", 32),
        ("attention.head_count", 32),
        ("attention.head_count_kv", 8),
    ];
    let layer: &[Module] = &[
        ("attn_norm", "f32", &[4096]),
        ("attn_q", "q4_k", &[4096, 4096]),
        ("attn_k", "q4_k", &[4096, 1024]),
        ("attn_v", "q6_k", &[4096, 1024]),
        ("attn_output", "q4_k", &[4096, 4096]),
        ("ffn_norm", "f32", &[4096]),
        ("ffn_gate", "q4_k", &[4096, 14336]),
        ("ffn_up", "q4_k", &[4096, 14336]),
        ("ffn_down", "q6_k", &[14336, 4096]),
    ];
    let (_, footprint) = Shapes::new("llama", &counts, &[("rope.freq_base", 5e5)])
        .ends(4096, 128_256, false)
        .add("", &[("rope_freqs", "f32", &[64])])
        .layers(0..32, layer)
        .compile(8.03);
    assert_eq!(footprint.cache, 4 << 30);
}

#[test]
fn qwen3_30b_a3b() {
    let counts = [
        ("block_count", 48),
        ("attention.head_count", 32),
        ("attention.head_count_kv", 4),
        ("attention.key_length", 128),
        ("attention.value_length", 128),
        ("expert_used_count", 8),
    ];
    let layer: &[Module] = &[
        ("attn_norm", "f32", &[2048]),
        ("attn_q", "q4_k", &[2048, 4096]),
        ("attn_k", "q4_k", &[2048, 512]),
        ("attn_v", "q6_k", &[2048, 512]),
        ("attn_q_norm", "f32", &[128]),
        ("attn_k_norm", "f32", &[128]),
        ("attn_output", "q4_k", &[4096, 2048]),
        ("ffn_norm", "f32", &[2048]),
        ("ffn_gate_inp", "f32", &[2048, 128]),
        ("ffn_gate_exps", "q4_k", &[2048, 768, 128]),
        ("ffn_up_exps", "q4_k", &[2048, 768, 128]),
        ("ffn_down_exps", "q6_k", &[768, 2048, 128]),
    ];
    let (_, footprint) = Shapes::new("qwen3moe", &counts, &[("rope.freq_base", 1e6)])
        .ends(2048, 151_936, false)
        .layers(0..48, layer)
        .compile(30.5);
    assert_eq!(footprint.cache, 3 << 30);
}

#[test]
fn gemma_3_27b() {
    let counts = [
        ("block_count", 62),
        ("attention.head_count", 32),
        ("attention.head_count_kv", 16),
        ("attention.key_length", 128),
        ("attention.value_length", 128),
        ("attention.sliding_window", 1024),
    ];
    let layer: &[Module] = &[
        ("attn_norm", "f32", &[5376]),
        ("attn_q", "q4_k", &[5376, 4096]),
        ("attn_k", "q4_k", &[5376, 2048]),
        ("attn_v", "q6_k", &[5376, 2048]),
        ("attn_q_norm", "f32", &[128]),
        ("attn_k_norm", "f32", &[128]),
        ("attn_output", "q4_k", &[4096, 5376]),
        ("post_attention_norm", "f32", &[5376]),
        ("ffn_norm", "f32", &[5376]),
        ("ffn_gate", "q4_k", &[5376, 21504]),
        ("ffn_up", "q4_k", &[5376, 21504]),
        ("ffn_down", "q6_k", &[21504, 5376]),
        ("post_ffw_norm", "f32", &[5376]),
    ];
    let (graph, footprint) = Shapes::new("gemma3", &counts, &[("rope.scaling.factor", 8.0)])
        .ends(5376, 262_144, true)
        .layers(0..62, layer)
        .compile(27.0);
    assert_eq!(graph.cache_groups(), [Window::Sliding(1024), Window::All]);
    // Ten layers keep every position. All 62 would take 15.5 GiB.
    assert!(footprint.cache < 13 << 28, "{footprint:?}");
    for node in graph.nodes() {
        if let Op::Attention(op) = &node.op {
            // `query_pre_attn_scalar` is 168 in its config.json.
            assert!((op.scale.powi(-2) - 168.0).abs() < 1e-3);
        }
    }
}

#[test]
fn gpt_oss_20b() {
    let counts = [
        ("block_count", 24),
        ("attention.head_count", 64),
        ("attention.head_count_kv", 8),
        ("attention.key_length", 64),
        ("attention.value_length", 64),
        ("attention.sliding_window", 128),
        ("expert_used_count", 4),
        ("rope.scaling.original_context_length", 4096),
    ];
    let numbers = [("rope.freq_base", 15e4), ("rope.scaling.factor", 32.0)];
    let layer: &[Module] = &[
        ("attn_norm", "f32", &[2880]),
        ("attn_q", "q8_0", &[2880, 4096]),
        ("attn_q.bias", "f32", &[4096]),
        ("attn_k", "q8_0", &[2880, 512]),
        ("attn_k.bias", "f32", &[512]),
        ("attn_v", "q8_0", &[2880, 512]),
        ("attn_v.bias", "f32", &[512]),
        ("attn_sinks", "f32", &[64]),
        ("attn_output", "q8_0", &[4096, 2880]),
        ("attn_output.bias", "f32", &[2880]),
        ("post_attention_norm", "f32", &[2880]),
        ("ffn_gate_inp", "f32", &[2880, 32]),
        ("ffn_gate_inp.bias", "f32", &[32]),
        ("ffn_gate_exps", "mxfp4", &[2880, 2880, 32]),
        ("ffn_gate_exps.bias", "f32", &[2880, 32]),
        ("ffn_up_exps", "mxfp4", &[2880, 2880, 32]),
        ("ffn_up_exps.bias", "f32", &[2880, 32]),
        ("ffn_down_exps", "mxfp4", &[2880, 2880, 32]),
        ("ffn_down_exps.bias", "f32", &[2880, 32]),
    ];
    let (graph, _) = Shapes::new("gpt-oss", &counts, &numbers)
        .yarn()
        .ends(2880, 201_088, false)
        .layers(0..24, layer)
        .compile(20.9);
    assert_eq!(graph.cache_groups(), [Window::Sliding(128), Window::All]);
}

#[test]
fn deepseek_v3() {
    let counts = [
        ("block_count", 61),
        ("attention.head_count", 128),
        ("attention.key_length_mla", 192),
        ("attention.value_length_mla", 128),
        ("attention.kv_lora_rank", 512),
        ("rope.dimension_count", 64),
        ("rope.scaling.original_context_length", 4096),
        ("expert_count", 256),
        ("expert_used_count", 8),
        ("expert_weights_norm", 1),
    ];
    let numbers = [
        ("rope.scaling.factor", 40.0),
        ("rope.scaling.yarn_log_multiplier", 0.1),
        ("expert_weights_scale", 2.5),
    ];
    let attention: &[Module] = &[
        ("attn_norm", "f32", &[7168]),
        ("attn_q_a", "q4_k", &[7168, 1536]),
        ("attn_q_a_norm", "f32", &[1536]),
        ("attn_q_b", "q4_k", &[1536, 128 * 192]),
        ("attn_kv_a_mqa", "q4_k", &[7168, 576]),
        ("attn_kv_a_norm", "f32", &[512]),
        ("attn_k_b", "q5_0", &[128, 512, 128]),
        ("attn_v_b", "q4_k", &[512, 128, 128]),
        ("attn_output", "q4_k", &[128 * 128, 7168]),
        ("ffn_norm", "f32", &[7168]),
    ];
    let dense: &[Module] = &[
        ("ffn_gate", "q4_k", &[7168, 18432]),
        ("ffn_up", "q4_k", &[7168, 18432]),
        ("ffn_down", "q6_k", &[18432, 7168]),
    ];
    let experts: &[Module] = &[
        ("ffn_gate_inp", "f32", &[7168, 256]),
        ("exp_probs_b.bias", "f32", &[256]),
        ("ffn_gate_exps", "q4_k", &[7168, 2048, 256]),
        ("ffn_up_exps", "q4_k", &[7168, 2048, 256]),
        ("ffn_down_exps", "q6_k", &[2048, 7168, 256]),
        ("ffn_gate_shexp", "q4_k", &[7168, 2048]),
        ("ffn_up_shexp", "q4_k", &[7168, 2048]),
        ("ffn_down_shexp", "q6_k", &[2048, 7168]),
    ];
    let (_, footprint) = Shapes::new("deepseek2", &counts, &numbers)
        .yarn()
        .ends(7168, 129_280, false)
        .layers(0..61, attention)
        .layers(0..3, dense)
        .layers(3..61, experts)
        .compile(671.0);
    // One latent vector and one rotated key for each position of each layer, in f16.
    assert_eq!(footprint.cache, 61 * CONTEXT * (512 + 64) * 2);
}
