//! Renders small conversations of recognisable words, to learn what a template does with them.

use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::message::Tool;
use super::pattern::is_placeholder;
use crate::template::{Rendered, Template, is_too_costly};

pub const QUESTION: &str = "probequestion";
pub const TEXT: &str = "probetext";
pub const REASONING: &str = "probethought";
pub const PURPOSE: &str = "probepurpose";
pub const NAMES: [&str; 2] = ["probetoola", "probetoolb"];
pub const KEYS: [&str; 2] = ["probekeya", "probekeyb"];
pub const VALUES: [&str; 2] = ["probevaluea", "probevalueb"];
/// The ids have nine characters because some templates check the length.
pub const IDS: [&str; 2] = ["probeidaa", "probeidbb"];
pub const EOS: &str = "<|probeend|>";

/// A probe's markers are found by comparing texts, so the work has to be bounded by their length.
const MAX_TURN_BYTES: usize = 8 << 10;

/// What a template needs beyond the usual variables and messages.
#[derive(Clone, Default)]
pub struct Needs {
    /// Whether it fails without Firefunction's variables.
    pub functions: bool,
    /// Whether it refuses a message of the assistant's that has no field for reasoning.
    pub reasoning: bool,
    /// The roles whose content it takes only as a list of parts.
    pub parts: Vec<&'static str>,
}

impl Needs {
    pub fn render(&self, template: &Template, mut variables: Value) -> kiln_base::Result<Rendered> {
        if self.functions {
            // These can be placeholders, because the tools are already in the system message.
            let today = chrono::Local::now().format("%b %d %Y").to_string();
            for (name, value) in [("functions", ""), ("datetime", &today)] {
                if variables.get(name).is_none() {
                    variables[name] = value.into();
                }
            }
        }
        // TranslateGemma reads its languages from each part. The default is llama.cpp's.
        let mut part = Map::from_iter([("type".into(), "text".into())]);
        for name in ["source_lang_code", "target_lang_code"] {
            if !self.parts.is_empty() && template.source().contains(name) {
                let code = variables.get(name).cloned();
                part.insert(name.into(), code.unwrap_or("en-GB".into()));
            }
        }
        for turn in variables["messages"].as_array_mut().into_iter().flatten() {
            if self.reasoning && turn["role"] == "assistant" && turn["reasoning_content"].is_null()
            {
                turn["reasoning_content"] = "".into();
            }
            if turn["content"].is_string() && self.parts.iter().any(|role| turn["role"] == *role) {
                part.insert("text".into(), turn["content"].take());
                turn["content"] = json!([part]);
            }
        }
        template.render(&variables)
    }
}

#[derive(Clone)]
pub struct Probe<'a> {
    pub template: &'a Template,
    pub needs: Needs,
    pub has_tools: bool,
    pub thinks: bool,
    /// The budget that all the probes of one template share.
    pub steps_left: &'a Cell<u64>,
}

impl Probe<'_> {
    pub fn without_thinking(&self) -> Self {
        Self {
            thinks: false,
            ..self.clone()
        }
    }

    pub fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Option<String> {
        let parameter = json!({"type": "string", "description": "x"});
        let tools = NAMES.map(|name| Tool {
            name: name.into(),
            description: Some(PURPOSE.into()),
            parameters: Some(json!({"properties": {KEYS[0]: parameter, KEYS[1]: parameter}})),
        });
        let variables = json!({
            "messages": messages, "tools": self.has_tools.then_some(tools),
            "add_generation_prompt": add_generation_prompt, "bos_token": "", "eos_token": EOS,
            "enable_thinking": self.thinks, "thinking": self.thinks,
        });
        // A template that runs out of steps here would do so in every other probe too.
        let left = self.steps_left.get().checked_sub(1)?;
        let rendered = self.needs.render(self.template, variables);
        let steps = match &rendered {
            Ok(rendered) => rendered.steps,
            Err(error) if is_too_costly(error) => left,
            Err(_) => 0,
        };
        self.steps_left.set(left.saturating_sub(steps));
        Some(rendered.ok()?.text)
    }

    /// Whether the prompt for a reply to `messages` contains `word`.
    pub fn shows(&self, messages: &[Value], word: &str) -> bool {
        (self.render(messages, true)).is_some_and(|prompt| prompt.contains(word))
    }

    /// Renders a user's question and then `messages`, and returns what follows the question's text.
    pub fn after_question(
        &self,
        messages: &[Value],
        add_generation_prompt: bool,
    ) -> Option<String> {
        let messages = [&[say("user", QUESTION)], messages].concat();
        let text = self.render(&messages, add_generation_prompt)?;
        let (_, rest) = text.rsplit_once(QUESTION)?;
        // A marker of placeholders alone would match without ever advancing the parser.
        (rest.len() <= MAX_TURN_BYTES && !rest.contains(is_placeholder)).then(|| rest.into())
    }
}

pub fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// The form in which a template expects a message with tool calls.
#[derive(Clone, Copy)]
pub struct CallEncoding {
    pub text_arguments: bool,
    pub null_content: bool,
}

impl CallEncoding {
    pub fn all() -> [Self; 4] {
        [(false, false), (true, false), (false, true), (true, true)].map(|(text, null)| Self {
            text_arguments: text,
            null_content: null,
        })
    }

    /// A message with one or two calls, each with one argument.
    pub fn message(self, count: usize) -> Value {
        self.calling(&vec![json!({KEYS[0]: VALUES[0]}); count])
    }

    pub fn calling(self, arguments: &[Value]) -> Value {
        let call = |((arguments, name), id): ((&Value, &str), &str)| {
            let arguments = match self.text_arguments {
                true => crate::template::dumps(arguments).into(),
                false => arguments.clone(),
            };
            let function = json!({"name": name, "arguments": arguments});
            json!({"id": id, "type": "function", "function": function})
        };
        let calls = Vec::from_iter(arguments.iter().zip(NAMES).zip(IDS).map(call));
        let content = (!self.null_content).then_some("");
        json!({"role": "assistant", "content": content, "tool_calls": calls})
    }
}
