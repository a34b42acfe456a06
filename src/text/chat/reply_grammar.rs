//! The grammar of a whole reply. It constrains tool calls and a formatted answer, and leaves
//! reasoning and prose free.

use kiln_base::Result;

use super::argument_grammar;
use super::lark::{ANY_TEXT, Lark, NOTHING, any_spelling, control, either, sequence, terminal};
use super::pattern::{Atom, MAX_RUN, Pattern, ReplyUnit};
use super::syntax::{Calls, ReplyStart, Syntax};
use crate::grammar::escaped;
use crate::grammar::lark::literal;
use crate::grammar::schema::UnlistedKeys;
use crate::{Grammar, Tokenizer};

/// The line breaks after the reasoning, which the parser drops.
const GAP: &str = r"/\n{0,4}/";

/// The inside of a character class that holds every character of a tool's name.
const NAME_CLASS: &str = r"A-Za-z0-9_.:\x2f\-\x{80}-\x{10FFFF}";

pub struct ReplyGrammar<'a> {
    pub syntax: &'a Syntax,
    pub opening: ReplyStart,
    pub must_call: bool,
    pub keys: UnlistedKeys,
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

    /// Whether any call may stand in reasoning as free text. The parser then decides, so that a
    /// model which only quotes a call is not made to finish it.
    fn allows_drafts(&self, calls: &Calls) -> bool {
        self.is_free() && self.mentionable().count() == calls.control_tokens.len()
    }

    /// The control tokens of calls that reasoning may hold. If it could hold one of its own closing
    /// tag, the grammar could not tell whether it has ended.
    fn mentionable(&self) -> impl Iterator<Item = u32> {
        let tokens = self.syntax.calls.iter().flat_map(|it| &it.control_tokens);
        (tokens.copied()).filter(|&id| self.syntax.close.control_tokens().all(|it| it != id))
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
        let tokens = Vec::from_iter(self.mentionable().map(|id| format!("<[{id}]>")));
        match tokens.is_empty() {
            true => String::new(),
            false => format!("({ANY_TEXT} {})*", either(tokens)),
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

    /// Reasoning that is left open until the reply ends.
    fn unclosed(&self, lark: &mut Lark, opening: ReplyStart) -> Option<String> {
        let open = self.open(lark, opening).filter(|_| self.is_free())?;
        Some(format!("{open} {} {ANY_TEXT}", self.mentions()))
    }

    /// The grammar of a reply whose calls end reasoning that was left open. It is an alternative of
    /// its own, so that the other one goes on if a marker was only mentioned.
    fn with_open_reasoning(&self, calls: &Calls) -> Result<Option<String>> {
        let mut lark = Lark::default();
        let open = self.open(&mut lark, self.opening);
        let Some(open) = open.filter(|_| !calls.in_reasoning.is_empty()) else {
            return Ok(None);
        };
        let mut body = String::from(ANY_TEXT);
        if self.syntax.close.control_tokens().next().is_none() {
            for close in &self.syntax.close.0 {
                body = format!("({body} & ~({ANY_TEXT} {} {ANY_TEXT}))", terminal(&close.0));
            }
        }
        let rules = CallRules::new(&mut lark, calls, self.keys)?;
        let starts = &calls.in_reasoning.0;
        let option = |start| rules.or_mention(&mut lark, &body, start, Prose::Reasoning);
        let mut options = Vec::from_iter(starts.iter().map(option));
        let begins_call = |id| (starts.iter()).any(|it| it.0.iter().find_map(control) == Some(id));
        for id in self.mentionable().filter(|&id| !begins_call(id)) {
            options.push(format!("{} <[{id}]> text", lark.terminal(&body)));
        }
        lark.define("text", &either(options));
        lark.define("start", &format!("{open} text"));
        Ok(Some(lark.source))
    }

    /// Returns the alternatives for an answer's text and the marker that ends it.
    fn pauses(&self, lark: &mut Lark) -> Vec<String> {
        let (pauses, mut options) = (&self.syntax.pause.0, Vec::new());
        for pause in pauses {
            let text = lark.through(ANY_TEXT, pause);
            // The lexer stops at the shortest spelling, and the parser takes the longest.
            let rests = pauses
                .iter()
                .filter_map(|it| it.0.strip_prefix(&pause.0[..]));
            for rest in rests.filter(|rest| pause.is_text() && !rest.is_empty()) {
                options.push(format!(
                    "{text} {}",
                    lark.through(NOTHING, &Pattern(rest.into()))
                ));
            }
            options.push(text);
        }
        options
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
        let run = CallRules::new(&mut lark, calls, self.keys)?;

        let mut answers = run.leading(&mut lark);
        let starts = calls.first.0.iter();
        let text = match is_free {
            true => {
                let option = |start| run.or_mention(&mut lark, ANY_TEXT, start, Prose::Answer);
                let mut text = Vec::from_iter(starts.map(option));
                text.push(ANY_TEXT.into());
                text.extend(self.pauses(&mut lark).into_iter().map(|it| it + " any"));
                text
            }
            false => Vec::from_iter(starts.map(|start| run.after(&mut lark, NOTHING, start))),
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
                [reasoned, self.unclosed(lark, opening), direct]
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

/// Where a call may be only mentioned. The rule `text` goes on after such a mention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Prose {
    /// The reply may end here, and a control token commits to a call.
    Answer,
    /// A call still has to follow.
    Reasoning,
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
    fn new(lark: &mut Lark, calls: &'a Calls, keys: UnlistedKeys) -> Result<Self> {
        let (mut bodies, mut options) = (Vec::new(), Vec::new());
        for tool in &calls.tools {
            lark.subject = Some(format!("the tool {}", kiln_base::quoted(&tool.name)));
            let arguments =
                argument_grammar::arguments(lark, &calls.arguments, &tool.schema, keys)?;
            let body = format!(
                "{arguments} {}",
                lark.shared_rule(&any_spelling(&tool.after_arguments))
            );
            options.push(format!("{} {body}", any_spelling(&tool.head)));
            bodies.push(body);
        }
        let call = lark.rule(&either(options));
        let more = match calls.is_single {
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
                true => options.push(self.after(lark, NOTHING, start)),
                false => options.extend(self.once_named(lark, start, None)),
            }
        }
        options
    }

    /// Returns an expression for text that fits `body`, and then calls that begin with `start`.
    fn after(&self, lark: &mut Lark, body: &str, start: &Pattern) -> String {
        format!("{} {} {}", lark.through(body, start), self.call, self.rest)
    }

    /// Does what [`Self::after`] does, and lets `start` turn out to be only mentioned.
    fn or_mention(&self, lark: &mut Lark, body: &str, start: &Pattern, prose: Prose) -> String {
        let commits = start.0.contains(&Atom::Commit);
        let prose = Some(prose).filter(|&it| it == Prose::Reasoning || start.is_text());
        let has_gap = start.0.last() == Some(&Atom::Whitespace);
        if commits && (prose.is_none() || has_gap && !self.calls.has_delimited_names()) {
            return self.after(lark, body, start);
        }
        // Blank space before the name is matched together with it, or prose would take it.
        let (start, gap) = start.0.split_at(start.0.len() - usize::from(has_gap));
        let ends_lead = |atom: &Atom| *atom == Atom::Commit || control(atom).is_some();
        let end = start.iter().position(ends_lead).filter(|_| commits);
        let (lead, rest) = start.split_at(end.map_or(start.len(), |end| end + 1));
        let [start, lead, rest, gap] = [start, lead, rest, gap].map(|it| Pattern(it.into()));

        // After more of a call than a tag, a wrong name is a slip that the grammar corrects.
        let ends_in_tag = matches!(
            start.units().next_back(),
            Some(ReplyUnit::Char('>' | ']') | ReplyUnit::Control(_))
        );
        let needs_name = commits && !ends_in_tag && !has_gap;
        let name = lark.shared(&format!("name {needs_name} {has_gap} {prose:?}"), |lark| {
            let options = match !needs_name && self.calls.has_delimited_names() {
                true => [self.once_named(lark, &gap, prose), vec!["text".into()]].concat(),
                false => self.name_or_prose(lark, needs_name, prose),
            };
            lark.rule(&either(options))
        });
        match prose.zip(rest.first_unit()) {
            Some((prose, unit)) => {
                let (lead, mention) = (lark.through(body, &lead), unless(lark, &[unit], prose));
                format!("{lead} ({} {name} | {mention})", sequence(&rest.0))
            }
            None => format!("{} {name}", lark.through(body, &start)),
        }
    }

    /// Returns the alternatives for calls from their first name on, and for prose in their place.
    /// With `needs_name`, that prose cannot begin with a word that is no tool's name.
    fn name_or_prose(
        &self,
        lark: &mut Lark,
        needs_name: bool,
        prose: Option<Prose>,
    ) -> Vec<String> {
        let tools = &self.calls.tools;
        let mut options = vec![
            format!("{} {}", self.call, self.rest),
            format!("/[^{NAME_CLASS}]/ text"),
        ];
        for head in tools.iter().flat_map(|tool| &tool.head.0) {
            let mention = self.after_mention(lark, head, prose);
            options.extend(mention.map(|it| format!("{} {it}", sequence(&head.0))));
        }
        if !needs_name {
            // A name may be the beginning of a longer word, so it cannot be matched lazily.
            let names = either(tools.iter().map(|tool| literal(&tool.name)));
            options.push(lark.terminal(&format!("/[{NAME_CLASS}]+/ & ~{names}")) + " text");
        }
        options.extend((prose == Some(Prose::Answer)).then(|| NOTHING.into()));
        options
    }

    /// Returns the alternatives for calls that count as such only once they have named a tool.
    fn once_named(&self, lark: &mut Lark, start: &Pattern, prose: Option<Prose>) -> Vec<String> {
        let mut options = Vec::new();
        for (tool, body) in self.calls.tools.iter().zip(&self.bodies) {
            for head in &tool.head.0 {
                let name = lark.through(NOTHING, &start.then(head));
                options.push(format!("{name} {body} {}", self.rest));
                let mention = self.after_mention(lark, head, prose);
                options.extend(mention.map(|it| format!("{name} {it}")));
            }
        }
        options
    }

    /// Returns the rule for prose that follows `head` in the place of arguments, if any may. This
    /// mirrors [`Calls::is_mention`].
    fn after_mention(
        &self,
        lark: &mut Lark,
        head: &Pattern,
        prose: Option<Prose>,
    ) -> Option<String> {
        let openers = &self.calls.openers;
        let prose = prose.filter(|_| head.is_text() && !openers.is_empty())?;
        Some(unless(lark, openers, prose))
    }
}

/// Returns the rule for prose that begins, after any blank space, with none of `units`.
fn unless(lark: &mut Lark, units: &[ReplyUnit], prose: Prose) -> String {
    let letters = String::from_iter(units.iter().filter_map(|it| it.as_char()).map(escaped));
    let text = format!(r"/[ \n\t]{{0,{MAX_RUN}}}[^ \n\t{letters}]/ text");
    lark.shared_rule(&match prose {
        Prose::Answer => format!(r"({text} | /[ \n\t]{{1,{MAX_RUN}}}/)?"),
        Prose::Reasoning => text,
    })
}
