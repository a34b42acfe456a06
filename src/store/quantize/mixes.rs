//! Which tensors get more bits than the rest. The names, numbers and choices are llama.cpp's, so
//! that a Q4_K_M is the same mix whichever program made it.

use Condition::*;
use TensorRole::*;
use kiln_formats::quant::Encoder as E;

#[derive(Debug)]
pub struct Mix {
    pub name: &'static str,
    /// GGUF's `general.file_type`.
    pub file_type: u32,
    /// The format of every matrix that no rule names.
    pub base: &'static E,
    /// The exceptions to `base`. The first rule that applies decides.
    pub rules: &'static [MixRule],
}

pub type MixRule = (TensorRole, Condition, &'static E);

/// The matrices whose errors cost the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorRole {
    /// The matrix that gives the logits, which may be the token embeddings too.
    Logits,
    Key,
    /// The value projection, alone or fused with other projections.
    Value,
    AttentionOut,
    /// The last matrix of a feed-forward block or of an expert.
    Down,
}

#[derive(Clone, Copy, Debug)]
pub enum Condition {
    Always,
    /// The rule applies to this many of the first layers.
    First(usize),
    /// The rule applies to the first `1 / n` of the layers.
    FirstFraction(usize),
    /// The rule applies to the first and the last eighth of the layers, and to every third layer
    /// between them, as llama.cpp's `use_more_bits` does.
    UseMoreBits,
    /// The GQA group size is 4 or more, so the value projection is small and extra bits there are
    /// cheap.
    GqaAtLeast4,
    /// The model has eight experts, as Mixtral does, beside which all of attention is small.
    EightExperts,
    /// The inner condition holds, and there is an importance matrix (`true`) or there is none
    /// (`false`).
    Calibrated(bool, &'static Condition),
}

const fn mix(
    name: &'static str,
    file_type: u32,
    base: &'static E,
    rules: &'static [MixRule],
) -> Mix {
    Mix {
        name,
        file_type,
        base,
        rules,
    }
}

/// These come before the rules of every mix that is not of floats.
pub const COMMON_RULES: &[MixRule] = &[
    (Key, EightExperts, &E::Q8_0),
    (Value, EightExperts, &E::Q8_0),
];

const LOGITS: MixRule = (Logits, Always, &E::Q6_K);
const EXPERTS_OUT: MixRule = (AttentionOut, EightExperts, &E::Q5_K);
const IQ4: &[MixRule] = &[
    LOGITS,
    EXPERTS_OUT,
    (Value, GqaAtLeast4, &E::Q5_K),
    (Down, Calibrated(false, &FirstFraction(8)), &E::Q5_K),
];

#[rustfmt::skip]
pub static MIXES: &[Mix] = &[
    mix("F32", 0, &E::F32, &[]),
    mix("F16", 1, &E::F16, &[]),
    mix("BF16", 32, &E::BF16, &[]),
    mix("Q8_0", 7, &E::Q8_0, &[]),
    mix("Q6_K", 18, &E::Q6_K, &[]),
    mix("Q5_1", 9, &E::Q5_1, &[LOGITS]),
    mix("Q5_0", 8, &E::Q5_0, &[LOGITS, (Down, Calibrated(true, &FirstFraction(8)), &E::Q5_1)]),
    mix("Q5_K_M", 17, &E::Q5_K, &[
        LOGITS,
        (Value, UseMoreBits, &E::Q6_K),
        (Down, UseMoreBits, &E::Q6_K),
    ]),
    mix("Q5_K_S", 16, &E::Q5_K, &[LOGITS]),
    mix("Q4_1", 3, &E::Q4_1, &[LOGITS]),
    mix("Q4_0", 2, &E::Q4_0, &[LOGITS, (Down, Calibrated(true, &FirstFraction(8)), &E::Q4_1)]),
    mix("Q4_K_M", 15, &E::Q4_K, &[
        LOGITS, EXPERTS_OUT,
        (Value, UseMoreBits, &E::Q6_K),
        (Down, UseMoreBits, &E::Q6_K),
    ]),
    mix("Q4_K_S", 14, &E::Q4_K, &[
        LOGITS, EXPERTS_OUT,
        (Value, First(4), &E::Q5_K),
        (Down, FirstFraction(8), &E::Q5_K),
    ]),
    mix("IQ4_NL", 25, &E::IQ4_NL, IQ4),
    mix("IQ4_XS", 30, &E::IQ4_XS, IQ4),
    mix("Q3_K_L", 13, &E::Q3_K, &[
        LOGITS,
        (AttentionOut, EightExperts, &E::Q3_K), (AttentionOut, Always, &E::Q5_K),
        (Value, Always, &E::Q5_K),
        (Down, Always, &E::Q5_K),
    ]),
    mix("Q3_K_M", 12, &E::Q3_K, &[
        LOGITS, EXPERTS_OUT,
        (AttentionOut, Always, &E::Q4_K),
        (Value, First(2), &E::Q5_K), (Value, Always, &E::Q4_K),
        (Down, FirstFraction(16), &E::Q5_K), (Down, Always, &E::Q4_K),
    ]),
    mix("Q3_K_S", 11, &E::Q3_K, &[LOGITS, EXPERTS_OUT]),
    mix("Q2_K", 10, &E::Q2_K, &[
        LOGITS, EXPERTS_OUT,
        (AttentionOut, Always, &E::Q3_K),
        (Value, GqaAtLeast4, &E::Q4_K), (Value, Always, &E::Q3_K),
        (Down, Always, &E::Q3_K),
    ]),
    mix("Q2_K_S", 21, &E::Q2_K, &[
        LOGITS,
        (Value, GqaAtLeast4, &E::Q4_K),
        (Down, FirstFraction(8), &E::Q4_K),
    ]),
];

/// The fallback for each format with 256 weights a block, for rows that are not a whole number of
/// blocks.
pub const FALLBACKS: &[(&E, &E)] = &[
    (&E::Q2_K, &E::Q4_0),
    (&E::Q3_K, &E::Q4_0),
    (&E::Q4_K, &E::Q5_0),
    (&E::Q5_K, &E::Q5_1),
    (&E::Q6_K, &E::Q8_0),
    (&E::IQ4_XS, &E::IQ4_NL),
];

/// Parts of the names of matrices that are never quantised: they are small and sensitive, or are
/// read number by number and not multiplied.
pub const NEVER_QUANTIZED: &[&str] = &[
    "_norm.",
    "ffn_gate_inp.",
    "position_embd",
    "token_types",
    "ssm_conv1d",
    "shortconv.conv.",
    "per_layer_model_proj",
    "altup",
    "laurel",
    "tid2eid",
    "compressor_ape",
    "ple_conv1d",
    "attn_rel_b.",
    ".patch_embd",
];

impl TensorRole {
    pub fn of(name: &str, is_tied: bool) -> Option<Self> {
        let kind = name.rsplit('.').nth(1)?;
        Some(match kind {
            "output" if name == "output.weight" => Logits,
            "token_embd" | "per_layer_token_embd" if is_tied => Logits,
            "attn_k" => Key,
            "attn_v" | "attn_qkv" | "attn_kv_b" => Value,
            "attn_output" => AttentionOut,
            _ if name.contains("ffn_down") => Down,
            _ => return None,
        })
    }
}
