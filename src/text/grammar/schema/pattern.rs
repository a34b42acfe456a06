//! The regular expressions of `pattern`, `patternProperties` and `format`.

use std::sync::{Mutex, OnceLock};

use kiln_base::lock;
use llguidance::derivre::{self, RegexBuilder};
use regex_syntax::hir::{
    Class, ClassUnicode, ClassUnicodeRange, Dot, Hir, HirKind, Look, Repetition,
};

use crate::grammar::{escaped, min_length};

/// The second limit is on the pattern with its classes spelt out, which takes 14 KB for `\pL`.
const MAX_SOURCE_BYTES: usize = 1 << 14;
const MAX_EXPANDED_BYTES: usize = 1 << 20;
/// The most work that llguidance's lexer may have with one expression, in its own units.
const MAX_COST: u64 = 500_000;
pub const TOO_LARGE: &str = "this pattern is too large";

/// How the characters of a string appear in the reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    Bare,
    /// Quotes, backslashes and control characters are escaped, as within a JSON string.
    Json,
}

/// A regular expression for a whole text, without assertions.
pub struct Regex {
    hir: Hir,
    bare: String,
    /// Whether it lists texts in ASCII without a `/`, which in JSON only `\u00..` can disguise.
    pub is_ascii_list: bool,
    matcher: OnceLock<Option<Mutex<derivre::Regex>>>,
}

/// Where a part of a pattern stands with respect to one end of the text.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Edge {
    /// It is at that end of the pattern, so any text may lie beyond it.
    Open,
    /// Only an anchor lies beyond it.
    Anchored,
    Inside,
}

impl Regex {
    /// The texts that contain a match of `pattern`. The error says why there is no such expression.
    pub fn search(pattern: &str) -> Result<Self, String> {
        if pattern.len() > MAX_SOURCE_BYTES {
            return Err(TOO_LARGE.into());
        }
        let hir =
            regex_syntax::parse(&llguidance::regex_to_lark(pattern, "dw")).map_err(|error| {
                let message = error.to_string();
                let cause = message.lines().last().unwrap_or_default();
                cause.trim_start_matches("error: ").to_owned()
            })?;
        let hir = whole(&hir, Edge::Open, Edge::Open)
            .ok_or("word boundaries, and anchors inside a pattern, are not supported")?;
        let mut this = Self {
            hir,
            bare: String::new(),
            is_ascii_list: false,
            matcher: OnceLock::new(),
        };
        if let Some(fault) = min_length::excess(this.min_len().unwrap_or(0) as u64) {
            return Err(format!("this pattern {fault}"));
        }
        print(&this.hir, Spelling::Bare, &mut this.bare);
        let mut builder = RegexBuilder::new();
        let is_affordable = this.bare.len() <= MAX_EXPANDED_BYTES
            && builder.mk_regex(&this.bare).is_ok()
            && builder.exprset().cost() <= MAX_COST;
        is_affordable.then_some(this).ok_or(TOO_LARGE.into())
    }

    /// The expression that matches just these texts.
    pub fn one_of<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let texts = Vec::from_iter(texts);
        let is_ascii_list = texts.iter().all(|it| it.is_ascii() && !it.contains('/'));
        let literals = texts.iter().map(|text| Hir::literal(text.as_bytes()));
        let (hir, mut bare) = (Hir::alternation(literals.collect()), String::new());
        print(&hir, Spelling::Bare, &mut bare);
        let matcher = OnceLock::new();
        Self {
            hir,
            bare,
            is_ascii_list,
            matcher,
        }
    }

    /// The length of the shortest match in bytes, if there is a match.
    pub fn min_len(&self) -> Option<usize> {
        self.hir.properties().minimum_len()
    }

    pub fn bare(&self) -> &str {
        &self.bare
    }

    pub fn terminal(&self, spelling: Spelling) -> String {
        let mut source = String::from("/(?:");
        print(&self.hir, spelling, &mut source);
        source + ")/"
    }

    pub fn is_match(&self, text: &str) -> bool {
        let build = || derivre::Regex::new(&self.bare).ok().map(Mutex::new);
        self.matcher
            .get_or_init(build)
            .as_ref()
            .is_some_and(|matcher| {
                let mut matcher = lock(matcher);
                matcher.is_match(text)
            })
    }
}

