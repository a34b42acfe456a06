//! Gemma 4's vision tower, and the conformer that its small models have for sound.

use kiln_base::{Error, Result};
use serde_json::{Value, json};

use super::common::{HEAD_DIM, N_EMBD, N_FF};
use super::table::Setting::{Count, Flag, Number, Text};
use super::table::{Component, DimSpec, Network, Storage, TensorKind, TensorSpec, Tower};
use super::towers::*;
use crate::convert::config::Config;

const SQUARE: &[DimSpec] = &[N_EMBD, N_EMBD];
const PIXELS: DimSpec = &["patch_size", "patch_size"];
const CHANNELS_0: DimSpec = &["channels_0"];
const CHANNELS_1: DimSpec = &["channels_1"];
const OUTPUT_DIM: DimSpec = &["output_proj_dims"];
const KERNEL: DimSpec = &["conv_kernel_size"];
const SUBSAMPLED: DimSpec = &["subsampled_bins", "channels_1"];
const THREE: DimSpec = &["3"];

pub static VISION: Tower = Tower {
    section: "vision_config",
    owns: &["vision_tower.", "embed_vision."],
    network: Network {
        components: &[&VISION_ENCODER, &VISION_KEYS],
        ..VISION_NETWORK
    },
    preprocessing: Some(|processor, metadata| normalisation(processor, [0.0, 1.0], metadata)),
    copied_tokens: &[],
};

pub static AUDIO: Tower = Tower {
    section: "audio_config",
    owns: &["audio_tower.", "embed_audio."],
    network: Network {
        layers: ["layers", "a.blk"],
        components: &[&CONFORMER],
        ..VISION_NETWORK
    },
    preprocessing: None,
    copied_tokens: &[],
};

/// Gemma 4 Unified embeds patches and samples without an encoder. Kiln runs no such projector, so
/// these two only keep their tensors out of the text model.
pub static UNIFIED_VISION: Tower = Tower {
    owns: &["vision_embedder.", "embed_vision."],
    network: NO_ENCODER,
    ..VISION
};

pub static UNIFIED_AUDIO: Tower = Tower {
    network: NO_ENCODER,
    ..AUDIO
};

const NO_ENCODER: Network = Network {
    components: &[&Component {
        allowed: |_| {
            let fault = "Kiln has no projector for Gemma 4 Unified";
            Err(Error::Unsupported(fault.into()))
        },
        ..Component::EMPTY
    }],
    ..VISION_NETWORK
};

#[rustfmt::skip]
static VISION_ENCODER: Component = Component {
    // Pictures have no fixed size, but llama.cpp requires the key.
    defaults: || json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
        "num_attention_heads": 12, "head_dim": 64, "patch_size": 16, "rms_norm_eps": 1e-6,
        "position_embedding_size": 10_240, "image_size": 224,
    }),
    derived: &[
        ("layer_norm_eps", |c| Ok(c.positive("rms_norm_eps")?.into())),
        ("rope_theta",     vision_rope_base),
    ],
    allowed: |config| Ok(json!({
        "hidden_activation": ["gelu_pytorch_tanh"], "pooling_kernel_size": [3], "rope_theta": [100],
        "head_dim": [head_dim(config)?],
    })),
    keys: &[("vision.projector_type", Text("gemma4v"))],
    renames: &[("model.", ""), ("vision_tower.", ""), ("patch_embedder.", "")],
    tensors: &[
        // transformers has the channels of a pixel together.
        TensorSpec::new("input_proj", "v.patch_embd", PATCH_KERNEL)
            .reshaped_from(&[N_EMBD, &["patch_size", "patch_size", "3"]])
            .stored(Storage::Swapped { skip: &["0"], outer: PIXELS, inner: RGB, run: &[] }),
        TensorSpec::parameter(
            "position_embedding_table",
            "v.position_embd.weight",
            &[&["2"], &["position_embedding_size"], N_EMBD],
        ).in_f32(),
        TensorSpec::parameter("std_bias",  "v.std_bias",  &[N_EMBD]).only_if("standardize"),
        TensorSpec::parameter("std_scale", "v.std_scale", &[N_EMBD]).only_if("standardize"),
        TensorSpec::new(
            "embed_vision.embedding_projection", "mm.input_projection", &[TEXT_EMBD, N_EMBD],
        ),
    ],
    layer_tensors: &[
        norm("input_layernorm",            "ln1"),
        norm("post_attention_layernorm",   "attn_post_norm"),
        norm("pre_feedforward_layernorm",  "ln2"),
        norm("post_feedforward_layernorm", "ffn_post_norm"),
        TensorSpec::new("self_attn.q_norm", "attn_q_norm", &[HEAD_DIM]),
        TensorSpec::new("self_attn.k_norm", "attn_k_norm", &[HEAD_DIM]),
        clipped("self_attn.q_proj", "attn_q",   SQUARE),
        clipped("self_attn.k_proj", "attn_k",   SQUARE),
        clipped("self_attn.v_proj", "attn_v",   SQUARE),
        clipped("self_attn.o_proj", "attn_out", SQUARE),
        clipped("mlp.gate_proj",    "ffn_gate", &[N_FF, N_EMBD]),
        clipped("mlp.up_proj",      "ffn_up",   &[N_FF, N_EMBD]),
        clipped("mlp.down_proj",    "ffn_down", &[N_EMBD, N_FF]),
    ],
    ..Component::EMPTY
};

