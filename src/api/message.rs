//! The turns of a conversation.

use kiln_base::media::{Media, MediaKind};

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

    /// Attaches a picture: the bytes of a JPEG, PNG, WebP, GIF or BMP file. Pictures and sounds come
    /// before the text, in the order given.
    ///
    /// [`Model::generate`](crate::Model::generate) reports a bad file, or a model that cannot see.
    /// In a tool's result, such a model gets a note in the picture's place.
    ///
    /// ```
    /// use kiln::{Message, Model, Request};
    ///
    /// # let (path, photo) = ("tests/data/media/gemma3.gguf", "tests/data/media/a.png");
    /// let question = Message::user("What is this?").image(std::fs::read(photo)?);
    /// let reply = Model::open(path)?.generate(Request::chat([question]).max_tokens(8))?.finish()?;
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn image(mut self, file: impl AsRef<[u8]>) -> Self {
        self.0.attach(Media::new(MediaKind::Image, file.as_ref()));
        self
    }

    /// Attaches a sound, as [`Self::image`] does a picture: the bytes of a WAV, MP3, FLAC or Ogg
    /// Vorbis file.
    #[must_use]
    pub fn audio(mut self, file: impl AsRef<[u8]>) -> Self {
        self.0.attach(Media::new(MediaKind::Audio, file.as_ref()));
        self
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
