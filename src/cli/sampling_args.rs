//! llama.cpp's sampling flags.

use kiln_text::sample::{LogitBias, Order, Seed, Settings};

use super::{Failure, Outcome};

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingArgs {
    /// 0 always takes the likeliest token [default: 0.8]
    #[arg(long, alias = "temperature", value_name = "T")]
    temp: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "K")]
    top_k: Option<i64>,
    /// Keep the likeliest tokens whose probabilities add up to P [default: 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens at least P times as likely as the likeliest [default: 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// The same seed gives the same text [default: -1, which is random]
    #[arg(short, long)]
    seed: Option<i128>,
    /// End the text before TEXT; may be repeated
    #[arg(
        short = 'r',
        long,
        alias = "reverse-prompt",
        value_name = "TEXT",
        allow_hyphen_values = true
    )]
    pub stop: Vec<String>,
    /// Weaken the logits of recent tokens by this factor [default: 1, off]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// How many tokens are recent; -1 is all [default: 64]
    #[arg(long, value_name = "N", hide_short_help = true)]
    repeat_last_n: Option<i64>,
    /// Take this from the logit of each recent token [default: 0]
    #[arg(long, value_name = "X", hide_short_help = true)]
    presence_penalty: Option<f32>,
    /// Take this from a token's logit for each recent use [default: 0]
    #[arg(long, value_name = "X", hide_short_help = true)]
    frequency_penalty: Option<f32>,
    /// DRY's penalty for continuing a repeated passage [default: 0, off]
    #[arg(long, value_name = "X", hide_short_help = true)]
    dry_multiplier: Option<f32>,
    /// Its growth with each further token of the passage [default: 1.75]
    #[arg(long, value_name = "X", hide_short_help = true)]
    dry_base: Option<f32>,
    /// The longest repeat that goes free [default: 2]
    #[arg(long, value_name = "N", hide_short_help = true)]
    dry_allowed_length: Option<i64>,
    /// How far back DRY looks; -1 is all [default: 64]
    #[arg(long, value_name = "N", hide_short_help = true)]
    dry_penalty_last_n: Option<i64>,
    /// A text that ends a passage, or `none`; may be repeated [default: newline : " *]
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        hide_short_help = true
    )]
    dry_sequence_breaker: Vec<String>,
    /// Keep logits within N standard deviations of the highest [default: -1, off]
    #[arg(long, alias = "top-nsigma", value_name = "N", hide_short_help = true)]
    top_n_sigma: Option<f32>,
    /// Keep the tokens of most typical surprise, up to probability P [default: 1, off]
    #[arg(long, alias = "typical", value_name = "P", hide_short_help = true)]
    typical_p: Option<f32>,
    /// How often XTC drops the likeliest tokens [default: 0, off]
    #[arg(long, value_name = "P", hide_short_help = true)]
    xtc_probability: Option<f32>,
    /// XTC drops all but the last of the tokens this likely [default: 0.1]
    #[arg(long, value_name = "P", hide_short_help = true)]
    xtc_threshold: Option<f32>,
    /// Move the temperature by up to this, with the model's uncertainty [default: 0, off]
    #[arg(long, value_name = "X", hide_short_help = true)]
    dynatemp_range: Option<f32>,
    /// The power of the uncertainty in that [default: 1]
    #[arg(long, alias = "dynatemp-exp", value_name = "X", hide_short_help = true)]
    dynatemp_exponent: Option<f32>,
    /// Use Mirostat 1 or 2 in place of every sampler but the temperature [default: 0, off]
    #[arg(long, value_name = "VERSION", hide_short_help = true)]
    mirostat: Option<i64>,
    /// Mirostat's target surprise, in bits [default: 5]
    #[arg(long, alias = "mirostat-ent", value_name = "X", hide_short_help = true)]
    mirostat_tau: Option<f32>,
    /// Mirostat's learning rate [default: 0.1]
    #[arg(long, alias = "mirostat-lr", value_name = "X", hide_short_help = true)]
    mirostat_eta: Option<f32>,
    /// The samplers and their order
    /// [default: penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature]
    #[arg(
        long,
        aliases = ["sampler-seq", "sampling-seq"],
        value_name = "NAMES",
        hide_short_help = true
    )]
    samplers: Option<Order>,
    /// Change a token's logit, as in 15043+1 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID±BIAS", hide_short_help = true)]
    logit_bias: Vec<String>,
    /// Never choose an end token
    #[arg(long, hide_short_help = true)]
    ignore_eos: bool,
}

impl SamplingArgs {
    pub fn settings(&self) -> Outcome<Settings> {
        let usage = |text: &str| Failure::Usage(text.into());
        if (self.seed).is_some_and(|seed| !(-1..=u64::MAX.into()).contains(&seed)) {
            return Err(usage("use a seed from 0 to 2^64 - 1, or -1"));
        }
        let logit_bias = LogitBias::from_flags(&self.logit_bias)
            .ok_or_else(|| usage("give --logit-bias a token's id and a change, as in 15043+1"))?;
        let breakers = self.dry_sequence_breaker.iter();
        let breakers = breakers.filter(|text| *text != "none").cloned().collect();
        let settings = Settings {
            temperature: self.temp,
            dynatemp_range: self.dynatemp_range,
            dynatemp_exponent: self.dynatemp_exponent,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            typical_p: self.typical_p,
            top_n_sigma: self.top_n_sigma,
            xtc_probability: self.xtc_probability,
            xtc_threshold: self.xtc_threshold,
            repeat_last_n: self.repeat_last_n,
            repeat_penalty: self.repeat_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            dry_multiplier: self.dry_multiplier,
            dry_base: self.dry_base,
            dry_allowed_length: self.dry_allowed_length,
            dry_penalty_last_n: self.dry_penalty_last_n,
            dry_sequence_breakers: (!self.dry_sequence_breaker.is_empty()).then_some(breakers),
            mirostat: self.mirostat,
            mirostat_tau: self.mirostat_tau,
            mirostat_eta: self.mirostat_eta,
            samplers: self.samplers.clone(),
            logit_bias: (!self.logit_bias.is_empty()).then_some(logit_bias),
            ignore_eos: self.ignore_eos.then_some(true),
            seed: self.seed.map(Seed),
            ..Settings::default()
        };
        let as_flag = |error: kiln_base::Error| format!("--{error}").replace('_', "-");
        settings.check().map_err(|error| usage(&as_flag(error)))?;
        Ok(settings)
    }
}
