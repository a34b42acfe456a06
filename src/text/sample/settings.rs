//! What a user can ask of the sampler, under the names of llama.cpp's requests.

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::Metadata;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::bias::LogitBias;
use super::order::Order;

const MAX_TOP_LOGPROBS: usize = 1000;
const MAX_BREAKERS: usize = 256;

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr,)*) => {
        /// Every field is optional, so that settings from several places can be layered.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct Settings {
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")]
            pub $name: Option<$type>,)*
            /// Report log-probabilities, with this many alternatives to each token.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub n_probs: Option<usize>,
        }

        /// Settings with the defaults filled in.
        #[derive(Clone)]
        pub(super) struct ResolvedSettings {
            $(pub $name: $type,)*
        }

        impl Settings {
            /// Takes from `fallback` whatever is not set here.
            pub fn or(self, fallback: &Self) -> Self {
                Self {
                    $($name: self.$name.or_else(|| fallback.$name.clone()),)*
                    n_probs: self.n_probs.or(fallback.n_probs),
                }
            }

            /// Returns llama.cpp's defaults.
            pub fn defaults() -> Self {
                Self { $($name: Some($default),)* n_probs: None }
            }

            pub(super) fn resolve(self) -> ResolvedSettings {
                ResolvedSettings { $($name: self.$name.unwrap_or($default),)* }
            }
        }
    };
}

settings! {
    temperature: f32 = 0.8,
    dynatemp_range: f32 = 0.0,
    dynatemp_exponent: f32 = 1.0,
    /// A value of 0 or less keeps every token.
    top_k: i64 = 40,
    top_p: f32 = 0.95,
    min_p: f32 = 0.05,
    typical_p: f32 = 1.0,
    top_n_sigma: f32 = -1.0,
    xtc_probability: f32 = 0.0,
    xtc_threshold: f32 = 0.1,
    min_keep: i64 = 0,
    /// A value of -1 means the whole sequence.
    repeat_last_n: i64 = 64,
    repeat_penalty: f32 = 1.0,
    presence_penalty: f32 = 0.0,
    frequency_penalty: f32 = 0.0,
    dry_multiplier: f32 = 0.0,
    dry_base: f32 = 1.75,
    dry_allowed_length: i64 = 2,
    dry_penalty_last_n: i64 = 64,
    dry_sequence_breakers: Vec<String> = ["\n", ":", "\"", "*"].map(String::from).into(),
    mirostat: i64 = 0,
    mirostat_tau: f32 = 5.0,
    mirostat_eta: f32 = 0.1,
    samplers: Order = Order::default(),
    logit_bias: LogitBias = LogitBias::default(),
    ignore_eos: bool = false,
    seed: Seed = Seed(-1),
}

/// The random seed. A value of -1 means a new seed each time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Seed(pub i128);

impl<'de> Deserialize<'de> for Seed {
    // This goes through `Number` because a flattened struct cannot read an `i128`.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let whole = serde_json::Number::deserialize(deserializer)?.as_i128();
        (whole.map(Self)).ok_or_else(|| D::Error::custom("seed must be a whole number"))
    }
}

/// The names that flags and GGUF files have for some settings.
const ALIASES: [(&str, &str); 10] = [
    ("temp", "temperature"),
    ("typical", "typical_p"),
    ("top_nsigma", "top_n_sigma"),
    ("dynatemp_exp", "dynatemp_exponent"),
    ("mirostat_ent", "mirostat_tau"),
    ("mirostat_lr", "mirostat_eta"),
    ("sequence", "samplers"),
    ("sampler_seq", "samplers"),
    ("penalty_last_n", "repeat_last_n"),
    ("penalty_repeat", "repeat_penalty"),
];

