//! The grammar of a whole reply. It constrains tool calls and a formatted answer, and leaves
//! reasoning and prose free.

use std::collections::BTreeSet;

use kiln_base::Result;

use super::argument_grammar;
use super::lark::{ANY_TEXT, Lark, NOTHING, any_spelling, either, terminal};
use super::pattern::{Atom, MAX_RUN, Marker, Pattern, ReplyUnit};
use super::syntax::{Calls, ReplyStart, Syntax};
use crate::{Grammar, Tokenizer};

/// The line breaks after the reasoning, which the parser drops.
const GAP: &str = r"/\n{0,4}/";

/// What follows a marker in prose, and can begin no tool's name.
const AFTER_MENTION: &str = r#"/[ `'",;)!?*]|[.:][ \n]/"#;

pub struct ReplyGrammar<'a> {
    pub syntax: &'a Syntax,
    pub opening: ReplyStart,
    pub must_call: bool,
    pub format: Option<&'a Grammar>,
}

impl ReplyGrammar<'_> {
    /// Returns `None` if nothing constrains the reply.
    pub fn grammar(&self, tokenizer: &Tokenizer) -> Result<Option<Grammar>> {
        let mut options = Vec::new();
        if let Some(calls) = &self.syntax.calls {
            options.push(Grammar::Lark(self.with_calls(calls)?));
            if !self.allows_drafts(calls) {
                options.extend(self.with_open_reasoning(calls)?.map(Grammar::Lark));
            }
        }
        if let Some(format) = self.format.filter(|_| !self.must_call) {
            for source in format.alternatives(tokenizer)? {
                options.extend(self.with_format(source).into_iter().map(Grammar::Lark));
            }
        }
        Ok((!options.is_empty()).then_some(Grammar::AnyOf(options)))
    }

    fn is_free(&self) -> bool {
        !self.must_call && self.format.is_none()
    }

    /// Whether the reply may end in reasoning that looks as if it ended in a call. The parser then
    /// decides, so that a model which only quotes a call is not made to finish it.
    fn allows_drafts(&self, calls: &Calls) -> bool {
        self.is_free() && !calls.first.is_empty() && !self.shares_tokens_with_close(calls)
    }

    /// If reasoning could hold a control token of its own closing tag, the grammar could not tell
    /// whether it has ended.
    fn shares_tokens_with_close(&self, calls: &Calls) -> bool {
        (self.syntax.close.control_tokens()).any(|id| calls.control_tokens.contains(&id))
    }

    /// The tag with which this reply may begin to reason, unless the prompt has written it.
    fn open(&self, lark: &mut Lark, opening: ReplyStart) -> Option<String> {
        match opening {
            ReplyStart::Any => lark.through_any(NOTHING, &self.syntax.open),
            ReplyStart::Reasoning => Some(String::new()),
            ReplyStart::Answer | ReplyStart::Text => None,
        }
    }

    /// Reasoning up to its last run of text. It may mention the control tokens of calls.
    fn mentions(&self) -> String {
        match &self.syntax.calls {
            Some(calls)
                if !calls.control_tokens.is_empty() && !self.shares_tokens_with_close(calls) =>
            {
                let tokens = calls.control_tokens.iter().map(|id| format!("<[{id}]>"));
                format!("({ANY_TEXT} {})*", either(tokens))
            }
            _ => String::new(),
        }
    }

    /// The reasoning that this reply may or must begin with.
    fn reasoning(&self, lark: &mut Lark, opening: ReplyStart) -> Option<String> {
        let close = lark.through_any(ANY_TEXT, &self.syntax.close)?;
        let whole = format!("{} {} {close}", self.open(lark, opening)?, self.mentions());
        Some(match opening {
            ReplyStart::Any => either([whole, lark.through_any(NOTHING, &self.syntax.close)?]),
            _ => whole,
        })
    }

    /// Reasoning that is left open, and ends as a call does.
    fn draft(&self, lark: &mut Lark, calls: &Calls, opening: ReplyStart) -> Option<String> {
        let open = self
            .open(lark, opening)
            .filter(|_| self.allows_drafts(calls))?;
        if !calls.control_tokens.is_empty() {
            return Some(format!("{open} {} {ANY_TEXT}", self.mentions()));
        }
        let spellings = |marker: &Marker| {
            marker
                .0
                .iter()
                .map(|it| terminal(&it.0))
                .collect::<Vec<_>>()
        };
        let closers = calls
            .tools
            .iter()
            .flat_map(|tool| spellings(&tool.after_arguments));
        let (closers, close) = (BTreeSet::from_iter(closers), spellings(&calls.close));
        let text = format!(
            r"{ANY_TEXT} {} {} /\s{{0,{MAX_RUN}}}/",
            either(closers),
            either(close)
        );
        Some(format!("{open} {}", lark.terminal(&text)))
    }

    /// The grammar of a reply whose calls end reasoning that was left open. It is an alternative of
    /// its own, so that the other one goes on if a marker was only mentioned.
    fn with_open_reasoning(&self, calls: &Calls) -> Result<Option<String>> {
        let mut lark = Lark::default();
        let open = self.open(&mut lark, self.opening);
        let Some(open) = open.filter(|_| !calls.first.is_empty()) else {
            return Ok(None);
        };
        let mut body = String::from(ANY_TEXT);
        if self.syntax.close.control_tokens().next().is_none() {
            for close in &self.syntax.close.0 {
                body = format!("({body} & ~({ANY_TEXT} {} {ANY_TEXT}))", terminal(&close.0));
            }
        }
        let options = CallRules::new(&mut lark, calls)?.within(&mut lark, &body, None);
        lark.define("start", &format!("{open} {}", either(options)));
        Ok(Some(lark.source))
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
        let (mut lark, is_free) = (Lark::default(), self.is_free());
        let run = CallRules::new(&mut lark, calls)?;

        let mut answers = run.leading(&mut lark);
        let text = match is_free {
            true => {
                let mut text = run.within(&mut lark, ANY_TEXT, Some("text"));
                text.push(ANY_TEXT.into());
                let pause = lark.through_any(ANY_TEXT, &self.syntax.pause);
                text.extend(pause.map(|pause| format!("{pause} any")));
                text
            }
            false => run.within(&mut lark, NOTHING, None),
        };
        if !text.is_empty() {
            lark.define("text", &either(text));
            // Before a required call, a model may still have to close an empty answer.
            let marker = if is_free {
                &self.syntax.answer
            } else {
                &self.syntax.pause
            };
            answers.extend(
                lark.through_any(NOTHING, marker)
                    .map(|marker| format!("{marker} text")),
            );
            answers.push("text".into());
        }
        lark.define("answer", &either(answers));

        let from = |lark: &mut Lark, opening| {
            let reasoned = self.reasoning(lark, opening).map(|it| it + " answer");
            let direct = (opening != ReplyStart::Reasoning).then(|| "answer".into());
            either(
                [reasoned, self.draft(lark, calls, opening), direct]
                    .into_iter()
                    .flatten(),
            )
        };
        let any = from(&mut lark, ReplyStart::Any);
        lark.define("any", &any);
        let start = match self.opening {
            ReplyStart::Any => "any".into(),
            ReplyStart::Text => "text".into(),
            opening => from(&mut lark, opening),
        };
        lark.define("start", &start);
        Ok(lark.source)
    }
}

