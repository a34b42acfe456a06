//! Refuses the keys and tensors that lowering never asked for, since each may stand for arithmetic
//! that would be left out. Those that are known to be harmless are listed here.

use kiln_base::{Cause, Error, Result, quoted};
use kiln_formats::gguf::{FromValue, MetadataValue};

use super::ollama;
use super::source::Source;

/// Keys that repeat what the tensors show, or that a converter writes whether a family has the
/// block or not.
const DESCRIPTIVE_KEYS: &[&str] = &[
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.output_lora_rank",
    "attention.q_lora_rank",
    "attention.recurrent_layers",
    "attention.value_length",
    "classifier.output_labels",
    "context_length",
    "dense_2_feat_in",
    "dense_2_feat_out",
    "dense_3_feat_in",
    "dense_3_feat_out",
    "embedding_length",
    "embedding_length_out",
    "expert_count",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
    "full_attention_interval",
    "hash_layer_count",
    "hyper_connection.low_rank",
    "interleave_moe_layer_step",
    "leading_dense_block_count",
    "moe_every_n_layers",
    "moe_latent_size",
    "ple.conv_kernel",
    "ple.layers",
    "pooling_type",
    "rope.scaling.finetuned",
    "rope.scaling.mscale",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "shortconv.l_cache",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "tensor_data_layout",
    "vocab_size",
];

/// The prefixes of the keys about images and audio, which running text does not need.
const MEDIA_KEYS: &[&str] = &[
    "vision.",
    "audio.",
    "mm.",
    "image_token_",
    "image_start_token_",
    "image_end_token_",
    "video_",
    "vision_start_token_",
    "vision_end_token_",
    "spatial_merge_size",
    "deepstack_mapping",
    "n_deepstack_layers",
    "mrope_",
    "rope.mrope_",
];

/// Publishers put what they like outside the architecture's own keys. These are the prefixes there
/// that are known to change the arithmetic.
const FOREIGN_ARITHMETIC: &[&str] = &["prism.", "xielu."];

/// The tensor prefixes of the vision tower, the audio tower, their projectors, and the multi-token
/// prediction (MTP) head.
const OTHER_TOWERS: &[&str] = &[
    "v.",
    "a.",
    "mm.",
    "model.vision_tower.",
    "vision_tower.",
    "mtp.",
];

pub fn check(source: &Source) -> Result<()> {
    let own = format!("{}.", source.architecture);
    for (key, value) in source.unread_keys() {
        let is_harmless = match key.strip_prefix(&own) {
            Some(key) => {
                DESCRIPTIVE_KEYS.contains(&key) || starts_with_any(key, MEDIA_KEYS) || is_off(value)
            }
            None => !starts_with_any(key, FOREIGN_ARITHMETIC) || value.is_bool() && is_off(value),
        };
        if !is_harmless {
            let (key, architecture) = (key.into(), source.architecture.into());
            return Err(Cause::UnknownKey { key, architecture }.into());
        }
    }
    for name in source.unused_tensors() {
        let is_drafting = source.is_drafting(name)?;
        // An input scale is for kernels that round their activations to four bits.
        let is_unneeded = name.ends_with(".input_scale") || ollama::is_stray_buffer(name);
        if !(is_drafting || is_unneeded || starts_with_any(name, OTHER_TOWERS)) {
            return Err(Error::Unsupported(format!(
                "the tensor {} is no part of {} as Kiln knows it; update Kiln, or use another \
                 model",
                quoted(name),
                source.architecture
            )));
        }
    }
    Ok(())
}

fn starts_with_any(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether a value is zero or false, as in `attention.max_alibi_bias = 0`.
fn is_off(value: &MetadataValue) -> bool {
    f32::from_value(value) == Some(0.0)
}