impl Settings {
    /// Reads the settings that the model's metadata recommends. Invalid ones are ignored.
    pub fn from_metadata(metadata: &Metadata) -> Self {
        let mut settings = Self::default();
        for (key, _) in metadata.iter() {
            let Some(name) = key.strip_prefix("general.sampling.") else {
                continue;
            };
            let text = (metadata.require::<i128>(key).map(|n| n.to_string()))
                .or_else(|_| metadata.require::<f32>(key).map(|n| n.to_string()))
                .or_else(|_| metadata.require::<&str>(key).map(String::from));
            let _ = text.and_then(|text| settings.set(name, &text));
        }
        settings
    }

    /// Changes one setting, given by its name in a request or as a flag.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let name = name.trim_start_matches('-').replace('-', "_");
        let alias = ALIASES.iter().find(|(alias, _)| *alias == name);
        let name = alias.map_or(name.as_str(), |(_, name)| name);
        let number = || value.parse::<f64>().ok().filter(|n| n.is_finite());
        let json = serde_json::from_str(value)
            .ok()
            .filter(|json: &Value| !json.is_null());
        let json = json.or_else(|| number().map(Value::from));
        let change = Value::from_iter([(name, json.unwrap_or_else(|| value.into()))]);
        let change = Self::deserialize(change).map_err(|error| {
            let remedy = match &serde_json::json!(Self::defaults())[name] {
                _ if name == "samplers" || name == "logit_bias" => format!(": {error}"),
                Value::Bool(_) => "; use true or false".into(),
                Value::Array(_) => r#"; use a list such as ["a", "b"]"#.into(),
                default if default.is_f64() => "; use a number".into(),
                _ => "; use a whole number".into(),
            };
            Error::Input(format!("{name} cannot be {}{remedy}", quoted(value)))
        })?;
        if change == Self::default() {
            return Err(Error::Input(format!(
                "{} is not a setting; use one such as temp, top_k, top_p or seed",
                quoted(name)
            )));
        }
        change.check()?;
        *self = change.or(self);
        Ok(())
    }

    /// Checks that every setting is in its range. The error begins with the name of the setting.
    pub fn check(&self) -> Result<()> {
        macro_rules! within {
            ($range:expr, $words:expr, $($name:ident),+) => {$(
                if let Some(value) = self.$name.filter(|value| !$range.contains(value)) {
                    let (name, words) = (stringify!($name), $words);
                    return Err(Error::Input(format!("{name} cannot be {value}; use {words}")));
                }
            )+};
        }
        within!(
            0.0..=1.0,
            "0 to 1",
            top_p,
            min_p,
            typical_p,
            xtc_probability,
            xtc_threshold
        );
        within!(0.0..=f32::MAX, "0 or more", temperature);
        within!(
            0.0..=100.0,
            "0 to 100",
            dynatemp_range,
            dynatemp_exponent,
            dry_multiplier
        );
        within!(0.0..=100.0, "0 to 100", mirostat_tau, mirostat_eta);
        within!(
            -100.0..=100.0,
            "-100 to 100",
            presence_penalty,
            frequency_penalty
        );
        within!(-1.0..=100.0, "up to 100, or -1 for off", top_n_sigma);
        within!(0.01..=100.0, "0.01 to 100, where 1 is off", repeat_penalty);
        within!(1.0..=100.0, "1 to 100", dry_base);
        within!(
            -1..=i64::MAX,
            "0 or more, or -1 for all",
            repeat_last_n,
            dry_penalty_last_n
        );
        within!(0..=i64::MAX, "0 or more", min_keep, dry_allowed_length);
        within!(0..=2, "0, 1 or 2", mirostat);
        within!(
            0..=MAX_TOP_LOGPROBS,
            format!("0 to {MAX_TOP_LOGPROBS}"),
            n_probs
        );
        let breakers = self.dry_sequence_breakers.as_deref().unwrap_or_default();
        if breakers.len() > MAX_BREAKERS {
            return Err(Error::Input(format!(
                "dry_sequence_breakers has {} entries; give at most {MAX_BREAKERS}",
                breakers.len()
            )));
        }
        Ok(())
    }
}
