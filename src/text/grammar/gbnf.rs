//! Reads GBNF, llama.cpp's notation for grammars.
//!
//! llguidance's lexer takes the longest match and never backtracks, while GBNF has no lexer at all:
//! `[a-z]+ "x"` would never end. So a grammar without recursion becomes a single terminal, and in
//! any other each character is a terminal of its own. Both keep the language as it is.

use std::collections::HashMap;

use kiln_base::{Error, Result, quoted};

use super::escaped;
use super::min_length::{self, Alternative};
use crate::{EncodeOptions, Tokenizer};

const MAX_RULES: usize = 20_000;
const MAX_NESTING: usize = 64;
const MAX_REPEATS: usize = 10_000;
const LINE_ENDS: [char; 2] = ['\n', '\r'];

/// The placeholder for the prefix of a rule's name, until it is known whether the rules become
/// terminals. It cannot occur elsewhere, because every character of the source but letters and
/// digits is escaped.
const RULE: &str = "@";

#[derive(Default)]
struct GbnfRule<'a> {
    /// The rule's name. A parenthesised group has the name of the rule that contains it.
    name: &'a str,
    /// The rule's body in Lark, or `None` until the rule is defined.
    body: Option<String>,
    uses: Vec<usize>,
}

struct GbnfParser<'a> {
    source: &'a str,
    rest: &'a str,
    tokenizer: &'a Tokenizer,
    rules: Vec<GbnfRule<'a>>,
    /// The alternatives of each rule.
    alternatives: Vec<Vec<Alternative>>,
    /// Each name's rule, and the source from its first mention on.
    names: HashMap<&'a str, (usize, &'a str)>,
    has_tokens: bool,
}

pub fn to_lark(source: &str, tokenizer: &Tokenizer) -> Result<String> {
    let mut parser = GbnfParser {
        source,
        rest: source,
        tokenizer,
        rules: Vec::new(),
        alternatives: Vec::new(),
        names: HashMap::new(),
        has_tokens: false,
    };
    let root = parser.grammar()?;
    let rules = &parser.rules;
    let mut visited = vec![None; rules.len()];
    let is_regular = !is_recursive(rules, root, &mut visited) && !parser.has_tokens;
    let used = (0..rules.len()).filter(|&rule| visited[rule].is_some());
    if let Some((rule, fault)) = min_length::fault(&parser.alternatives, used) {
        let name = rules[rule].name;
        parser.rest = parser.names[name].1;
        return Err(parser.fault(&format!("the rule {} {fault}", quoted(name))));
    }
    let mut lark = format!("start: {RULE}{root}\n");
    for (index, rule) in rules.iter().enumerate() {
        lark += &format!(
            "{RULE}{index}: {}\n",
            rule.body.as_deref().unwrap_or_default()
        );
    }
    Ok(lark.replace(RULE, if is_regular { "R" } else { "r" }))
}

/// Whether `rule` leads to recursion. It records the answer in `known` for every rule that is
/// reachable.
fn is_recursive(rules: &[GbnfRule], rule: usize, known: &mut [Option<bool>]) -> bool {
    if let Some(answer) = known[rule] {
        return answer;
    }
    known[rule] = Some(true);
    let mut answer = false;
    for &used in &rules[rule].uses {
        answer |= is_recursive(rules, used, known);
    }
    known[rule] = Some(answer);
    answer
}

impl<'a> GbnfParser<'a> {
    /// Parses the whole grammar, and returns the root rule.
    fn grammar(&mut self) -> Result<usize> {
        while self.skip_whitespace().is_some() {
            let start = self.rest;
            let rule = self.rule_named()?;
            self.skip_whitespace();
            self.expect("::=")?;
            if self.rules[rule].body.is_some() {
                self.rest = start;
                return Err(self.fault("this rule is defined twice"));
            }
            self.define(rule, 0)?;
        }
        let names = self.names.iter();
        let undefined = names.filter(|(_, (rule, _))| self.rules[*rule].body.is_none());
        if let Some((name, &(_, mention))) = undefined.min_by_key(|(_, (rule, _))| *rule) {
            self.rest = mention;
            return Err(self.fault(&format!("the rule {} is not defined", quoted(name))));
        }
        let fault = || Error::Input("the grammar has no rule `root`; add one".into());
        Ok(self.names.get("root").ok_or_else(fault)?.0)
    }