/// Replaces the anchors at the ends of a pattern, and lets any text stand where there is none.
fn whole(hir: &Hir, start: Edge, end: Edge) -> Option<Hir> {
    let beyond = |edge| match edge {
        Edge::Open => Hir::repetition(Repetition {
            min: 0,
            max: None,
            greedy: true,
            sub: Hir::dot(Dot::AnyChar).into(),
        }),
        Edge::Anchored | Edge::Inside => Hir::empty(),
    };
    if hir.properties().look_set().is_empty() {
        return Some(Hir::concat(vec![beyond(start), hir.clone(), beyond(end)]));
    }
    Some(match hir.kind() {
        HirKind::Look(Look::Start) if start != Edge::Inside => beyond(end),
        HirKind::Look(Look::End) if end != Edge::Inside => beyond(start),
        HirKind::Capture(group) => whole(&group.sub, start, end)?,
        HirKind::Alternation(options) => {
            let options = options.iter().map(|it| whole(it, start, end));
            Hir::alternation(options.collect::<Option<_>>()?)
        }
        // An anchor holds in one place only, so what contains it is taken at most once.
        HirKind::Repetition(repeat) if repeat.min <= 1 => {
            let skipped = (repeat.min == 0).then(|| Hir::concat(vec![beyond(start), beyond(end)]));
            let once = whole(&repeat.sub, start, end)?;
            Hir::alternation(skipped.into_iter().chain([once]).collect())
        }
        HirKind::Concat(parts) => {
            let is = |look| move |it: &&Hir| *it.kind() == HirKind::Look(look);
            let leading = parts.iter().take_while(is(Look::Start)).count();
            let trailing = parts.iter().rev().take_while(is(Look::End)).count();
            let past = |edge, anchors| match (edge, anchors) {
                (_, 0) => Some(edge),
                (Edge::Inside, _) => None,
                _ => Some(Edge::Anchored),
            };
            let (start, end) = (past(start, leading)?, past(end, trailing)?);
            let inner = &parts[leading..parts.len() - trailing];
            let parts = inner.iter().enumerate().map(|(index, it)| {
                let edge = |is_outermost, edge| if is_outermost { edge } else { Edge::Inside };
                whole(
                    it,
                    edge(index == 0, start),
                    edge(index + 1 == inner.len(), end),
                )
            });
            Hir::concat(parts.collect::<Option<_>>()?)
        }
        _ => return None,
    })
}

fn print(hir: &Hir, spelling: Spelling, out: &mut String) {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => {}
        HirKind::Literal(bytes) => {
            for letter in String::from_utf8_lossy(&bytes.0).chars() {
                match spelling == Spelling::Json && needs_escape(letter) {
                    true => *out += &json_escape(letter),
                    false => *out += &escaped(letter),
                }
            }
        }
        HirKind::Class(Class::Unicode(class)) => print_class(class.clone(), spelling, out),
        HirKind::Class(Class::Bytes(class)) => {
            let class = class.to_unicode_class().unwrap_or_else(ClassUnicode::empty);
            print_class(class, spelling, out);
        }
        HirKind::Capture(group) => print(&group.sub, spelling, out),
        HirKind::Concat(parts) => parts.iter().for_each(|it| print(it, spelling, out)),
        HirKind::Repetition(repeat) => {
            *out += "(?:";
            print(&repeat.sub, spelling, out);
            let max = repeat.max.map_or(String::new(), |max| max.to_string());
            *out += &format!("){{{},{max}}}", repeat.min);
        }
        HirKind::Alternation(options) => {
            for (index, option) in options.iter().enumerate() {
                *out += if index == 0 { "(?:" } else { "|" };
                print(option, spelling, out);
            }
            *out += ")";
        }
    }
}

fn print_class(mut class: ClassUnicode, spelling: Spelling, out: &mut String) {
    let mut escapes = String::new();
    if spelling == Spelling::Json {
        let ranges = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
        let mut special = ClassUnicode::new(ranges.map(|(a, b)| ClassUnicodeRange::new(a, b)));
        special.intersect(&class);
        class.difference(&special);
        let letters = special.iter().flat_map(|range| range.start()..=range.end());
        escapes.extend(letters.map(|letter| format!("|{}", json_escape(letter))));
    }
    let range = |it: &ClassUnicodeRange| format!("{}-{}", escaped(it.start()), escaped(it.end()));
    let plain = match class.ranges() {
        [] => "[a&&b]".into(),
        ranges => format!("[{}]", String::from_iter(ranges.iter().map(range))),
    };
    *out += &if escapes.is_empty() {
        plain
    } else {
        format!("(?:{plain}{escapes})")
    };
}

fn needs_escape(letter: char) -> bool {
    matches!(letter, '\0'..='\x1f' | '"' | '\\')
}

/// The expression for a character's usual escape. With one spelling for each text, the complement
/// of an expression is also right for what the spellings mean.
fn json_escape(letter: char) -> String {
    let quoted = serde_json::Value::from(letter.to_string()).to_string();
    quoted[1..quoted.len() - 1].replace('\\', r"\\")
}
