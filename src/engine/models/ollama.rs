//! Reads the files of Ollama's converter as llama.cpp's converter would have written them.
//!
//! The facts come from `convert/` in all of Ollama's releases, and from the corrections in its
//! `llama/compat/` and `model/models/`. No key says which program wrote a file, so each rule tests
//! for the oddity itself, and leaves other files as they are. The tokenizer has a module like this.

use std::collections::BTreeMap;

use kiln_base::Result;
use kiln_formats::gguf::{FromValue, Metadata, MetadataValue, TensorInfo};

/// Each entry is Ollama's key and llama.cpp's, without the architecture.
const KEYS: &[(&str, &str)] = &[
    ("norm_top_k_prob", "expert_weights_norm"),
    ("rope.freq_base_local", "rope.freq_base_swa"),
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.mrope_section", "rope.dimension_sections"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    (
        "rope.scaling.extrapolation_factor",
        "rope.scaling.yarn_ext_factor",
    ),
    (
        "rope.scaling.mscale_all_dim",
        "rope.scaling.yarn_log_multiplier",
    ),
    ("rope.scaling_beta", "attention.temperature_scale"),
    ("rope.swa.dimension_count", "rope.dimension_count_swa"),
    ("rope.swa.freq_base", "rope.freq_base_swa"),
];

/// Keys that repeat another, or that describe the checkpoint and not the arithmetic.
const NOTES: &[&str] = &[
    "attention.head_dim",
    "intermediate_size",
    "intermediate_size_moe",
    "max_position_embeddings",
    // Whoever asks for an embedding says whether it is to be normalised.
    "normalize_embeddings",
    "source_fp8_tensors",
    "source_quantization",
];

/// When Ollama rewrites a file, it puts the architecture before these groups of keys too.
const FOREIGN_NOTES: &[&str] = &["quantize.", "split."];

/// The converter writes 0 for these if the checkpoint's config leaves them out.
const ZERO_IF_ABSENT: &[&str] = &[
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "rope.scaling.original_context_length",
];

/// Each entry is a prefix of the architecture's name, llama.cpp's name for a module or tensor, and
/// Ollama's. The converter keeps the checkpoint's name where it has no other.
const TENSORS: &[(&str, &str, &str)] = &[
    ("", "output.weight", "lm_head.weight"),
    ("deepseek2", "attn_q.", "self_attn.q_proj."),
    ("gemma3", "dense_2", "dense.0"),
    ("gemma3", "dense_3", "dense.1"),
    ("gemma3", "output_norm", "norm"),
    (
        "gemma4",
        "ffn_down_exps.scale",
        "ffn_gate_inp.per_expert_scale",
    ),
    ("glmocr", "attn_output", "attn_out"),
    ("glmocr", "post_attention_norm", "post_attn_norm"),
    ("glmocr", "post_ffw_norm", "post_ffn_norm"),
    ("gptoss", "attn_output", "attn_out"),
    ("gptoss", "attn_sinks.weight", "attn_sinks"),
    ("gptoss", "post_attention_norm", "ffn_norm"),
    ("laguna", "attn_gate.", "attn_g."),
    ("lfm2", "token_embd_norm", "output_norm"),
    ("nemotron_h", "ffn_latent_down", "ffn_latent_in"),
    ("nemotron_h", "ffn_latent_up", "ffn_latent_out"),
    ("nomic-bert", "attn_output_norm", "norm1"),
    ("nomic-bert", "attn_output", "attn.out_proj"),
    ("nomic-bert", "attn_qkv", "attn.Wqkv"),
    ("nomic-bert", "ffn_down", "mlp.fc2"),
    ("nomic-bert", "ffn_gate", "mlp.fc12"),
    ("nomic-bert", "ffn_up", "mlp.fc11"),
    ("nomic-bert", "layer_output_norm", "norm2"),
    ("nomic-bert", "token_embd_norm", "emb_ln"),
    ("qwen3", "ssm_dt.bias", "ssm_dt"),
];

/// The names that Ollama's files may have for the tensor that llama.cpp calls `name`: in the layer,
/// and then in the model.
pub fn tensor_names(architecture: &str, layer: Option<usize>, name: &str) -> Vec<String> {
    let mut own = TENSORS
        .iter()
        .filter(|(family, ..)| architecture.starts_with(family));
    let Some(name) =
        own.find_map(|(_, usual, other)| Some(format!("{other}{}", name.strip_prefix(usual)?)))
    else {
        return Vec::new();
    };
    // The converter replaces the `encoder.layer` of nomic-bert's `encoder.layers`.
    let blocks = if architecture == "nomic-bert" {
        "blks"
    } else {
        "blk"
    };
    let in_layer = layer.map(|layer| format!("{blocks}.{layer}.{name}"));
    in_layer.into_iter().chain([name]).collect()
}

/// Whether a tensor is a buffer of an older checkpoint, which the converter copies and nothing
/// reads.
pub fn is_stray_buffer(name: &str) -> bool {
    name.ends_with(".rotary_emb.inv_freq")
}

