//! The order of the samplers, which a user may change.

use kiln_base::quoted;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SamplerStage {
    Penalties,
    Dry,
    TopNSigma,
    TopK,
    Typical,
    TopP,
    MinP,
    Xtc,
    Temperature,
}

/// The samplers in their default order, each with llama.cpp's letter and names for it.
const STAGES: [(SamplerStage, char, &[&str]); 9] = [
    (SamplerStage::Penalties, 'e', &["penalties"]),
    (SamplerStage::Dry, 'd', &["dry"]),
    (SamplerStage::TopNSigma, 's', &["top_n_sigma"]),
    (SamplerStage::TopK, 'k', &["top_k"]),
    (
        SamplerStage::Typical,
        'y',
        &["typ_p", "typical_p", "typical", "typ"],
    ),
    (SamplerStage::TopP, 'p', &["top_p", "nucleus"]),
    (SamplerStage::MinP, 'm', &["min_p"]),
    (SamplerStage::Xtc, 'x', &["xtc"]),
    (SamplerStage::Temperature, 't', &["temperature", "temp"]),
];

/// An order of samplers. It is read from a list of names, from names separated by semicolons, or
/// from a string of letters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Vec<&'static str>")]
pub struct Order(pub(super) Vec<SamplerStage>);

impl Default for Order {
    fn default() -> Self {
        Self(STAGES.map(|(stage, ..)| stage).into())
    }
}

fn named(name: &str) -> Result<SamplerStage, String> {
    let plain = name.trim().replace('-', "_");
    let found = STAGES.iter().find(|entry| entry.2.contains(&&*plain));
    found.map(|entry| entry.0).ok_or_else(|| {
        let known = Vec::from(Order::default()).join(";");
        format!("samplers has no {}; choose from {known}", quoted(name))
    })
}

impl std::str::FromStr for Order {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let by_letter = |letter| Some(STAGES.iter().find(|entry| entry.1 == letter)?.0);
        let names = text.split([';', ',']).filter(|name| !name.is_empty());
        let stages = names.map(named).collect::<Result<_, _>>();
        Self::new(
            stages.or_else(|fault| Option::from_iter(text.chars().map(by_letter)).ok_or(fault))?,
        )
    }
}

impl Order {
    fn new(stages: Vec<SamplerStage>) -> Result<Self, String> {
        match (0..stages.len()).any(|index| stages[..index].contains(&stages[index])) {
            true => Err("samplers names one twice; give each once".into()),
            false => Ok(Self(stages)),
        }
    }
}

impl TryFrom<Value> for Order {
    type Error = String;

    fn try_from(json: Value) -> Result<Self, String> {
        if let Some(text) = json.as_str() {
            return text.parse();
        }
        let names = Vec::<String>::deserialize(json).map_err(|_| "samplers must list names")?;
        Self::new(Result::from_iter(names.iter().map(|name| named(name)))?)
    }
}

impl From<Order> for Vec<&'static str> {
    fn from(order: Order) -> Self {
        let entry = |stage| STAGES.iter().find(|entry| entry.0 == stage);
        (order
            .0
            .into_iter()
            .filter_map(entry)
            .map(|entry| entry.2[0]))
        .collect()
    }
}
