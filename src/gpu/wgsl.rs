//! Puts WGSL modules together from the templates in `shaders/`.
//!
//! A template is WGSL with free names, which generated constants and functions define. It has two
//! constructs that WGSL lacks:
//!
//! - `#if FLAG`, `#if !FLAG`, `#elif`, `#else` and `#endif`, each on a line of its own.
//! - A loop `for (var i = 0u; i < N; i++) { // unroll` becomes `N` blocks with a constant `i`.
//!   Only arrays with constant indices stay in registers, and drivers do not unroll long bodies.
//!
//! A [`WgslSource`] is cheap to build and to compare, so only distinct ones are ever rendered.

use std::collections::HashSet;

pub use kiln_shaders::Template;
#[cfg(not(target_family = "wasm"))]
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

/// A scope of declarations. It sees those of the scopes around it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct WgslSource(Vec<SourceItem>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum SourceItem {
    Flag(&'static str, bool),
    Int(&'static str, usize),
    /// The bits of an f32.
    Float(&'static str, u32),
    Code(String),
    Template(Template),
    Nested(&'static str, WgslSource),
}

impl WgslSource {
    fn push(&mut self, item: SourceItem) -> &mut Self {
        self.0.push(item);
        self
    }

    /// Defines a condition for `#if`.
    pub fn flag(&mut self, name: &'static str, is_set: bool) -> &mut Self {
        self.push(SourceItem::Flag(name, is_set))
    }

    pub fn int(&mut self, name: &'static str, value: usize) -> &mut Self {
        self.push(SourceItem::Int(name, value))
    }

    pub fn float(&mut self, name: &'static str, value: f32) -> &mut Self {
        self.push(SourceItem::Float(name, value.to_bits()))
    }

    pub fn code(&mut self, code: impl Into<String>) -> &mut Self {
        self.push(SourceItem::Code(code.into()))
    }

    pub fn include(&mut self, template: Template) -> &mut Self {
        self.push(SourceItem::Template(template))
    }

    pub fn append(&mut self, other: Self) -> &mut Self {
        self.0.extend(other.0);
        self
    }

    /// Adds `inner`, with `_suffix` after each name that it declares. A WGSL function cannot take
    /// a buffer as an argument, so this is how one template serves two buffers in a module.
    pub fn nest(&mut self, suffix: &'static str, inner: Self) -> &mut Self {
        self.push(SourceItem::Nested(suffix, inner))
    }

    pub fn render(&self) -> String {
        self.render_within(&[])
    }

    fn render_within(&self, outer: &[&SourceItem]) -> String {
        let scope = Scope(self.0.iter().chain(outer.iter().copied()).collect());
        let mut out = String::new();
        for item in &self.0 {
            out += &match item {
                SourceItem::Flag(..) => continue,
                SourceItem::Int(name, value) => format!("const {name} = {value}u;\n"),
                SourceItem::Float(name, bits) => {
                    format!("const {name} = {:?}f;\n", f32::from_bits(*bits))
                }
                SourceItem::Code(code) => format!("{code}\n"),
                SourceItem::Template(Template { name, text }) => {
                    let code = scope.unroll(&scope.select(text));
                    format!("\n// shaders/{name}.wgsl\n{}\n\n", code.trim())
                }
                SourceItem::Nested(suffix, inner) => {
                    suffixed(&inner.render_within(&scope.0), suffix)
                }
            };
        }
        out
    }
}

/// Parses and validates a module, and drops what its entry point does not use.
#[cfg(not(target_family = "wasm"))]
pub fn parse(
    source: &str,
    capabilities: Capabilities,
) -> Result<(naga::Module, ModuleInfo), String> {
    let mut module =
        naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
    naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    Ok((module, info.map_err(|error| error.emit_to_string(source))?))
}

/// The items in scope, innermost first. A missing name is a bug in a template, and panics.
struct Scope<'a>(Vec<&'a SourceItem>);

impl Scope<'_> {
    fn holds(&self, condition: &str) -> bool {
        if let Some(opposite) = condition.strip_prefix('!') {
            return !self.holds(opposite);
        }
        let flag = self.0.iter().find_map(|item| match item {
            SourceItem::Flag(name, is_set) if *name == condition => Some(*is_set),
            _ => None,
        });
        flag.unwrap_or_else(|| panic!("there is no flag {condition}"))
    }

    fn count(&self, bound: &str) -> usize {
        let constant = self.0.iter().find_map(|item| match item {
            SourceItem::Int(name, value) if *name == bound => Some(*value),
            _ => None,
        });
        let count = constant.or_else(|| bound.strip_suffix('u')?.parse().ok());
        count.unwrap_or_else(|| panic!("there is no constant {bound}"))
    }

    /// Returns the lines whose conditions hold, without comments.
    fn select<'t>(&self, text: &'t str) -> Vec<&'t str> {
        #[derive(Clone, Copy, PartialEq)]
        enum IfState {
            Searching,
            Taken,
            Done,
        }
        let next = |arm, condition: Option<&str>| match arm {
            IfState::Searching if condition.is_none_or(|condition| self.holds(condition)) => {
                IfState::Taken
            }
            IfState::Searching => IfState::Searching,
            IfState::Taken | IfState::Done => IfState::Done,
        };
        let (mut arms, mut lines) = (Vec::new(), Vec::new());
        for line in text.lines() {
            let is_live = arms.iter().all(|&arm| arm == IfState::Taken);
            let (word, condition) = line
                .split_once(' ')
                .map_or((line, None), |(w, c)| (w, Some(c)));
            let is_extra_blank = line.is_empty() && lines.last() == Some(&"");
            match word {
                "#if" if is_live => arms.push(next(IfState::Searching, condition)),
                "#if" => arms.push(IfState::Done),
                "#elif" | "#else" => {
                    let arm = arms.last_mut().expect("an #if comes first");
                    *arm = next(*arm, condition);
                }
                "#endif" => drop(arms.pop()),
                _ if !is_live || is_extra_blank || line.trim_start().starts_with("//") => {}
                _ => lines.push(line),
            }
        }
        lines
    }

    fn unroll(&self, mut lines: &[&str]) -> String {
        let mut out = String::new();
        while let Some((line, rest)) = lines.split_first() {
            lines = rest;
            let Some((indent, counter, bound)) = unrolled_loop(line) else {
                out.extend([line, "\n"]);
                continue;
            };
            let is_end = |line: &&str| line.strip_prefix(indent) == Some("}");
            let end = lines.iter().position(is_end).expect("a loop ends");
            let body = self.unroll(&lines[..=end]);
            for index in 0..self.count(bound) {
                out += &format!("{indent}{{\n{indent}    const {counter} = {index}u;\n{body}");
            }
            lines = &lines[end + 1..];
        }
        out
    }
}