#[rustfmt::skip]
static CONFORMER: Component = Component {
    defaults: || json!({
        "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8,
        "subsampling_conv_channels": [128, 32], "conv_kernel_size": 5, "output_proj_dims": 1536,
        "use_clipped_linears": true, "rms_norm_eps": 1e-6, "input_feat_size": 128,
    }),
    derived: &[
        ("intermediate_size", |c| Ok((4 * c.count("hidden_size")?).into())),
        ("head_dim",          |c| Ok(head_dim(c)?.into())),
        ("channels_0",        |c| channels(c, 0)),
        ("channels_1",        |c| channels(c, 1)),
        // Each of the two convolutions halves the number of mel bins.
        ("subsampled_bins",   |c| Ok((c.count("input_feat_size")? / 4).into())),
    ],
    allowed: |_| Ok(json!({
        "hidden_act": ["silu"], "residual_weight": [0.5], "attention_logit_cap": [50],
        "attention_chunk_size": [12], "attention_context_left": [13],
        "attention_context_right": [0],
    })),
    keys: &[
        ("has_audio_encoder",                  Flag(true)),
        ("audio.projector_type",               Text("gemma4a")),
        ("audio.projection_dim",               Count("text_hidden_size")),
        ("audio.num_mel_bins",                 Count("input_feat_size")),
        ("audio.embedding_length",             Count("hidden_size")),
        ("audio.feed_forward_length",          Count("intermediate_size")),
        ("audio.block_count",                  Count("num_hidden_layers")),
        ("audio.attention.head_count",         Count("num_attention_heads")),
        ("audio.attention.layer_norm_epsilon", Number("rms_norm_eps")),
    ],
    renames: &[("model.", ""), ("audio_tower.", ""), ("subsample_conv_projection.", "")],
    tensors: &[
        TensorSpec::new("layer0.conv", "a.conv1d.0", &[CHANNELS_0, &[], THREE, THREE]).in_f32(),
        TensorSpec::new("layer0.norm", "a.conv1d.0.norm", &[CHANNELS_0]),
        TensorSpec::new("layer1.conv", "a.conv1d.1", &[CHANNELS_1, CHANNELS_0, THREE, THREE])
            .in_f32(),
        TensorSpec::new("layer1.norm", "a.conv1d.1.norm", &[CHANNELS_1]),
        TensorSpec::new(
            "input_proj_linear", "a.input_projection", &[N_EMBD, SUBSAMPLED],
        ).in_f32(),
        TensorSpec::new("output_proj", "a.pre_encode.out", &[OUTPUT_DIM, N_EMBD]),
        TensorSpec::new(
            "embed_audio.embedding_projection", "mm.a.input_projection", &[TEXT_EMBD, OUTPUT_DIM],
        ),
    ],
    layer_tensors: &[
        norm("feed_forward1.pre_layer_norm",  "ffn_norm"),
        norm("feed_forward1.post_layer_norm", "ffn_post_norm"),
        norm("norm_pre_attn",                 "attn_pre_norm"),
        norm("norm_post_attn",                "attn_post_norm"),
        // llama.cpp's names for these two are crossed.
        norm("lconv1d.pre_layer_norm",        "conv_norm"),
        norm("lconv1d.conv_norm",             "norm_conv"),
        norm("feed_forward2.pre_layer_norm",  "ffn_norm_1"),
        norm("feed_forward2.post_layer_norm", "ffn_post_norm_1"),
        norm("norm_out",                      "ln2"),
        clipped("feed_forward1.ffw_layer_1", "ffn_up",     &[N_FF, N_EMBD]),
        clipped("feed_forward1.ffw_layer_2", "ffn_down",   &[N_EMBD, N_FF]),
        clipped("self_attn.q_proj",          "attn_q",     SQUARE),
        clipped("self_attn.k_proj",          "attn_k",     SQUARE),
        clipped("self_attn.v_proj",          "attn_v",     SQUARE),
        clipped("self_attn.post",            "attn_out",   SQUARE),
        clipped("lconv1d.linear_start",      "conv_pw1",   &[&["2", "hidden_size"], N_EMBD]),
        clipped("lconv1d.linear_end",        "conv_pw2",   SQUARE),
        clipped("feed_forward2.ffw_layer_1", "ffn_up_1",   &[N_FF, N_EMBD]),
        clipped("feed_forward2.ffw_layer_2", "ffn_down_1", &[N_EMBD, N_FF]),
        TensorSpec::new("self_attn.relative_k_proj", "attn_k_rel", SQUARE),
        TensorSpec::parameter("self_attn.per_dim_scale", "per_dim_scale.weight", &[HEAD_DIM])
            .mapped(softplus),
        TensorSpec::new("lconv1d.depthwise_conv1d", "conv_dw", &[N_EMBD, KERNEL])
            .reshaped_from(&[N_EMBD, &[], KERNEL])
            .in_f32(),
    ],
    ..Component::EMPTY
};

const fn norm(from: &'static str, to: &'static str) -> TensorSpec {
    TensorSpec::new(from, to, &[N_EMBD])
}

const fn clipped(from: &'static str, to: &'static str, shape: &'static [DimSpec]) -> TensorSpec {
    TensorSpec {
        kind: TensorKind::Clipped,
        ..TensorSpec::new(from, to, shape)
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn head_dim(config: &Config) -> Result<usize> {
    Ok(config.count("hidden_size")? / config.count("num_attention_heads")?)
}

fn channels(config: &Config, layer: usize) -> Result<Value> {
    const KEY: &str = "subsampling_conv_channels";
    let channels: [usize; 2] = config.get(KEY)?.ok_or(config.invalid(KEY))?;
    Ok(channels[layer].into())
}

fn vision_rope_base(config: &Config) -> Result<Value> {
    let parameters: Value = config.get("rope_parameters")?.unwrap_or_default();
    Ok(parameters["rope_theta"].clone())
}