/// Whether the rows of a fused gate and up projection take turns, as in gpt-oss's checkpoint. The
/// converter left them so until October 2025.
pub fn interleaves_gate_and_up(architecture: &str) -> bool {
    architecture == "gptoss"
}

/// Since June 2025, the converter gives Mixtral's up and down projections each other's names. The
/// one with the gate's shape is the up projection.
pub fn unswap_experts(tensors: &mut BTreeMap<&str, &TensorInfo>) {
    let mut swapped = Vec::new();
    for (name, gate) in tensors.iter() {
        if let Some(layer) = name.strip_suffix("ffn_gate_exps.weight")
            && let Some(&up) = tensors.get(&*format!("{layer}ffn_up_exps.weight"))
            && let Some(&down) = tensors.get(&*format!("{layer}ffn_down_exps.weight"))
            && up.dims != gate.dims
            && down.dims == gate.dims
        {
            swapped.extend([(up, down), (down, up)]);
        }
    }
    for (named, meant) in swapped {
        if let Some(tensor) = tensors.get_mut(&*named.name) {
            *tensor = meant;
        }
    }
}

/// Returns the metadata that lowering reads, which is all but the tokenizer's.
pub fn corrected(metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Metadata> {
    let architecture = super::architecture(metadata)?;
    let (prefix, mut corrected) = (format!("{architecture}."), Metadata::default());
    let mut keys = Keys(BTreeMap::new());
    for (key, value) in metadata.iter() {
        match key.strip_prefix(&prefix) {
            Some(own) => keys.set(own, value.clone()),
            None if key.starts_with("tokenizer.") => {}
            None => corrected.set(key, value.clone()),
        }
    }
    keys.drop_placeholders();
    match architecture {
        "gemma3" => keys.correct_gemma3(),
        "gemma3n" => keys.correct_gemma3n(),
        "glm4moelite" => keys.correct_latent_heads(),
        "glmocr" => keys.correct_partial_rotation(),
        "gptoss" | "gpt-oss" => keys.correct_gpt_oss(),
        "laguna" => keys.correct_laguna(),
        "llama" | "llama4" => keys.correct_rotated_width(),
        // Every published nomic-bert has this base, under a name that the converter does not read.
        "nomic-bert" => keys.set_if_absent("rope.freq_base", 1000f32),
        "olmo2" | "olmo3" => keys.correct_yarn_magnitude(),
        "phi3" => keys.correct_phi3(tensors),
        // The converter loses these sections of M-RoPE, which only a picture would show.
        "qwen25vl" => keys.assume_sections(&[16, 24, 24]),
        "qwen3vl" | "qwen3vlmoe" => keys.assume_sections(&[24, 20, 20]),
        "qwen35" | "qwen35moe" => keys.correct_qwen3_next(tensors),
        _ => {}
    }
    for (own, usual) in KEYS {
        keys.rename(own, usual);
    }
    for (key, value) in keys.0 {
        corrected.set(format!("{prefix}{key}"), value);
    }
    Ok(corrected)
}

/// The architecture's own keys, without their prefix.
struct Keys<'a>(BTreeMap<&'a str, MetadataValue>);

impl<'a> Keys<'a> {
    fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    fn assume_sections(&mut self, published: &[u32]) {
        if !self.has("rope.dimension_sections") {
            self.set_if_absent("rope.mrope_section", published);
        }
    }

    /// A value of the wrong type counts as absent here, and is refused when a family reads it.
    fn get<'s, T: FromValue<'s>>(&'s self, key: &str) -> Option<T> {
        T::from_value(self.0.get(key)?)
    }

    fn set(&mut self, key: &'a str, value: impl Into<MetadataValue>) {
        self.0.insert(key, value.into());
    }

    fn set_if_absent(&mut self, key: &'a str, value: impl Into<MetadataValue>) {
        self.0.entry(key).or_insert(value.into());
    }

    /// If both keys are there, `to` stays, so that a user's override of it holds.
    fn rename(&mut self, from: &str, to: &'a str) {
        if let Some(value) = self.0.remove(from) {
            self.set_if_absent(to, value);
        }
    }

    fn drop_placeholders(&mut self) {
        self.0.retain(|key, value| {
            let is_note = NOTES.contains(key) || FOREIGN_NOTES.iter().any(|it| key.starts_with(it));
            let is_placeholder = match *key {
                // "default" is transformers' word for no scaling.
                "rope.scaling.type" => matches!(<&str>::from_value(value), Some("" | "default")),
                "rope.mrope_section" => value.array_len() == Some(0),
                _ => ZERO_IF_ABSENT.contains(key) && u32::from_value(value) == Some(0),
            };
            !(is_note || is_placeholder)
        });
    }

