//! The settings that are stored with a model.

use kiln_base::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::parameters::{self, SAMPLING};

/// What a Modelfile says besides its files. This is a part of the formats of `entry.json` and of
/// plans: a field may be added, but never changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelSettings {
    /// The source of a Go template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    /// The turns that every conversation begins with, in the form of Ollama's API.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub messages: Vec<Value>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub parameters: Map<String, Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub license: Vec<String>,
    /// Ollama's names for a built-in format of prompts, and for one of replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renderer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parser: Option<String>,
    /// The oldest version of Ollama that runs the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requires: Option<String>,
    /// The model that this one was created from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
}

impl ModelSettings {
    /// Checks the parameters' types, and takes an empty text or a null for no setting, as Go does.
    pub fn normalized(mut self) -> Result<Self> {
        let Self {
            template,
            system,
            renderer,
            parser,
            requires,
            ..
        } = &mut self;
        for text in [template, system, renderer, parser, requires] {
            text.take_if(|it| it.is_empty());
        }
        self.license.retain(|it| !it.is_empty());
        self.parameters.retain(|_, value| !value.is_null());
        for (name, value) in &mut self.parameters {
            *value = parameters::normalize(name, value)?;
        }
        Ok(self)
    }

    /// Takes from `base` what is not set here. Licences add up.
    pub(super) fn over(self, mut base: Self) -> Self {
        base.parameters.extend(self.parameters);
        Self {
            template: self.template.or(base.template),
            system: self.system.or(base.system),
            messages: if self.messages.is_empty() {
                base.messages
            } else {
                self.messages
            },
            parameters: base.parameters,
            license: [base.license, self.license].concat(),
            renderer: self.renderer.or(base.renderer),
            parser: self.parser.or(base.parser),
            requires: self.requires.or(base.requires),
            parent: self.parent.or(base.parent),
        }
    }

    /// A parameter that counts something. A negative value leaves the choice to the program.
    pub fn count(&self, name: &str) -> Option<usize> {
        self.parameters.get(name)?.as_u64()?.try_into().ok()
    }

    pub fn stop(&self) -> Vec<String> {
        let texts = self.parameters.get("stop").and_then(Value::as_array);
        let texts = texts.into_iter().flatten().filter_map(Value::as_str);
        texts.map(String::from).collect()
    }

    /// The sampler's parameters.
    pub fn sampling(&self) -> impl Iterator<Item = (&'static str, &Value)> {
        (SAMPLING.into_iter()).filter_map(|name| Some((name, self.parameters.get(name)?)))
    }

    /// The names of the stored parameters that Ollama does not apply.
    pub fn unknown_parameters(&self) -> Vec<&str> {
        let names = self.parameters.keys().map(String::as_str);
        names.filter(|name| !parameters::is_known(name)).collect()
    }

    /// Each parameter, and each stop string on its own.
    pub fn parameter_values(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.parameters.iter().flat_map(|(name, value)| {
            let values = value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice);
            values.iter().map(move |value| (&**name, value))
        })
    }
}
