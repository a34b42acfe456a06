//! The turns of a conversation.

use super::{Reply, ToolCall};

/// One turn of a conversation. Its text stays text, even if it spells a control token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message(pub(super) kiln_text::Message);

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self(kiln_text::Message::new("system", text))
    }

    /// What the user said.
    pub fn user(text: impl Into<String>) -> Self {
        Self(kiln_text::Message::new("user", text))
    }

    /// What the model said. As the last message, it is continued.
    ///
    /// `Message::from(reply)` also keeps a reply's reasoning and tool calls.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self(kiln_text::Message::new("assistant", text))
    }

    /// The result of the [`ToolCall`] with this id.
    pub fn tool(call_id: impl Into<String>, result: impl Into<String>) -> Self {
        Self(kiln_text::Message {
            tool_call_id: Some(call_id.into()),
            ..kiln_text::Message::new("tool", result)
        })
    }
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        let call = |ToolCall {
                        id,
                        name,
                        arguments,
                    }| kiln_text::ToolCall {
            id,
            name,
            arguments,
        };
        Self(kiln_text::Message {
            reasoning_content: Some(reply.reasoning).filter(|text| !text.is_empty()),
            tool_calls: reply.tool_calls.into_iter().map(call).collect(),
            ..kiln_text::Message::new("assistant", reply.text)
        })
    }
}
