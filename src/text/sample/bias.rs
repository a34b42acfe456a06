//! Fixed changes to the logits of chosen tokens.

use std::collections::HashMap;

use kiln_base::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Tokenizer;

/// Biases to add to logits. They are read from OpenAI's `{"15043": 2}` and from llama.cpp's
/// `[[15043, 2], ["Hello", false]]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct LogitBias(Vec<(BiasTarget, f32)>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum BiasTarget {
    Token(u32),
    /// The bias applies to every token of this text.
    Text(String),
}

const MAX_BIAS: f32 = 1e9;

fn is_in_range(bias: &f32) -> bool {
    (f32::NEG_INFINITY..=MAX_BIAS).contains(bias)
}

impl LogitBias {
    /// Parses flags such as `15043+1` and `2-inf`.
    pub fn from_flags(flags: &[String]) -> Option<Self> {
        let parse = |flag: &String| {
            let (token, bias) = flag.split_at(flag.find(['+', '-'])?);
            let bias = bias.parse().ok().filter(is_in_range)?;
            Some((BiasTarget::Token(token.parse().ok()?), bias))
        };
        flags.iter().map(parse).collect::<Option<_>>().map(Self)
    }

    pub(super) fn by_token(&self, tokenizer: &Tokenizer) -> Result<HashMap<u32, f32>> {
        let mut sums = HashMap::new();
        for (target, bias) in &self.0 {
            let tokens = match target {
                BiasTarget::Text(text) => tokenizer.encode_fragment(text.as_bytes())?,
                BiasTarget::Token(token) if (*token as usize) < tokenizer.len() => vec![*token],
                BiasTarget::Token(token) => {
                    return Err(Error::Input(format!(
                        "logit_bias names the token {token}; use ids below {}",
                        tokenizer.len()
                    )));
                }
            };
            for token in tokens {
                *sums.entry(token).or_default() += bias;
            }
        }
        Ok(sums)
    }
}

impl TryFrom<Value> for LogitBias {
    type Error = &'static str;

    fn try_from(json: Value) -> Result<Self, Self::Error> {
        const FAULT: &str = "logit_bias must pair tokens with numbers up to 1e9, or with false";
        let pairs: Vec<(BiasTarget, Value)> = match json {
            Value::Object(entries) => {
                let target =
                    |key: String| key.parse().map_or(BiasTarget::Text(key), BiasTarget::Token);
                let entries = entries.into_iter();
                entries.map(|(key, bias)| (target(key), bias)).collect()
            }
            list => Vec::deserialize(list).map_err(|_| FAULT)?,
        };
        let read = |(target, bias): (_, Value)| match bias {
            Value::Bool(false) => Some((target, f32::NEG_INFINITY)),
            _ => Some((target, bias.as_f64().map(|n| n as f32).filter(is_in_range)?)),
        };
        Option::from_iter(pairs.into_iter().map(read))
            .map(Self)
            .ok_or(FAULT)
    }
}

impl From<LogitBias> for Value {
    fn from(list: LogitBias) -> Self {
        let pair = |(target, bias): (BiasTarget, f32)| match bias.is_finite() {
            true => json!([target, bias]),
            false => json!([target, false]),
        };
        list.0.into_iter().map(pair).collect()
    }
}
