//! Splits a reply into content blocks (reasoning, text and tool calls), of which one is open at a
//! time.

#[derive(Clone, PartialEq)]
pub enum ContentKind {
    Reasoning,
    Text,
    /// A tool call. The block's text is its arguments, as JSON.
    Call {
        id: String,
        name: String,
    },
}

pub struct ContentBlock {
    pub index: usize,
    pub kind: ContentKind,
    pub text: String,
}

#[derive(Clone, Copy)]
pub enum BlockEvent<'a> {
    Opened,
    Delta(&'a str),
    Closed,
}

#[derive(Default)]
pub struct BlockSplitter {
    open: Option<ContentBlock>,
    count: usize,
}

impl BlockSplitter {
    pub fn push(&mut self, part: kiln_text::Event, mut on: impl FnMut(&ContentBlock, BlockEvent)) {
        let (kind, delta) = match part {
            kiln_text::Event::Reasoning(delta) => (Some(ContentKind::Reasoning), delta),
            kiln_text::Event::Text(delta) => (Some(ContentKind::Text), delta),
            kiln_text::Event::Call { id, name, .. } => {
                (Some(ContentKind::Call { id, name }), String::new())
            }
            kiln_text::Event::Arguments { delta, .. } => (None, delta),
        };
        let is_new = |kind: &ContentKind| match kind {
            ContentKind::Call { .. } => true,
            _ => !delta.is_empty() && self.open.as_ref().is_none_or(|open| open.kind != *kind),
        };
        if let Some(kind) = kind.filter(is_new) {
            self.close(&mut on);
            let (index, text) = (self.count, String::new());
            self.count += 1;
            on(
                self.open.insert(ContentBlock { index, kind, text }),
                BlockEvent::Opened,
            );
        }
        if let Some(block) = self.open.as_mut().filter(|_| !delta.is_empty()) {
            block.text += &delta;
            on(block, BlockEvent::Delta(&delta));
        }
    }

    pub fn close(&mut self, mut on: impl FnMut(&ContentBlock, BlockEvent)) {
        if let Some(block) = self.open.take() {
            on(&block, BlockEvent::Closed);
        }
    }

    /// Whether the open block holds reasoning.
    pub fn is_reasoning(&self) -> bool {
        matches!(&self.open, Some(block) if block.kind == ContentKind::Reasoning)
    }
}

impl ContentBlock {
    /// A tool call's arguments as an object, which is empty if a token limit cut them off.
    pub fn arguments(&self) -> serde_json::Value {
        serde_json::from_str::<serde_json::Map<_, _>>(&self.text)
            .unwrap_or_default()
            .into()
    }
}
