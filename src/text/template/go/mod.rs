//! The Go templates of Ollama's models. The `gotmpl` crate runs them. This module gives them the
//! data and the functions that Ollama does, and limits, since a template comes with a download.

mod conversation;
mod functions;
#[cfg(test)]
mod tests;
mod tree;
mod values;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use gotmpl::parse::{ListNode, Parser};
use gotmpl::{MissingKey, TemplateError};
use kiln_base::{Error, Result, parallel};
use serde_json::Value;

use super::faults::{one_line, too_many_steps, too_much_output, unusable};
use super::{MAX_OUTPUT_BYTES, MAX_SOURCE_BYTES, Rendered};
use functions::Budget;
use values::Types;

pub struct GoTemplate {
    source: String,
    trees: gotmpl::Template,
    /// The fields and variables that it mentions, in lower case.
    names: HashSet<String>,
    has_thinking_tags: bool,
}

/// A form of the template.
#[derive(Clone, Copy)]
enum Entry {
    Whole,
    /// The template up to `.Response`, for the turn that the model is to finish.
    UpToResponse,
}

impl Entry {
    /// A source that defines one of these names loses its definition.
    fn name(self) -> &'static str {
        match self {
            Self::Whole => "\0whole",
            Self::UpToResponse => "\0open",
        }
    }
}

impl GoTemplate {
    pub fn compile(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(unusable("it is longer than 1 MiB"));
        }
        parallel::on_deep_stack(|| Self::parse(source))?
    }

    fn parse(source: &str) -> Result<Self> {
        let parse = |source| Parser::new(source, "{{", "}}")?.parse();
        let (mut root, defined) = parse(source).map_err(explain)?;
        let bodies = defined.into_iter().map(|it| (it.name.to_string(), it.body));
        let mut bodies: Vec<(String, ListNode)> = bodies.collect();

        let mut names = tree::names(&mut root);
        names.extend(bodies.iter_mut().flat_map(|(_, body)| tree::names(body)));
        let has_thinking_tags = tree::has_thinking_tags(&mut root);
        if !names.contains("messages") && !names.contains("response") {
            let (response, _) = parse("{{ .Response }}").map_err(explain)?;
            root.nodes.extend(response.nodes);
        }
        let mut open = root.clone();
        tree::cut_after_response(&mut open);
        bodies.push((Entry::Whole.name().into(), root));
        bodies.push((Entry::UpToResponse.name().into(), open));

        let mut trees = gotmpl::Template::new("").missing_key(MissingKey::ZeroValue);
        for (name, mut body) in bodies {
            tree::instrument(&mut body).map_err(|fault| unusable(&one_line(&fault)))?;
            trees = trees.add_parse_tree(&name, body);
        }
        Ok(Self {
            source: source.into(),
            trees,
            names,
            has_thinking_tags,
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether it mentions a field, whose name is given in lower case.
    pub fn mentions(&self, field: &str) -> bool {
        self.names.contains(field)
    }

    /// Whether Ollama takes the model for one that reasons, and so turns reasoning on by default.
    pub fn thinks(&self) -> bool {
        self.has_thinking_tags || self.is_harmony()
    }

    /// Whether it has the format of gpt-oss.
    pub fn is_harmony(&self) -> bool {
        let tags = ["<|start|>", "<|channel|>", "<|end|>"];
        tags.iter().all(|tag| self.source.contains(tag))
    }

    /// `variables` are those of a Jinja template. With `prompt` and `suffix` in the place of
    /// `messages`, the template writes a prompt that fills in the middle.
    pub fn render(&self, variables: &Value) -> Result<Rendered> {
        let mut types = Types::default();
        let runs = conversation::runs(self, variables, &mut types);
        let budget = Arc::new(Budget::default());
        let template = functions::provide(self.trees.clone(), Arc::new(types), budget.clone());
        let mut output = BoundedOutput(String::new());
        let outcome = parallel::on_deep_stack(|| {
            let mut runs = runs.iter();
            runs.try_for_each(|(entry, data)| {
                template.execute_template_fmt(&mut output, entry.name(), data)
            })
        })?;
        match outcome {
            Err(_) if budget.is_spent() => Err(too_many_steps()),
            Err(error) => Err(explain(error)),
            Ok(()) => Ok(Rendered {
                text: output.0,
                steps: budget.steps(),
            }),
        }
    }
}

struct BoundedOutput(String);

impl fmt::Write for BoundedOutput {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_OUTPUT_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

fn explain(error: TemplateError) -> Error {
    match error {
        TemplateError::Write => too_much_output(),
        error => unusable(&one_line(&error.to_string())),
    }
}