/// Returns the indentation, the counter and the bound of a loop that is marked `// unroll`.
fn unrolled_loop(line: &str) -> Option<(&str, &str, &str)> {
    let (indent, rest) = line
        .strip_suffix("++) { // unroll")?
        .split_once("for (var ")?;
    let (counter, rest) = rest.split_once(" = 0u; ")?;
    let (bound, _) = rest.split_once(" < ")?.1.split_once(';')?;
    Some((indent, counter, bound))
}

/// If `line` is a top-level declaration, returns its text from the declared name on.
fn declaration(line: &str) -> Option<&str> {
    match line.split_once(' ')? {
        ("const" | "fn" | "struct" | "alias" | "var<workgroup>" | "var<private>", rest) => {
            Some(rest)
        }
        ("@group(0)", rest) => Some(rest.split_once("> ")?.1),
        _ => None,
    }
}

fn suffixed(code: &str, suffix: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    let declared: HashSet<&str> = (code.lines().filter_map(declaration))
        .filter_map(|rest| rest.split(is_separator).next())
        .collect();
    let mut out = String::new();
    for token in code.split_inclusive(is_separator) {
        let word = token.trim_end_matches(is_separator);
        let is_member_or_path = out.ends_with(['.', '/']);
        out += word;
        if declared.contains(word) && !is_member_or_path {
            out.extend(["_", suffix]);
        }
        out += &token[word.len()..];
    }
    out
}
