//! The grammar of a whole reply. It constrains tool calls and a formatted answer, and leaves
//! reasoning and prose free.

use kiln_base::Result;

use super::lark::{ANY_TEXT, Lark, NOTHING, any_way, either, sequence};
use super::pattern::{Atom, Marker};
use super::syntax::{Calls, Opening, Syntax};
use super::values;
use crate::{Grammar, Tokenizer};

/// The line breaks after the reasoning, which the parser drops.
const GAP: &str = r"/\n{0,4}/";

pub struct Rules<'a> {
    pub syntax: &'a Syntax,
    pub opening: Opening,
    pub must_call: bool,
    pub may_call_several: bool,
    pub format: Option<&'a Grammar>,
}

impl Rules<'_> {
    /// Returns `None` if nothing constrains the reply.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Result<Option<Grammar>> {
        let mut options = Vec::new();
        if let Some(calls) = &self.syntax.calls {
            options.push(Grammar::Lark(self.with_calls(calls)?));
        }
        if let Some(format) = self.format.filter(|_| !self.must_call) {
            for source in format.alternatives(tokenizer)? {
                options.extend(self.with_format(source).into_iter().map(Grammar::Lark));
            }
        }
        Ok((!options.is_empty()).then_some(Grammar::AnyOf(options)))
    }

    /// The reasoning that this reply may or must begin with.
    fn reasoning(&self, lark: &mut Lark, opening: Opening) -> Option<String> {
        let open = match opening {
            Opening::Any => lark.through_any(NOTHING, &self.syntax.open)?,
            Opening::Reasoning => String::new(),
            Opening::Answer | Opening::Text => return None,
        };
        Some(format!(
            "{open} {}",
            lark.through_any(ANY_TEXT, &self.syntax.close)?
        ))
    }

    fn with_format(&self, source: String) -> Vec<String> {
        let mut lark = Lark::default();
        let reasoning = self.reasoning(&mut lark, self.opening);
        let opener = lark.through_any(NOTHING, &self.syntax.answer);
        let opener = opener.map_or(String::new(), |opener| opener + "?");
        let direct = match self.opening {
            Opening::Reasoning => None,
            Opening::Answer => Some(GAP.into()),
            Opening::Any | Opening::Text => Some(String::new()),
        };
        let leads = reasoning.map(|reasoning| format!("{reasoning} {GAP}"));
        let rules = &lark.source;
        let whole = |lead| format!("start: {lead} {opener} %lark {{\n{source}\n}}\n{rules}");
        leads.into_iter().chain(direct).map(whole).collect()
    }

    fn with_calls(&self, calls: &Calls) -> Result<String> {
        let mut lark = Lark::default();
        let is_free = !self.must_call && self.format.is_none();
        let run = Run::new(&mut lark, calls, self.may_call_several)?;

        let mut text = run.from(
            &mut lark,
            if is_free { ANY_TEXT } else { NOTHING },
            &calls.first,
        );
        if is_free {
            text.push(ANY_TEXT.into());
            let pause = lark.through_any(ANY_TEXT, &self.syntax.pause);
            text.extend(pause.map(|pause| format!("{pause} any")));
        }
        let mut answers = run.from(&mut lark, NOTHING, &calls.leading);
        if !text.is_empty() {
            lark.define("text", &either(text));
            let opener = lark
                .through_any(NOTHING, &self.syntax.answer)
                .filter(|_| is_free);
            answers.extend(opener.map(|opener| format!("{opener} text")));
            answers.push("text".into());
        }
        lark.define("answer", &either(answers));
        let reasoning = self.reasoning(&mut lark, Opening::Any);
        lark.define(
            "any",
            &format!("({})? answer", reasoning.as_deref().unwrap_or(NOTHING)),
        );

        let start = match self.opening {
            Opening::Any => "any".into(),
            Opening::Text => "text".into(),
            opening => self.reasoning(&mut lark, opening).unwrap_or_default() + " answer",
        };
        lark.define("start", &start);
        Ok(lark.source)
    }
}

/// The Lark rules for a sequence of tool calls.
struct Run<'a> {
    calls: &'a Calls,
    /// The rule for the arguments of each tool.
    arguments: Vec<String>,
    /// The rule for one call, from the name to the end of the arguments.
    call: String,
    /// The rule for all that follows the first call's arguments.
    rest: String,
}

impl<'a> Run<'a> {
    fn new(lark: &mut Lark, calls: &'a Calls, may_call_several: bool) -> Result<Self> {
        let (mut arguments, mut options) = (Vec::new(), Vec::new());
        for tool in &calls.tools {
            let rule = values::arguments(lark, &calls.arguments, &tool.schema)?;
            let necks = calls
                .neck
                .0
                .iter()
                .map(|neck| sequence(&tool.pattern.then(neck).0));
            options.push(format!("{} {rule}", either(necks)));
            arguments.push(rule);
        }
        let (call, tail) = (lark.rule(&either(options)), any_way(&calls.tail));
        let more = match may_call_several && !calls.next.0.is_empty() {
            true => format!("({} {call} {tail})*", any_way(&calls.next)),
            false => String::new(),
        };
        let rest = lark.rule(&format!(r#"{tail} {more} {} "\n"?"#, any_way(&calls.close)));
        Ok(Self {
            calls,
            arguments,
            call,
            rest,
        })
    }

    /// Returns the alternatives that match text which fits `body`, then `start`, and then the calls
    /// to their end.
    fn from(&self, lark: &mut Lark, body: &str, start: &Marker) -> Vec<String> {
        let (mut options, rest) = (Vec::new(), &self.rest);
        for pattern in &start.0 {
            if pattern.0.contains(&Atom::Commit) {
                options.push(format!(
                    "{} {} {rest}",
                    lark.through(body, pattern),
                    self.call
                ));
                continue;
            }
            for (tool, arguments) in self.calls.tools.iter().zip(&self.arguments) {
                for neck in &self.calls.neck.0 {
                    let head = lark.through(body, &pattern.then(&tool.pattern).then(neck));
                    options.push(format!("{head} {arguments} {rest}"));
                }
            }
        }
        options
    }
}