/// The Lark rules for a sequence of tool calls.
struct CallRules<'a> {
    calls: &'a Calls,
    /// For each tool, its arguments and the marker after them.
    bodies: Vec<String>,
    /// The rule for one call, from its name on.
    call: String,
    /// The rule for all that follows the first call.
    rest: String,
}

impl<'a> CallRules<'a> {
    fn new(lark: &mut Lark, calls: &'a Calls) -> Result<Self> {
        let (mut bodies, mut options) = (Vec::new(), Vec::new());
        for tool in &calls.tools {
            lark.subject = Some(format!("the tool {}", kiln_base::quoted(&tool.name)));
            let arguments = argument_grammar::arguments(lark, &calls.arguments, &tool.schema)?;
            let body = format!(
                "{arguments} {}",
                lark.shared_rule(&any_spelling(&tool.after_arguments))
            );
            options.push(format!("{} {body}", any_spelling(&tool.head)));
            bodies.push(body);
        }
        let call = lark.rule(&either(options));
        let more = match calls.next.is_empty() {
            true => String::new(),
            false => format!("({} {call})*", any_spelling(&calls.next)),
        };
        let rest = lark.rule(&format!(r#"{more} {} "\n"?"#, any_spelling(&calls.close)));
        Ok(Self {
            calls,
            bodies,
            call,
            rest,
        })
    }

    /// Returns the alternatives for calls at the very start of an answer.
    fn leading(&self, lark: &mut Lark) -> Vec<String> {
        let mut options = Vec::new();
        for start in &self.calls.leading.0 {
            match start.0.contains(&Atom::Commit) {
                true => options.push(format!(
                    "{} {} {}",
                    lark.through(NOTHING, start),
                    self.call,
                    self.rest
                )),
                false => options.extend(self.once_named(lark, start)),
            }
        }
        options
    }

    /// Returns the alternatives for text that fits `body`, and then calls. If their marker turns
    /// out to be only mentioned, the rule `prose` goes on.
    fn within(&self, lark: &mut Lark, body: &str, prose: Option<&str>) -> Vec<String> {
        let (call, rest) = (&self.call, &self.rest);
        let option = |start: &Pattern| {
            let is_text = !start
                .0
                .iter()
                .any(|it| matches!(it, Atom::Exactly(ReplyUnit::Control(_))));
            let after = match prose {
                Some(prose) if !start.0.contains(&Atom::Commit) => {
                    let named = self.once_named(lark, &Pattern::default());
                    either(named.into_iter().chain([prose.into()]))
                }
                Some(prose) if is_text && start.0.last() == Some(&Atom::Commit) => {
                    format!("({call} {rest} | {AFTER_MENTION} {prose})")
                }
                _ => format!("{call} {rest}"),
            };
            format!("{} {after}", lark.through(body, start))
        };
        self.calls.first.0.iter().map(option).collect()
    }

    /// Returns the alternatives for calls that count as such only once they have named a tool.
    fn once_named(&self, lark: &mut Lark, start: &Pattern) -> Vec<String> {
        let mut options = Vec::new();
        for (tool, body) in self.calls.tools.iter().zip(&self.bodies) {
            for head in &tool.head.0 {
                let head = lark.through(NOTHING, &start.then(head));
                options.push(format!("{head} {body} {}", self.rest));
            }
        }
        options
    }
}
