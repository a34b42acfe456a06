//! The grammar of a whole reply. It constrains tool calls and a formatted answer, and leaves
//! reasoning and prose free.

use kiln_base::Result;

use super::argument_grammar;
use super::lark::{ANY_TEXT, Lark, NOTHING, any_spelling, either, sequence};
use super::pattern::{Atom, Marker};
use super::syntax::{Calls, ReplyStart, Syntax};
use crate::{Grammar, Tokenizer};

/// The line breaks after the reasoning, which the parser drops.
const GAP: &str = r"/\n{0,4}/";

pub struct ReplyGrammar<'a> {
    pub syntax: &'a Syntax,
    pub opening: ReplyStart,
    pub must_call: bool,
    pub may_call_several: bool,
    pub format: Option<&'a Grammar>,
}

impl ReplyGrammar<'_> {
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
    fn reasoning(&self, lark: &mut Lark, opening: ReplyStart) -> Option<String> {
        let open = match opening {
            ReplyStart::Any => lark.through_any(NOTHING, &self.syntax.open)?,
            ReplyStart::Reasoning => String::new(),
            ReplyStart::Answer | ReplyStart::Text => return None,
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
            ReplyStart::Reasoning => None,
            ReplyStart::Answer => Some(GAP.into()),
            ReplyStart::Any | ReplyStart::Text => Some(String::new()),
        };
        let leads = reasoning.map(|reasoning| format!("{reasoning} {GAP}"));
        let rules = &lark.source;
        let whole = |lead| format!("start: {lead} {opener} %lark {{\n{source}\n}}\n{rules}");
        leads.into_iter().chain(direct).map(whole).collect()
    }

    fn with_calls(&self, calls: &Calls) -> Result<String> {
        let mut lark = Lark::default();
        let is_free = !self.must_call && self.format.is_none();
        let run = CallRules::new(&mut lark, calls, self.may_call_several)?;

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
        let reasoning = self.reasoning(&mut lark, ReplyStart::Any);
        lark.define(
            "any",
            &format!("({})? answer", reasoning.as_deref().unwrap_or(NOTHING)),
        );

        let start = match self.opening {
            ReplyStart::Any => "any".into(),
            ReplyStart::Text => "text".into(),
            opening => self.reasoning(&mut lark, opening).unwrap_or_default() + " answer",
        };
        lark.define("start", &start);
        Ok(lark.source)
    }
}

/// The Lark rules for a sequence of tool calls.
struct CallRules<'a> {
    calls: &'a Calls,
    /// The rule for the arguments of each tool.
    arguments: Vec<String>,
    /// The rule for one call, from the name to the end of the arguments.
    call: String,
    /// The rule for all that follows the first call's arguments.
    rest: String,
}

impl<'a> CallRules<'a> {
    fn new(lark: &mut Lark, calls: &'a Calls, may_call_several: bool) -> Result<Self> {
        let (mut arguments, mut options) = (Vec::new(), Vec::new());
        for tool in &calls.tools {
            let rule = argument_grammar::arguments(lark, &calls.arguments, &tool.schema)?;
            let after_names = calls
                .after_name
                .0
                .iter()
                .map(|after_name| sequence(&tool.pattern.then(after_name).0));
            options.push(format!("{} {rule}", either(after_names)));
            arguments.push(rule);
        }
        let (call, after_arguments) = (
            lark.rule(&either(options)),
            any_spelling(&calls.after_arguments),
        );
        let more = match may_call_several && !calls.next.0.is_empty() {
            true => format!("({} {call} {after_arguments})*", any_spelling(&calls.next)),
            false => String::new(),
        };
        let rest = lark.rule(&format!(
            r#"{after_arguments} {more} {} "\n"?"#,
            any_spelling(&calls.close)
        ));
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
                for after_name in &self.calls.after_name.0 {
                    let head = lark.through(body, &pattern.then(&tool.pattern).then(after_name));
                    options.push(format!("{head} {arguments} {rest}"));
                }
            }
        }
        options
    }
}
