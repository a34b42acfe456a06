//! Mistral 3: Mistral Small 3.1 and later, which have Mistral's text model, and Ministral 3, which
//! adds an attention temperature. Both take pictures through Pixtral.

use kiln_base::Result;
use kiln_formats::gguf::MetadataValue;
use serde_json::json;

use super::common::*;
use super::llama::{LLAMA, LLAMA_ATTENTION};
use super::pixtral;
use super::table::Setting::Computed;
use super::table::{Component, Family, always};
use crate::convert::config::Config;
use crate::convert::rope;

#[rustfmt::skip]
pub static MINISTRAL3: Family = Family {
    classes: &["Mistral3ForConditionalGeneration", "Ministral3ForCausalLM"],
    only_if: |config| Ok(config.get::<String>("model_type")?.is_some_and(|it| it == "ministral3")),
    architecture: "mistral3",
    towers: &[&pixtral::PIXTRAL],
    components: &[
        &Component {
            defaults: || json!({"head_dim": 128, "rms_norm_eps": 1e-5}),
            keys: &[
                ("attention.temperature_scale",          Computed(temperature_scale)),
                ("rope.scaling.original_context_length", Computed(temperature_period)),
            ],
            ..Component::EMPTY
        },
        &WITH_TOWER, &DECODER, &NORMS, &LLAMA_ATTENTION, &WINDOW, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..LLAMA
};

#[rustfmt::skip]
pub static MISTRAL3: Family = Family {
    classes: &["Mistral3ForConditionalGeneration"],
    only_if: always,
    components: &[
        &Component {
            defaults: || json!({"sliding_window": 4096}),
            // If the text model does not name its type, this is still the whole model's.
            allowed: |_| Ok(json!({"model_type": ["mistral", "mistral3"]})),
            ..Component::EMPTY
        },
        &WITH_TOWER, &DECODER, &NORMS, &LLAMA_ATTENTION, &WINDOW, &FEED_FORWARD, &SILU, &OUTPUT,
    ],
    ..MINISTRAL3
};

static WITH_TOWER: Component = Component {
    derived: &[("tie_word_embeddings", |c| Ok(c.has("vision_config").into()))],
    renames: &[("language_model.", "")],
    ..Component::EMPTY
};

fn rope_settings(config: &Config) -> Result<Config> {
    rope::settings(config)?.ok_or(config.invalid("rope_parameters"))
}

fn temperature_scale(config: &Config) -> Result<Option<MetadataValue>> {
    const KEY: &str = "llama_4_scaling_beta";
    match rope_settings(config)?.get::<f32>(KEY)? {
        Some(beta @ 0.0..=f32::MAX) => Ok(Some(beta.into())),
        _ => Err(rope_settings(config)?.invalid(KEY)),
    }
}

fn temperature_period(config: &Config) -> Result<Option<MetadataValue>> {
    let period = rope_settings(config)?.count("original_max_position_embeddings")?;
    Ok(Some((period as u32).into()))
}
