//! Finds a form of a conversation that its template renders whole.
//!
//! Templates refuse some conversations, and drop messages from others without a word. So a copy in
//! which every message ends in a number is rendered first. While that fails or lacks a number, the
//! conversation is rearranged a little further.

use std::collections::{BTreeSet, HashMap, HashSet};

use kiln_base::{Error, Result};
use serde_json::Value;

use super::message::Message;

/// A change to a whole conversation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mend {
    /// The tools are described in the system message.
    ToolsAsText,
    /// A result that answers no call becomes the user's message.
    StrayResultsAsUser,
    /// The system messages at the start become one.
    JoinSystems,
    DeveloperAsSystem,
    LateSystemAsUser,
    DropEmptyReplies,
    /// Neighbouring turns of one role become one.
    JoinNeighbours,
    /// An empty turn of the user's comes first, unless a real one does.
    OpenWithUser,
    /// An empty turn of the assistant's comes between a result and the user's next turn.
    ReplyAfterResults,
    /// The system messages go at the head of the first user turn.
    FoldSystem,
    /// Calls and results are written into the text of the assistant's and the user's turns.
    CallsAsText,
    /// The whole conversation becomes one message of the user's.
    Transcript,
    TranscriptAsSystem,
    /// Each text ends in a separator, where the traced copy has its number. This is for a template
    /// that accepts the copy and refuses the original, because of how a text ends.
    MarkEnds,
}

use Mend::*;

/// The mends for each kind of fault, from the mildest on.
const FOR_REFUSAL: &[Mend] = &[
    StrayResultsAsUser,
    JoinSystems,
    DropEmptyReplies,
    JoinNeighbours,
    DeveloperAsSystem,
    LateSystemAsUser,
    OpenWithUser,
    ReplyAfterResults,
    CallsAsText,
    FoldSystem,
];
const FOR_LOST_SYSTEM: &[Mend] = &[JoinSystems, DeveloperAsSystem, LateSystemAsUser, FoldSystem];
const FOR_LOSS: &[Mend] = &[
    JoinNeighbours,
    OpenWithUser,
    CallsAsText,
    LateSystemAsUser,
    FoldSystem,
    Transcript,
    TranscriptAsSystem,
];

/// Mending one message may lose another. After this many rounds, only whole conversations are.
const MAX_ROUNDS: usize = 4;

/// A change to one message.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessageMend {
    /// The text beside calls does not go through the template together with them.
    DetachText,
    /// Its calls, or the result that it is, are written as text.
    AsText,
}

#[derive(Clone, Default)]
pub struct Mends {
    whole: BTreeSet<Mend>,
    by_index: HashMap<usize, MessageMend>,
}

impl Mends {
    pub fn has(&self, mend: Mend) -> bool {
        self.whole.contains(&mend)
    }

    pub fn with(mut self, mend: Mend) -> Self {
        self.whole.insert(mend);
        self
    }

    pub fn of_message(&self, index: usize) -> Option<MessageMend> {
        self.by_index.get(&index).copied()
    }

    /// Takes up the first of `mends` that is not in use. Returns whether there was one.
    fn add_one_of(&mut self, mends: &[Mend]) -> bool {
        mends.iter().any(|&mend| self.whole.insert(mend))
    }

    /// Returns whether anything was left to try for these parts alone.
    fn add_for_messages(&mut self, lost: &[Part], messages: &[Message]) -> bool {
        let before = self.by_index.clone();
        for part in lost {
            let (index, mend) = match *part {
                Part::Text(at) if messages[at].role == "tool" => (at, MessageMend::AsText),
                Part::Text(at) if messages[at].tool_calls.is_empty() => continue,
                Part::Text(at) if !before.contains_key(&at) => (at, MessageMend::DetachText),
                Part::Text(at) | Part::Call(at) => (at, MessageMend::AsText),
                Part::Offer => continue,
            };
            let own = self.by_index.entry(index).or_insert(mend);
            *own = mend.max(*own);
        }
        self.by_index != before
    }
}

/// A part of a conversation that has to reach the prompt, with the index of its message.
#[derive(Clone, Copy)]
enum Part {
    Text(usize),
    Call(usize),
    /// The description of the tools that Kiln writes.
    Offer,
}

/// Digits pass unchanged through every filter that templates apply to text.
const TRACER: &str = "73041926";
const TRACER_DIGITS: usize = 8;

