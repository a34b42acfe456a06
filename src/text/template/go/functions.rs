//! The functions that a Go template can call: Ollama's, Go's own within a budget, and those that
//! [`super::tree::instrument`] adds calls of.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use chrono::{Days, Local};
use gotmpl::{Result, Template, TemplateError, Value};
use serde_json::Value as Json;

use super::values::Types;
use crate::template::MAX_STEPS;

pub const BYTES_PER_STEP: usize = 64;

// No template can spell these names.
/// Spends a number of steps, and prints nothing.
pub const STEP: &str = " step";
/// Spends steps for the length of its argument, and returns it.
pub const WEIGH: &str = " weigh";
/// The text that Go prints for a value.
pub const TEXT: &str = " text";
/// `len (slice LIST START)`
pub const LENGTH_FROM: &str = " length from";

/// Go's functions that make a text of their arguments.
const FORMATTERS: [&str; 6] = ["print", "println", "printf", "html", "js", "urlquery"];
/// The widest that the crate pads one verb of `printf`.
const MAX_PADDING: usize = u16::MAX as usize;
/// No verb or escaper makes a text more than this many times longer.
const MAX_EXPANSION: usize = 6;

pub fn exists(name: &str) -> bool {
    let others = "and or not eq ne lt le gt ge len index slice call \
                  json currentDate yesterdayDate toTypeScriptType";
    FORMATTERS.contains(&name) || others.split(' ').any(|known| known == name)
}

#[derive(Default)]
pub struct Budget(AtomicU64);

impl Budget {
    pub fn steps(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn is_spent(&self) -> bool {
        self.steps() > MAX_STEPS
    }

    fn spend(&self, steps: usize) -> Result<()> {
        self.0.fetch_add((steps as u64).min(MAX_STEPS + 1), Relaxed);
        match self.is_spent() {
            true => Err(TemplateError::RangeIterLimit),
            false => Ok(()),
        }
    }

    fn text(&self, text: String) -> Result<Value> {
        self.spend(text.len() / BYTES_PER_STEP)?;
        Ok(Value::String(text.into()))
    }
}

struct Context {
    types: Arc<Types>,
    budget: Arc<Budget>,
}

type Function = fn(&Context, &[Value]) -> Result<Value>;

pub fn provide(mut template: Template, types: Arc<Types>, budget: Arc<Budget>) -> Template {
    let functions: [(&str, Function); 9] = [
        (STEP, |it, arguments| {
            let steps = only(arguments)?.as_int().unwrap_or(0);
            it.budget.spend(steps as usize)?;
            Ok(Value::String(Arc::default()))
        }),
        (WEIGH, |it, arguments| {
            let value = only(arguments)?;
            (it.budget).spend(value.as_str().map_or(0, str::len) / BYTES_PER_STEP)?;
            Ok(value.clone())
        }),
        (TEXT, |it, arguments| match only(arguments)? {
            plain @ (Value::Nil | Value::String(_)) => Ok(plain.clone()),
            value => it.budget.text(it.types.text(value)),
        }),
        (LENGTH_FROM, |_, arguments| {
            let length = arguments[0].len().map(|length| length as i64);
            match (length, arguments[1].as_int()) {
                (Some(length), Some(start)) if (0..=length).contains(&start) => {
                    Ok(Value::Int(length - start))
                }
                _ => Err(fault("slice: the index is out of range")),
            }
        }),
        ("slice", Context::slice),
        ("json", |it, arguments| {
            it.budget.text(it.types.json_text(only(arguments)?))
        }),
        ("currentDate", |_, _| Ok(date(0))),
        ("yesterdayDate", |_, _| Ok(date(1))),
        ("toTypeScriptType", |it, arguments| {
            let property = it.types.json(only(arguments)?);
            it.budget.text(property.to_string())?;
            it.budget.text(typescript_type(&property))
        }),
    ];
    let context = Arc::new(Context { types, budget });
    for (name, function) in functions {
        let context = context.clone();
        template = template.func(name, move |arguments| function(&context, arguments));
    }
    for name in FORMATTERS {
        let context = context.clone();
        template = template.func(name, move |arguments| context.format(name, arguments));
    }
    template
}

impl Context {
    fn slice(&self, arguments: &[Value]) -> Result<Value> {
        let (whole, bounds) = (arguments.split_first()).ok_or_else(|| fault("slice: no list"))?;
        let bound = |at: usize| {
            let whole_number = |it: &Value| it.as_int().ok_or_else(|| fault("slice: not an index"));
            bounds.get(at).map(whole_number).transpose()
        };
        let part = whole.slice(bound(0)?, bound(1)?)?;
        let per_step = part.as_str().map_or(1, |_| BYTES_PER_STEP);
        self.budget.spend(part.len().unwrap_or(0) / per_step)?;
        Ok(part)
    }

    /// Calls the crate's own function `name`, once the longest result that it can have is paid for.
    fn format(&self, name: &str, arguments: &[Value]) -> Result<Value> {
        /// What it costs to parse the template that makes the call, for each argument.
        const STEPS_PER_ARGUMENT: usize = 16;
        let printable = |value: &Value| match value {
            Value::List(_) | Value::Map(_) => self.budget.text(self.types.text(value)),
            _ => Ok(value.clone()),
        };
        let arguments: Vec<_> = arguments.iter().map(printable).collect::<Result<_>>()?;
        let lengths = arguments.iter().filter_map(Value::len);
        let mut bytes = lengths.clone().sum::<usize>();
        if let ("printf", [Value::String(format), ..]) = (name, &arguments[..]) {
            // A verb may be padded, or repeat an argument.
            let is_elaborate = |verb: &&str| !verb.starts_with(char::is_alphabetic);
            let elaborate = format.split('%').skip(1).filter(is_elaborate).count();
            let each = lengths.max().unwrap_or(0) + MAX_PADDING;
            bytes = bytes.saturating_add(elaborate.saturating_mul(each));
        }
        (self.budget).spend(bytes / BYTES_PER_STEP * MAX_EXPANSION)?;
        (self.budget).spend((arguments.len() + 1) * STEPS_PER_ARGUMENT)?;
        let operands = (0..arguments.len()).map(|at| format!(" (index . {at})"));
        let call = format!("{{{{{name}{}}}}}", String::from_iter(operands));
        let text = gotmpl::execute(&call, &Value::List(arguments.into()))?;
        Ok(Value::String(text.into()))
    }
}

fn fault(text: &str) -> TemplateError {
    TemplateError::Exec(text.into())
}

fn only(arguments: &[Value]) -> Result<&Value> {
    match arguments {
        [value] => Ok(value),
        _ => Err(fault(
            "a function that takes one argument has another number",
        )),
    }
}

fn date(days_ago: u64) -> Value {
    let day = Local::now().date_naive() - Days::new(days_ago);
    Value::String(day.to_string().into())
}

fn typescript_type(property: &Json) -> String {
    let of_name = |name: &Json| match name.as_str().unwrap_or_default() {
        name @ ("string" | "number" | "boolean" | "null") => name.to_owned(),
        "integer" => "number".into(),
        "array" => "any[]".into(),
        "object" => "Record<string, any>".into(),
        _ => "any".into(),
    };
    let alternatives: Vec<_> = match (&property["anyOf"], &property["type"]) {
        (Json::Array(branches), _) => branches.iter().map(typescript_type).collect(),
        (_, Json::Array(names)) => names.iter().map(of_name).collect(),
        (_, name) => vec![of_name(name)],
    };
    alternatives.join(" | ")
}
