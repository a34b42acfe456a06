//! EmbeddingGemma: Gemma 3 with bidirectional attention, and two linear layers after pooling.

use serde_json::json;

use super::common::*;
use super::gemma::{ALL_GEMMAS, GEMMA, SINCE_GEMMA2, SINCE_GEMMA3};
use super::table::Setting::{Count, Flag};
use super::table::{Component, DimSpec, Family, Network, TensorSpec};

const ARCHITECTURE: &str = "gemma-embedding";
const PROJECTION: &[DimSpec] = &[&["out_features"], &["in_features"]];

#[rustfmt::skip]
pub static EMBEDDING_GEMMA: Family = Family {
    classes: &["Gemma3TextModel"],
    only_if: |config| config.flag("use_bidirectional_attention"),
    architecture: ARCHITECTURE,
    components: &[
        &Component { keys: &[("attention.causal", Flag(false))], ..Component::EMPTY },
        &SINCE_GEMMA3, &ALL_GEMMAS, &SINCE_GEMMA2, &DECODER, &ATTENTION, &WINDOW, &FEED_FORWARD,
    ],
    ..GEMMA
};

/// The `Dense` modules of sentence-transformers that a GGUF can have, in order, by their folders.
#[rustfmt::skip]
pub static DENSE_MODULES: [(&str, Network); 2] = [
    ("2_Dense", dense(&[&Component {
        keys: &[
            ("dense_2_feat_in",  Count("in_features")),
            ("dense_2_feat_out", Count("out_features")),
        ],
        tensors: &[TensorSpec::new("linear", "dense_2", PROJECTION)],
        ..LINEAR
    }])),
    ("3_Dense", dense(&[&Component {
        keys: &[
            ("dense_3_feat_in",  Count("in_features")),
            ("dense_3_feat_out", Count("out_features")),
        ],
        tensors: &[TensorSpec::new("linear", "dense_3", PROJECTION)],
        ..LINEAR
    }])),
];

#[rustfmt::skip]
const LINEAR: Component = Component {
    defaults: || json!({"bias": true, "activation_function": "torch.nn.modules.activation.Tanh"}),
    allowed: |_| Ok(json!({
        "bias": [false], "use_residual": [false],
        "activation_function": ["torch.nn.modules.linear.Identity", "torch.nn.Identity"],
    })),
    ..Component::EMPTY
};

const fn dense(components: &'static [&'static Component]) -> Network {
    Network {
        architecture: ARCHITECTURE,
        layers: ["", ""],
        layer_numbers: |_| Ok(Vec::new()),
        components,
    }
}
