//! The dialect of Jinja that transformers gives to chat templates, with limits: a template comes
//! with a download, and is not trusted.

use std::fmt::Write as _;
use std::io;

use kiln_base::{Error, Result, parallel};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind, Value};

use super::faults::{one_line, too_many_steps, too_much_output, unusable};
use super::json::tojson;
use super::namespace::{namespace, with_editable_messages};
use super::{MAX_OUTPUT_BYTES, MAX_STEPS, Rendered, python, source};

/// The name has no extension, so minijinja escapes nothing.
const NAME: &str = "template";

pub struct JinjaTemplate {
    environment: Environment<'static>,
    source: String,
    edits_messages: bool,
}

/// The error of `raise_exception`. It distinguishes a template's deliberate refusal from a bug in
/// the template.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl JinjaTemplate {
    pub fn compile(source: &str) -> Result<Self> {
        let prepared = source::prepare(source).map_err(unusable)?;
        let mut syntax = SyntaxConfig::builder();
        syntax.trim_blocks(true).lstrip_blocks(true);

        let mut environment = Environment::new();
        environment.set_syntax(syntax.build().map_err(explain)?);
        environment.set_debug(false);
        environment.set_fuel(Some(MAX_STEPS));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // transformers defines this variable even when there are no documents.
        environment.add_global("documents", ());
        environment.set_formatter(|output, _, value| {
            Ok(match value.kind() {
                ValueKind::Number => output.write_str(&python::text(value)),
                _ => write!(output, "{value}"),
            }?)
        });
        environment.add_filter("string", python::text);
        environment.add_function("markup_sum", python::markup_sum);
        environment.add_function("namespace", namespace);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_test("iterable", is_iterable);
        environment.add_test("sequence", is_sequence);
        on_deep_stack(|| environment.add_template_owned(NAME, prepared))?;
        Ok(Self {
            environment,
            source: source.into(),
            edits_messages: source.contains("set message."),
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(&self, variables: &serde_json::Value) -> Result<Rendered> {
        let mut variables = Value::from(Serde(variables));
        if self.edits_messages {
            variables = with_editable_messages(variables).map_err(explain)?;
        }
        let template = self.environment.get_template(NAME).map_err(explain)?;
        let mut output = BoundedOutput(Vec::new());
        let mut steps = 0;
        on_deep_stack(|| {
            let captured = template.render_captured_to(variables, &mut output)?;
            steps = captured.state().fuel_levels().map_or(0, |(used, _)| used);
            Ok(())
        })?;
        let text = String::from_utf8_lossy(&output.0).into_owned();
        Ok(Rendered { text, steps })
    }
}

/// A large stack is needed because minijinja limits the nesting of brackets, but recurses freely
/// along a chain of `elif`s and into nested values.
fn on_deep_stack(work: impl FnOnce() -> Result<(), minijinja::Error> + Send) -> Result<()> {
    parallel::on_deep_stack(work)?.map_err(explain)
}

fn raise_exception(message: &Value) -> Result<(), minijinja::Error> {
    let error = minijinja::Error::from(ErrorKind::InvalidOperation);
    Err(error.with_source(Raised(message.to_string())))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let invalid = |_| minijinja::Error::new(ErrorKind::InvalidOperation, "invalid date format");
    let mut date = String::new();
    write!(date, "{}", chrono::Local::now().format(format)).map_err(invalid)?;
    Ok(date)
}

/// Python cannot iterate over `None`, and templates ask this to learn whether there are tools.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// In Jinja2, anything that has a length and items is a sequence.
fn is_sequence(value: &Value) -> bool {
    use ValueKind::*;
    matches!(value.kind(), Seq | Iterable | String | Map | Undefined)
}

struct BoundedOutput(Vec<u8>);

impl io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    if let Some(Raised(message)) = causes.find_map(|cause| cause.downcast_ref()) {
        let message = one_line(message);
        return Error::Input(format!(
            "the chat template refuses this conversation ({message}); change the messages"
        ));
    }
    match error.kind() {
        ErrorKind::OutOfFuel => too_many_steps(),
        ErrorKind::WriteFailure => too_much_output(),
        _ => unusable(&one_line(&error.to_string())),
    }
}
