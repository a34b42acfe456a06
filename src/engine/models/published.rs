//! The shapes of some published models, for timing a device without their files.

use kiln_formats::gguf::{Metadata, TensorInfo};
use kiln_formats::quant::F32;

#[derive(Clone, Copy)]
pub struct Published {
    pub name: &'static str,
    architecture: &'static str,
    layers: usize,
    width: usize,
    /// The hidden size of the feed-forward block, or of one expert.
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head: usize,
    vocabulary: usize,
    is_tied: bool,
    /// The number of experts in an MoE layer, and how many of them a token uses.
    experts: Option<[usize; 2]>,
}

const LLAMA_8B: Published = Published {
    name: "llama-8b",
    architecture: "llama",
    layers: 32,
    width: 4096,
    hidden: 14_336,
    heads: 32,
    kv_heads: 8,
    head: 128,
    vocabulary: 128_256,
    is_tied: false,
    experts: None,
};

impl Published {
    /// Llama 3.2 1B, Llama 3.1 8B and Qwen3 30B-A3B.
    pub const ALL: [Self; 3] = [
        Self {
            name: "llama-1b",
            layers: 16,
            width: 2048,
            hidden: 8192,
            head: 64,
            is_tied: true,
            ..LLAMA_8B
        },
        LLAMA_8B,
        Self {
            name: "qwen3-30b-a3b",
            architecture: "qwen3moe",
            layers: 48,
            width: 2048,
            hidden: 768,
            kv_heads: 4,
            vocabulary: 151_936,
            experts: Some([128, 8]),
            ..LLAMA_8B
        },
    ];

    pub fn metadata(&self) -> Metadata {
        let mut metadata = Metadata::default();
        let key = |name: &str| format!("{}.{name}", self.architecture);
        let [experts, used] = self.experts.unwrap_or_default();
        metadata.set("general.architecture", self.architecture);
        metadata.set(key("attention.layer_norm_rms_epsilon"), 1e-5f32);
        for (name, count) in [
            ("context_length", 32_768),
            ("block_count", self.layers),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head),
            ("attention.value_length", self.head),
            ("expert_count", experts),
            ("expert_used_count", used),
        ] {
            metadata.set(key(name), count as u32);
        }
        metadata
    }

    /// Returns the names and shapes of the model's tensors, all in F32.
    pub fn tensors(&self) -> Vec<TensorInfo> {
        let Self {
            width,
            hidden,
            head,
            vocabulary,
            ..
        } = *self;
        let mut ends = vec![
            ("token_embd", vec![width, vocabulary]),
            ("output_norm", vec![width]),
        ];
        ends.extend((!self.is_tied).then(|| ("output", vec![width, vocabulary])));
        let mut layer = vec![
            ("attn_norm", vec![width]),
            ("attn_q", vec![width, self.heads * head]),
            ("attn_k", vec![width, self.kv_heads * head]),
            ("attn_v", vec![width, self.kv_heads * head]),
            ("attn_output", vec![self.heads * head, width]),
            ("ffn_norm", vec![width]),
        ];
        layer.extend(match self.experts {
            None => vec![
                ("ffn_gate", vec![width, hidden]),
                ("ffn_up", vec![width, hidden]),
                ("ffn_down", vec![hidden, width]),
            ],
            Some([experts, _]) => vec![
                ("attn_q_norm", vec![head]),
                ("attn_k_norm", vec![head]),
                ("ffn_gate_inp", vec![width, experts]),
                ("ffn_gate_exps", vec![width, hidden, experts]),
                ("ffn_up_exps", vec![width, hidden, experts]),
                ("ffn_down_exps", vec![hidden, width, experts]),
            ],
        });
        let blocks = (0..self.layers).map(|index| (format!("blk.{index}."), &layer));
        let mut tensors = Vec::new();
        for (prefix, modules) in [(String::new(), &ends)].into_iter().chain(blocks) {
            tensors.extend(modules.iter().map(|(name, dims)| TensorInfo {
                name: format!("{prefix}{name}.weight"),
                dims: dims.clone(),
                format: &F32,
            }));
        }
        tensors
    }
}

#[test]
fn each_lowers_and_has_its_published_size() {
    for (model, billions) in Published::ALL.iter().zip([1.236, 8.03, 30.53]) {
        let tensors = model.tensors();
        super::lower(&model.metadata(), &tensors).unwrap();
        let weights: usize = tensors
            .iter()
            .map(|t| t.dims.iter().product::<usize>())
            .sum();
        assert!(
            (weights as f64 / 1e9 - billions).abs() < 0.005,
            "{}",
            model.name
        );
    }
}
