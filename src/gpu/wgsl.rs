//! Puts WGSL modules together from the templates in `shaders/`.
//!
//! A template is WGSL with free names, which constants and generated functions define. It has two
//! things that WGSL lacks:
//!
//! - `#if FLAG`, `#if !FLAG`, `#elif`, `#else` and `#endif`, each on a line of its own.
//! - A loop `for (var i = 0u; i < N; i++) { // unroll` becomes `N` blocks with a constant `i`.
//!   Only arrays with constant indices stay in registers, and drivers do not unroll long bodies.
//!
//! A [`Source`] is cheap to build and to compare, so only distinct ones are ever rendered.

use std::collections::HashSet;

pub use kiln_shaders::Template;

/// A scope of declarations. It sees those of the scopes around it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Source(Vec<Item>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Item {
    Flag(&'static str, bool),
    Int(&'static str, usize),
    /// The bits of an f32.
    Float(&'static str, u32),
    Code(String),
    Template(Template),
    Nested(&'static str, Source),
}

impl Source {
    fn push(&mut self, item: Item) -> &mut Self {
        self.0.push(item);
        self
    }

    /// A condition for `#if`.
    pub fn flag(&mut self, name: &'static str, is_set: bool) -> &mut Self {
        self.push(Item::Flag(name, is_set))
    }

    pub fn int(&mut self, name: &'static str, value: usize) -> &mut Self {
        self.push(Item::Int(name, value))
    }

    pub fn float(&mut self, name: &'static str, value: f32) -> &mut Self {
        self.push(Item::Float(name, value.to_bits()))
    }

    pub fn code(&mut self, code: impl Into<String>) -> &mut Self {
        self.push(Item::Code(code.into()))
    }

    pub fn include(&mut self, template: Template) -> &mut Self {
        self.push(Item::Template(template))
    }

    pub fn append(&mut self, other: Self) -> &mut Self {
        self.0.extend(other.0);
        self
    }

    /// Adds `inner`, with `_suffix` after each name that it declares. A WGSL function cannot take
    /// a buffer as an argument, so this is how one template serves two buffers in a module.
    pub fn nest(&mut self, suffix: &'static str, inner: Self) -> &mut Self {
        self.push(Item::Nested(suffix, inner))
    }

    pub fn render(&self) -> String {
        self.render_within(&[])
    }

    fn render_within(&self, outer: &[&Item]) -> String {
        let scope = Scope(self.0.iter().chain(outer.iter().copied()).collect());
        let mut out = String::new();
        for item in &self.0 {
            out += &match item {
                Item::Flag(..) => continue,
                Item::Int(name, value) => format!("const {name} = {value}u;\n"),
                Item::Float(name, bits) => {
                    format!("const {name} = {:?}f;\n", f32::from_bits(*bits))
                }
                Item::Code(code) => format!("{code}\n"),
                Item::Template(Template { name, text }) => {
                    let code = scope.unroll(&scope.select(text));
                    format!("\n// shaders/{name}.wgsl\n{}\n\n", code.trim())
                }
                Item::Nested(suffix, inner) => suffixed(&inner.render_within(&scope.0), suffix),
            };
        }
        out
    }
}

/// Items, innermost first. A name that is missing is a mistake in a template, and panics.
struct Scope<'a>(Vec<&'a Item>);

impl Scope<'_> {
    fn holds(&self, condition: &str) -> bool {
        if let Some(opposite) = condition.strip_prefix('!') {
            return !self.holds(opposite);
        }
        let flag = self.0.iter().find_map(|item| match item {
            Item::Flag(name, is_set) if *name == condition => Some(*is_set),
            _ => None,
        });
        flag.unwrap_or_else(|| panic!("there is no flag {condition}"))
    }

    fn count(&self, bound: &str) -> usize {
        let constant = self.0.iter().find_map(|item| match item {
            Item::Int(name, value) if *name == bound => Some(*value),
            _ => None,
        });
        let count = constant.or_else(|| bound.strip_suffix('u')?.parse().ok());
        count.unwrap_or_else(|| panic!("there is no constant {bound}"))
    }

    /// The lines whose conditions hold, without comments.
    fn select<'t>(&self, text: &'t str) -> Vec<&'t str> {
        #[derive(Clone, Copy, PartialEq)]
        enum Arm {
            Sought,
            Taken,
            Past,
        }
        let next = |arm, condition: Option<&str>| match arm {
            Arm::Sought if condition.is_none_or(|condition| self.holds(condition)) => Arm::Taken,
            Arm::Sought => Arm::Sought,
            Arm::Taken | Arm::Past => Arm::Past,
        };
        let (mut arms, mut lines) = (Vec::new(), Vec::new());
        for line in text.lines() {
            let is_live = arms.iter().all(|&arm| arm == Arm::Taken);
            let (word, condition) = line
                .split_once(' ')
                .map_or((line, None), |(w, c)| (w, Some(c)));
            let is_extra_blank = line.is_empty() && lines.last() == Some(&"");
            match word {
                "#if" if is_live => arms.push(next(Arm::Sought, condition)),
                "#if" => arms.push(Arm::Past),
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

/// The indentation, the counter and the bound of a loop that asks to be unrolled.
fn unrolled_loop(line: &str) -> Option<(&str, &str, &str)> {
    let (indent, rest) = line
        .strip_suffix("++) { // unroll")?
        .split_once("for (var ")?;
    let (counter, rest) = rest.split_once(" = 0u; ")?;
    let (bound, _) = rest.split_once(" < ")?.1.split_once(';')?;
    Some((indent, counter, bound))
}

/// A line that declares something at the top level, from its name on.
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
    for piece in code.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        let is_member_or_path = out.ends_with(['.', '/']);
        out += word;
        if declared.contains(word) && !is_member_or_path {
            out.extend(["_", suffix]);
        }
        out += &piece[word.len()..];
    }
    out
}
