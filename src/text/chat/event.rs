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