/// A conversation in which every part ends in its own number.
pub struct Traced {
    pub messages: Vec<Message>,
    /// What the description of the tools has to end in.
    pub offer: String,
    parts: Vec<Part>,
}

impl Traced {
    pub fn new(messages: &[Message]) -> Self {
        let mut parts = Vec::new();
        let mut tracer = |part| {
            parts.push(part);
            format!(" {TRACER}{:0TRACER_DIGITS$}", parts.len() - 1)
        };
        let (offer, mut messages) = (tracer(Part::Offer), messages.to_vec());
        for (index, message) in messages.iter_mut().enumerate() {
            if !message.content.trim().is_empty() {
                message.content += &tracer(Part::Text(index));
            }
            for call in &mut message.tool_calls {
                let mut arguments = call.parsed_arguments();
                let text = arguments.values_mut().find(|value| value.is_string());
                match (text, tracer(Part::Call(index))) {
                    (Some(Value::String(text)), tracer) => *text += &tracer,
                    (_, tracer) => drop(arguments.insert("x".into(), tracer.into())),
                }
                call.arguments = Value::from(arguments).to_string();
            }
        }
        Self {
            messages,
            offer,
            parts,
        }
    }

    /// Says what kind of part is the first that `prompt` lacks.
    pub fn describe_loss(&self, prompt: &str) -> Option<String> {
        Some(match *self.lost_from(prompt, false).first()? {
            Part::Text(at) => format!(
                "the text of a message with the role {}",
                self.messages[at].role
            ),
            Part::Call(_) | Part::Offer => "a tool call".into(),
        })
    }

    fn lost_from(&self, prompt: &str, has_offer: bool) -> Vec<Part> {
        let number = |rest: &str| rest.get(..TRACER_DIGITS)?.parse().ok();
        let found: HashSet<usize> = prompt.split(TRACER).skip(1).filter_map(number).collect();
        let parts = self.parts.iter().enumerate().skip(usize::from(!has_offer));
        let lost = parts.filter(|(number, _)| !found.contains(number));
        lost.map(|(_, part)| *part).collect()
    }
}

/// How rendering a traced conversation went.
pub enum Attempt {
    Rendered {
        prompt: String,
        has_offer: bool,
    },
    /// The template renders no messages at all, so there is nothing to look for.
    Accepted,
    Refused,
    /// The last mend changed nothing, so the template was not asked again.
    Unchanged,
}

/// Returns the mends with which `attempt` renders all of `traced`. Returns `None`
/// if the template refuses it in every form.
pub fn settle(
    traced: &Traced,
    tools_as_text: bool,
    mut attempt: impl FnMut(&Mends) -> Result<Attempt>,
) -> Result<Option<Mends>> {
    let mut mends = Mends::default();
    mends.whole.extend(tools_as_text.then_some(ToolsAsText));
    let (mut lost, mut is_refused, mut rounds) = (Vec::new(), false, 0);
    loop {
        match attempt(&mends)? {
            Attempt::Rendered { prompt, has_offer } => {
                (lost, is_refused) = (traced.lost_from(&prompt, has_offer), false)
            }
            Attempt::Accepted => return Ok(Some(mends)),
            Attempt::Refused => is_refused = true,
            Attempt::Unchanged => {}
        }
        if is_refused && mends.add_one_of(FOR_REFUSAL) {
            continue;
        } else if lost.is_empty() {
            return Ok((!is_refused).then_some(mends));
        }
        let is_system = |part: &Part| match *part {
            Part::Text(at) => traced.messages[at].is_instruction(),
            Part::Call(_) => false,
            Part::Offer => true,
        };
        if lost.iter().any(is_system) && mends.add_one_of(FOR_LOST_SYSTEM) {
            continue;
        }
        rounds += 1;
        let is_mended = rounds <= MAX_ROUNDS && mends.add_for_messages(&lost, &traced.messages);
        if !is_mended && !mends.add_one_of(FOR_LOSS) {
            let what = match lost[0] {
                Part::Text(index) | Part::Call(index) => format!("message {index}"),
                Part::Offer => "the tools".into(),
            };
            return Err(Error::Input(format!(
                "the chat template leaves out {what}; change the messages, or use another template"
            )));
        }
    }
}
