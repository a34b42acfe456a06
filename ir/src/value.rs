//! The handle by which nodes refer to each other's results.

/// A result of a node. Values are numbered in the order of their definition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// The value's index in side tables, which have
    /// [`Graph::value_count`](crate::Graph::value_count) entries.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
