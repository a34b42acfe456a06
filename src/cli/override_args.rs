//! The flags that change a model's metadata as it is loaded.

use kiln_engine::compile::{Overrides, RopeOverrides};
use kiln_formats::gguf::MetadataValue;

use super::{Failure, Outcome};

const HEADING: &str = "Overrides";

/// As in llama.cpp, 0 or -1 leaves a number as the model has it.
#[derive(clap::Args, Clone, Default)]
#[command(about = None, long_about = None)]
pub struct OverrideArgs {
    /// Set a key of the metadata, as in tokenizer.ggml.add_bos_token=bool:false; the types are int, float, bool and str, and bool:false removes a key of another type
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_parser = keys, help_heading = HEADING)]
    override_kv: Vec<Keys>,
    /// How RoPE is stretched to a longer context [default: as the model says, or linear]
    #[arg(long, value_name = "HOW", value_parser = ["none", "linear", "yarn"], help_heading = HEADING)]
    rope_scaling: Option<String>,
    /// Stretch the context by this factor
    #[arg(long, value_name = "X", value_parser = number, help_heading = HEADING)]
    #[arg(overrides_with = "rope_freq_scale")]
    rope_scale: Option<f32>,
    /// The same as --rope-scale 1/X
    #[arg(long, value_name = "X", value_parser = number, help_heading = HEADING, hide_short_help = true)]
    rope_freq_scale: Option<f32>,
    /// RoPE's base frequency
    #[arg(long, value_name = "X", value_parser = number, help_heading = HEADING, hide_short_help = true)]
    rope_freq_base: Option<f32>,
    /// The context that YaRN stretches [default: the trained one]
    #[arg(long, value_name = "N", help_heading = HEADING)]
    yarn_orig_ctx: Option<u32>,
    /// How far YaRN leaves the high frequencies alone, from 0 to 1
    #[arg(long, value_name = "X", value_parser = number, help_heading = HEADING, hide_short_help = true)]
    #[arg(allow_negative_numbers = true)]
    yarn_ext_factor: Option<f32>,
    /// Scale the rotated queries and keys by this
    #[arg(long, value_name = "X", value_parser = number, help_heading = HEADING, hide_short_help = true)]
    #[arg(allow_negative_numbers = true)]
    yarn_attn_factor: Option<f32>,
    /// The rotations in the original context above which YaRN keeps a frequency [default: 32]
    #[arg(long, value_name = "X", value_parser = number, help_heading = HEADING, hide_short_help = true)]
    #[arg(allow_negative_numbers = true)]
    yarn_beta_fast: Option<f32>,
    /// The rotations below which it stretches one in full [default: 1]
    #[arg(long, value_name = "X", value_parser = number, help_heading = HEADING, hide_short_help = true)]
    #[arg(allow_negative_numbers = true)]
    yarn_beta_slow: Option<f32>,
}

#[derive(Clone)]
struct Keys(Vec<(String, MetadataValue)>);

fn number(text: &str) -> Result<f32, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|x: &f32| x.is_finite() && (*x >= 0.0 || *x == -1.0));
    number.ok_or("use a number over 0")
}

/// Parses a list with commas between its items. A string's value may have commas of its own.
fn keys(text: &str) -> Result<Keys, &'static str> {
    let mut keys = Vec::new();
    for item in text.split(',') {
        let typed = item
            .split_once('=')
            .and_then(|(key, rest)| Some((key, rest.split_once(':')?)));
        let typed = typed
            .filter(|(key, _)| !key.is_empty())
            .and_then(|(key, typed)| {
                let value = match typed {
                    ("int", value) => match value.parse::<u32>() {
                        Ok(small) => small.into(),
                        Err(_) => value.parse::<i32>().ok()?.into(),
                    },
                    ("float", value) => value.parse::<f32>().ok().filter(|x| x.is_finite())?.into(),
                    ("bool", value) => value.parse::<bool>().ok()?.into(),
                    ("str", value) => value.into(),
                    _ => return None,
                };
                Some((key.to_owned(), value))
            });
        let has_type = ["=int:", "=float:", "=bool:"]
            .iter()
            .any(|it| item.contains(it));
        match (typed, keys.last_mut()) {
            (Some(typed), _) => keys.push(typed),
            (None, Some((_, MetadataValue::Text(text)))) if !has_type => {
                text.extend(format!(",{item}").bytes())
            }
            (None, _) => {
                return Err("use KEY=TYPE:VALUE, with a value of the type int, float, bool or str");
            }
        }
    }
    Ok(Keys(keys))
}

/// Hides these flags from the help of a command that concerns only the model's file.
pub fn hide(command: clap::Command) -> clap::Command {
    command.mut_args(|flag| match flag.get_help_heading() {
        Some(HEADING) => flag.hide(true),
        _ => flag,
    })
}

impl OverrideArgs {
    pub fn overrides(&self) -> Overrides {
        let given = |number: Option<f32>| number.filter(|&x| x > 0.0);
        Overrides {
            keys: self
                .override_kv
                .iter()
                .flat_map(|keys| keys.0.clone())
                .collect(),
            rope: RopeOverrides {
                scaling: self.rope_scaling.clone(),
                factor: given(self.rope_scale).or(given(self.rope_freq_scale).map(f32::recip)),
                base: given(self.rope_freq_base),
                original_context: self.yarn_orig_ctx.filter(|&tokens| tokens > 0),
                extrapolation: self.yarn_ext_factor.filter(|&x| x >= 0.0),
                magnitude: given(self.yarn_attn_factor),
                beta_fast: given(self.yarn_beta_fast),
                beta_slow: given(self.yarn_beta_slow),
            },
        }
    }

    /// Refuses any override, for a command that concerns only the model's file.
    pub fn refuse(&self) -> Outcome {
        match self.overrides().is_empty() {
            true => Ok(()),
            false => Err(Failure::Usage(
                "an override is applied as the model loads; give it to `run`, `chat` or `serve`"
                    .into(),
            )),
        }
    }
}
