//! Ollama's converter names some keys and tensors its own way. A family asks by llama.cpp's names,
//! and `Source` falls back to these. They are from the compatibility layer in Ollama's source.

/// Each entry is llama.cpp's key and Ollama's, without the architecture.
pub const KEYS: &[(&str, &str)] = &[
    ("attention.temperature_scale", "rope.scaling_beta"),
    ("expert_weights_norm", "norm_top_k_prob"),
    ("rope.freq_base", "rope.global.freq_base"),
    ("rope.freq_base_swa", "rope.local.freq_base"),
    ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
    (
        "rope.scaling.yarn_log_multiplier",
        "rope.scaling.mscale_all_dim",
    ),
];

/// Each entry is a prefix of the architecture's name, llama.cpp's name for a module or tensor, and
/// Ollama's.
const TENSORS: &[(&str, &str, &str)] = &[
    ("gemma3", "dense_2", "dense.0"),
    ("gemma3", "dense_3", "dense.1"),
    ("gemma3", "output_norm", "norm"),
    (
        "gemma4",
        "ffn_down_exps.scale",
        "ffn_gate_inp.per_expert_scale",
    ),
    ("gptoss", "attn_output", "attn_out"),
    ("gptoss", "attn_sinks.weight", "attn_sinks"),
    ("gptoss", "post_attention_norm", "ffn_norm"),
    ("lfm2", "token_embd_norm", "output_norm"),
    ("qwen3", "ssm_dt.bias", "ssm_dt"),
];

pub fn tensor(architecture: &str, name: &str) -> Option<String> {
    let mut own = TENSORS
        .iter()
        .filter(|(family, ..)| architecture.starts_with(family));
    own.find_map(|(_, usual, other)| Some(format!("{other}{}", name.strip_prefix(usual)?)))
}
