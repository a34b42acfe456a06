//! A reply as a list of blocks that open, grow and close one after another.

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    /// Its text is the arguments.
    Call {
        id: String,
        name: String,
    },
}

pub struct Block {
    pub index: usize,
    pub kind: Kind,
    pub text: String,
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Opened,
    Grew(&'a str),
    Closed,
}

#[derive(Default)]
pub struct Blocks {
    open: Option<Block>,
    count: usize,
}

impl Blocks {
    pub fn push(&mut self, part: kiln_text::Event, mut on: impl FnMut(&Block, Change)) {
        let (kind, delta) = match part {
            kiln_text::Event::Reasoning(delta) => (Some(Kind::Reasoning), delta),
            kiln_text::Event::Text(delta) => (Some(Kind::Text), delta),
            kiln_text::Event::Call { id, name, .. } => {
                (Some(Kind::Call { id, name }), String::new())
            }
            kiln_text::Event::Arguments { delta, .. } => (None, delta),
        };
        let is_new = |kind: &Kind| match kind {
            Kind::Call { .. } => true,
            _ => !delta.is_empty() && self.open.as_ref().is_none_or(|open| open.kind != *kind),
        };
        if let Some(kind) = kind.filter(is_new) {
            self.close(&mut on);
            let (index, text) = (self.count, String::new());
            self.count += 1;
            on(
                self.open.insert(Block { index, kind, text }),
                Change::Opened,
            );
        }
        if let Some(block) = self.open.as_mut().filter(|_| !delta.is_empty()) {
            block.text += &delta;
            on(block, Change::Grew(&delta));
        }
    }

    pub fn close(&mut self, mut on: impl FnMut(&Block, Change)) {
        if let Some(block) = self.open.take() {
            on(&block, Change::Closed);
        }
    }

    /// What the text is part of at the moment.
    pub fn is_reasoning(&self) -> bool {
        matches!(&self.open, Some(block) if block.kind == Kind::Reasoning)
    }
}

impl Block {
    /// A call's arguments, for APIs that give an object. Those that a limit cut off are empty.
    pub fn arguments(&self) -> serde_json::Value {
        serde_json::from_str::<serde_json::Map<_, _>>(&self.text)
            .unwrap_or_default()
            .into()
    }
}