    /// Reads alternatives, up to a closing bracket or the next rule.
    fn define(&mut self, rule: usize, depth: usize) -> Result<()> {
        let mut options = Vec::new();
        loop {
            let (mut items, mut alternative) = (Vec::new(), Alternative::default());
            while self
                .skip_whitespace()
                .is_some_and(|next| !"|)".contains(next))
                && !self.is_at_rule()
            {
                items.push(self.item(rule, depth, &mut alternative)?);
            }
            self.alternatives[rule].push(alternative);
            options.push(if items.is_empty() {
                "\"\"".into()
            } else {
                items.join(" ")
            });
            if !self.take("|") {
                self.rules[rule].body = Some(options.join(" | "));
                return Ok(());
            }
        }
    }

    fn is_at_rule(&self) -> bool {
        let after = self.rest.trim_start_matches(is_in_name);
        after.len() < self.rest.len() && after.trim_start().starts_with("::=")
    }

    /// Parses an atom with its repetition operators, and adds its minimum length to `alternative`.
    fn item(&mut self, rule: usize, depth: usize, alternative: &mut Alternative) -> Result<String> {
        let (mut item, once) = self.atom(rule, depth)?;
        let mut times = 1u64;
        for _ in 0..MAX_NESTING {
            self.skip_whitespace();
            let sign = ["*", "+", "?", "{"]
                .into_iter()
                .find(|sign| self.take(sign));
            let (least, most) = match sign {
                Some("*") => (0, None),
                Some("+") => (1, None),
                Some("?") => (0, Some(1)),
                Some(_) => self.range()?,
                None => break,
            };
            times = times.saturating_mul(least as u64);
            item = match (sign, most) {
                (_, Some(0)) => "\"\"".into(),
                (Some(sign @ ("*" | "+" | "?")), _) => format!("({item}){sign}"),
                (_, Some(most)) => format!("({item}){{{least},{most}}}"),
                (_, None) => format!("({item}){{{least},}}"),
            };
        }
        alternative.add(once, times);
        Ok(item)
    }

    fn atom(&mut self, rule: usize, depth: usize) -> Result<(String, Alternative)> {
        let letter = Alternative::of_chars(1);
        let used = if self.take("\"") {
            return self.literal();
        } else if self.take("[") {
            return Ok((self.class()?, letter));
        } else if self.take(".") {
            return Ok(("/(?s:.)/".into(), letter));
        } else if self.rest.starts_with(['<', '!']) {
            return Ok((self.token()?, letter));
        } else if depth == MAX_NESTING {
            return Err(self.fault("the brackets are nested too deeply"));
        } else if self.take("(") {
            let group = self.new_rule(self.rules[rule].name)?;
            self.define(group, depth + 1)?;
            self.expect(")")?;
            group
        } else {
            self.rule_named()?
        };
        self.rules[rule].uses.push(used);
        Ok((format!("{RULE}{used}"), Alternative::of_rule(used)))
    }

    fn literal(&mut self) -> Result<(String, Alternative)> {
        let mut chars = Vec::new();
        while !self.take("\"") {
            chars.push(format!("/{}/", escaped(self.letter("\"")?)));
        }
        let text = if chars.is_empty() {
            "\"\"".into()
        } else {
            chars.join(" ")
        };
        Ok((text, Alternative::of_chars(chars.len())))
    }

    fn class(&mut self) -> Result<String> {
        let negation = if self.take("^") { "^" } else { "" };
        let mut ranges = String::new();
        while !self.take("]") {
            let first = self.letter("]")?;
            let is_range = !self.rest.starts_with("-]") && self.take("-");
            let last = if is_range { self.letter("]")? } else { first };
            if last < first {
                return Err(self.fault("this range runs backwards"));
            }
            ranges += &format!("{}-{}", escaped(first), escaped(last));
        }
        match (negation, ranges.is_empty()) {
            ("", true) => Err(self.fault("this class is empty")),
            (_, true) => Ok("/(?s:.)/".into()),
            _ => Ok(format!("/[{negation}{ranges}]/")),
        }
    }

