//! What the parser of a reply reports.

/// The next piece of a streamed reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Reasoning(String),
    Text(String),
    Call {
        index: usize,
        id: String,
        name: String,
    },
    /// The deltas of one call concatenate to a JSON object.
    Arguments {
        index: usize,
        delta: String,
    },
}

impl Event {
    /// Adds the event to `events`, as a part of the last one if it continues that.
    pub(super) fn append_to(self, events: &mut Vec<Self>) {
        use Event::{Arguments, Reasoning, Text};
        match (events.last_mut(), &self) {
            (_, Text(new) | Reasoning(new) | Arguments { delta: new, .. }) if new.is_empty() => {}
            (Some(Text(old)), Text(new))
            | (Some(Reasoning(old)), Reasoning(new))
            | (Some(Arguments { delta: old, .. }), Arguments { delta: new, .. }) => *old += new,
            _ => events.push(self),
        }
    }
}
