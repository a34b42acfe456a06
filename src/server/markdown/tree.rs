//! Builds the tree that the page gets. A node is a string or `[name, attributes, children]`.

use serde_json::{Value, json};

/// Deeper elements are left out and their text is kept, so that nothing recurses far over a tree.
const MAX_DEPTH: usize = 48;

#[derive(Default)]
pub struct TreeBuilder {
    /// The children so far of the innermost open element.
    children: Vec<Value>,
    /// Each open element's name, its attributes, and its earlier siblings.
    open: Vec<(String, Value, Vec<Value>)>,
    /// The number of open elements beyond [`MAX_DEPTH`].
    skipped: usize,
    elements: usize,
}

impl TreeBuilder {
    pub fn open(&mut self, name: &str, attributes: Value) {
        if self.open.len() == MAX_DEPTH {
            self.skipped += 1;
        } else {
            self.elements += 1;
            let siblings = std::mem::take(&mut self.children);
            self.open.push((name.into(), attributes, siblings));
        }
    }

    pub fn close(&mut self) {
        if self.skipped > 0 {
            self.skipped -= 1;
        } else if let Some((name, attributes, siblings)) = self.open.pop() {
            let children = std::mem::replace(&mut self.children, siblings);
            let node = vec![name.into(), attributes, Value::Array(children)];
            self.children.push(Value::Array(node));
        }
    }

    pub fn text(&mut self, text: &str) {
        match self.children.last_mut() {
            Some(Value::String(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.children.push(text.into()),
        }
    }

    /// Adds an element that holds only `text`.
    pub fn leaf(&mut self, name: &str, text: &str) {
        self.open(name, json!({}));
        self.text(text);
        self.close();
    }

    pub fn elements(&self) -> usize {
        self.elements
    }

    pub fn finish(self) -> Value {
        Value::Array(self.children)
    }
}