    /// Parses a token, written `<[123]>` or `<think>`. After `!`, it matches any other token.
    fn token(&mut self) -> Result<String> {
        let negation = if self.take("!") { "^" } else { "" };
        let spelling = &self.rest[..self.rest.find('>').map_or(0, |end| end + 1)];
        let options = EncodeOptions {
            add_special: false,
            parse_special: true,
        };
        let ids = match spelling
            .strip_prefix("<[")
            .and_then(|id| id.strip_suffix("]>"))
        {
            Some(id) => Vec::from_iter(id.parse().ok()),
            None => self.tokenizer.encode(spelling.as_bytes(), options)?,
        };
        match ids[..] {
            [id] if (id as usize) < self.tokenizer.len() => {
                self.has_tokens = self.take(spelling);
                Ok(format!("<[{negation}{id}]>"))
            }
            _ => Err(self.fault("this is not a token of the model")),
        }
    }

    /// Parses a repetition range, whose `{` has been consumed.
    fn range(&mut self) -> Result<(usize, Option<usize>)> {
        let least = self.count()?.unwrap_or(0);
        let most = if self.take(",") {
            self.count()?
        } else {
            Some(least)
        };
        self.expect("}")?;
        match most {
            Some(most) if most < least => Err(self.fault("this range runs backwards")),
            _ => Ok((least, most)),
        }
    }

    fn count(&mut self) -> Result<Option<usize>> {
        self.skip_whitespace();
        let digits = self.take_while(|letter| letter.is_ascii_digit());
        self.skip_whitespace();
        match digits.parse() {
            _ if digits.is_empty() => Ok(None),
            Ok(count) if count <= MAX_REPEATS => Ok(Some(count)),
            _ => Err(self.fault(&format!("a count cannot be above {MAX_REPEATS}"))),
        }
    }

    fn letter(&mut self, closer: &str) -> Result<char> {
        let is_escape = self.take("\\");
        let Some(letter) = self.rest.chars().next() else {
            return Err(self.fault(&format!("expected `{closer}`")));
        };
        let (meaning, digits) = match letter {
            _ if !is_escape => (Some(letter), 0),
            'n' => (Some('\n'), 0),
            'r' => (Some('\r'), 0),
            't' => (Some('\t'), 0),
            'x' => (None, 2),
            'u' => (None, 4),
            'U' => (None, 8),
            _ => (Some(letter).filter(char::is_ascii_punctuation), 0),
        };
        let code = || u32::from_str_radix(self.rest.get(1..=digits)?, 16).ok();
        let meaning = meaning.or_else(|| char::from_u32(code()?));
        let meaning = meaning.ok_or_else(|| self.fault("this escape is not known"))?;
        self.rest = &self.rest[letter.len_utf8() + digits..];
        Ok(meaning)
    }

    fn rule_named(&mut self) -> Result<usize> {
        let (mention, name) = (self.rest, self.take_while(is_in_name));
        if name.is_empty() {
            return Err(self.fault("expected the name of a rule"));
        } else if let Some(&(rule, _)) = self.names.get(name) {
            return Ok(rule);
        }
        let rule = self.new_rule(name)?;
        self.names.insert(name, (rule, mention));
        Ok(rule)
    }

    fn new_rule(&mut self, name: &'a str) -> Result<usize> {
        if self.rules.len() == MAX_RULES {
            return Err(self.fault(&format!("there are over {MAX_RULES} rules and groups")));
        }
        self.rules.push(GbnfRule {
            name,
            ..GbnfRule::default()
        });
        self.alternatives.push(Vec::new());
        Ok(self.rules.len() - 1)
    }

    /// Skips whitespace and comments, and returns the character after them.
    fn skip_whitespace(&mut self) -> Option<char> {
        self.take_while(char::is_whitespace);
        while self.take("#") {
            self.take_while(|letter| !LINE_ENDS.contains(&letter));
            self.take_while(char::is_whitespace);
        }
        self.rest.chars().next()
    }

    fn take_while(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let length = self.rest.len() - self.rest.trim_start_matches(is_wanted).len();
        let taken;
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }

    fn take(&mut self, text: &str) -> bool {
        (self.rest.strip_prefix(text).map(|rest| self.rest = rest)).is_some()
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        (self.take(text).then_some(())).ok_or_else(|| self.fault(&format!("expected `{text}`")))
    }

    fn fault(&self, problem: &str) -> Error {
        let before = &self.source[..self.source.len() - self.rest.len()];
        let line = before.matches(LINE_ENDS).count() - before.matches("\r\n").count() + 1;
        let start = before.rfind(LINE_ENDS).map_or(0, |end| end + 1);
        let column = before[start..].chars().count() + 1;
        Error::Input(format!(
            "the grammar is wrong at line {line}, column {column}: {problem}; correct it"
        ))
    }
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '-' || letter == '_'
}