    fn correct_gemma3(&mut self) {
        /// The numbers of layers of the 1B model, and of those from 4B up.
        const SMALL: u32 = 26;
        const LARGE: [u32; 3] = [34, 48, 62];
        const SCALED_CONTEXT: u32 = 131_072;

        for key in Vec::from_iter(self.0.keys().copied()) {
            if let Some(usual) = key.strip_prefix("text.") {
                self.rename(key, usual);
            }
        }
        let is_ollamas = self.has("rope.local.freq_base") || self.has("vision.block_count");
        let count = |key| self.get::<u32>(key).unwrap_or(0);
        let (layers, context) = (count("block_count"), count("context_length"));
        // rnj-1 has this architecture with no window to speak of, and does have a soft cap.
        let is_gemma = count("attention.sliding_window") < context;

        // Until December 2025 a missing cap became Gemma 2's, and the base had its older name.
        let has_stray_cap = self.has("rope.global.freq_base") || is_ollamas && layers == SMALL;
        if is_gemma && has_stray_cap && self.get("final_logit_softcapping") == Some(30f32) {
            self.0.remove("final_logit_softcapping");
        }
        // Linear scaling is never recorded. From 4B up, the global layers have it.
        let is_large = LARGE.contains(&layers) || context >= SCALED_CONTEXT;
        if is_gemma && is_large && (is_ollamas || !self.has("rope.freq_base")) {
            self.set_if_absent("rope.scaling.factor", 8f32);
        }
    }

    fn correct_gemma3n(&mut self) {
        if let Some(head) = self.0.remove("head_dim") {
            self.set_if_absent("attention.key_length", head.clone());
            self.set_if_absent("attention.value_length", head);
        }
        // Ollama's engine applies the scale whatever this says, as every published model does.
        self.0.remove("altup.correct_scale");
        self.0.remove("altup.lr_multiplier");
    }

    /// A key that asks for other arithmetic than Laguna's stays, and so is refused.
    fn correct_laguna(&mut self) {
        /// These repeat the window's pattern, the rotated widths, and what the tensors show.
        const REPEATED: [&str; 6] = [
            "attention.layer_types",
            "attention.qk_norm",
            "decoder_sparse_step",
            "dense_layers",
            "rope.partial_rotary_factor",
            "rope.swa.partial_rotary_factor",
        ];
        const GATE_PER_HEAD: u32 = 1;

        if !self.has("rope.swa.freq_base") {
            return;
        }
        self.0.retain(|key, _| !REPEATED.contains(key));
        // If the checkpoint does not list its layers' types, every layer is global.
        self.set_if_absent("attention.sliding_window_pattern", 1u32);
        if self.get("attention.gating_type") == Some(GATE_PER_HEAD) {
            self.0.remove("attention.gating_type");
        }
        if self.get("rope.swa.scaling.factor") == Some(1f32) {
            self.0.remove("rope.swa.scaling.factor");
            self.0.remove("rope.swa.scaling.type");
        }
        self.correct_yarn_magnitude();
    }

    /// The `_mla` keys have the sizes of the cache, and the plain ones those of a head. llama.cpp
    /// has them the other way round.
    fn correct_latent_heads(&mut self) {
        for (head, latent) in [
            ("attention.key_length", "attention.key_length_mla"),
            ("attention.value_length", "attention.value_length_mla"),
        ] {
            if self.0.remove(latent).is_some() {
                self.rename(head, latent);
            }
        }
    }

    fn correct_partial_rotation(&mut self) {
        let key = "rope.partial_rotary_factor";
        if let (Some(share), Some(head)) = (
            self.get::<f32>(key),
            self.get::<f32>("attention.key_length"),
        ) {
            self.0.remove(key);
            self.set_if_absent("rope.dimension_count", (share * head) as u32);
        }
    }

    /// The original context was taken from an entry that only OpenAI's own config has.
    fn correct_gpt_oss(&mut self) {
        if let Some(context) = self.get::<f32>("context_length")
            && let Some(factor @ 1.0..) = self.get::<f32>("rope.scaling.factor")
        {
            let original = (context / factor) as u32;
            self.set_if_absent("rope.scaling.original_context_length", original);
        }
    }

    /// Llama rotates whole heads. The converter writes `width / heads`, even if a head has another
    /// size.
    fn correct_rotated_width(&mut self) {
        let count = |key| self.get::<u32>(key);
        let sizes = count("embedding_length").zip(count("attention.head_count"));
        if sizes.and_then(|(width, heads)| width.checked_div(heads))
            == count("rope.dimension_count")
        {
            self.0.remove("rope.dimension_count");
        }
    }

    /// The factor is the config's `attention_factor`, which replaces YaRN's own.
    fn correct_yarn_magnitude(&mut self) {
        if self.get("rope.scaling.type") == Some("yarn") {
            self.rename("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor");
        }
    }

    /// Phi-4-mini rotates a part of each head, which only the number of its factors shows.
    fn correct_phi3(&mut self, tensors: &[TensorInfo]) {
        let factors = (tensors.iter()).find(|tensor| tensor.name == "rope_factors_long.weight");
        if let Some(factors) = factors {
            let pairs = factors.dims[0] as u64;
            self.set("rope.dimension_count", pairs.saturating_mul(2));
        }
    }

    /// Qwen3-Next is written as Qwen 3.5, but with its value heads in their first order. Only it
    /// has `ssm_ba`.
    fn correct_qwen3_next(&mut self, tensors: &[TensorInfo]) {
        if (tensors.iter()).any(|tensor| tensor.name.ends_with(".ssm_ba.weight")) {
            self.set_if_absent("ssm.v_head_reordered", false);
        }
    }
}
