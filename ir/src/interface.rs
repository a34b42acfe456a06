//! What a graph takes from a step, and what it gives back.

use crate::{Dim, Dtype, Error, FloatInput, Graph, NamedOutput, Node, Op, Result, Value};

/// Some of a graph's outputs, by their indices in [`Graph::outputs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputSet(u8);

impl OutputSet {
    pub const NONE: Self = Self(0);
    pub const FIRST: Self = Self(1);

    /// The first `count` outputs.
    pub fn all(count: usize) -> Self {
        (0..count).fold(Self::NONE, Self::with)
    }

    pub fn with(self, index: usize) -> Self {
        Self(self.0 | 1 << index)
    }

    pub fn contains(self, index: usize) -> bool {
        self.intersects(Self::NONE.with(index))
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A step wants the first output unless it says otherwise.
impl Default for OutputSet {
    fn default() -> Self {
        Self::FIRST
    }
}

impl Graph {
    pub const MAX_OUTPUTS: usize = u8::BITS as usize;

    /// Makes `value` the next output.
    pub fn declare_output(&mut self, name: &str, value: Value) -> Result<()> {
        let is_rows = |value| matches!(self[value].rows(), Some(r) if (r.dtype, r.count) == (Dtype::F32, Dim::OUTPUTS));
        let fault = if !is_name(name) || self.output_index(name).is_some() {
            "its name is taken, or is not a word".into()
        } else if self.outputs.len() == Self::MAX_OUTPUTS {
            format!("a graph has at most {} outputs", Self::MAX_OUTPUTS)
        } else if value.index() >= self.value_count() || !is_rows(value) {
            "it is not f32[outputs, ...]".into()
        } else {
            let name = name.into();
            self.outputs.push(NamedOutput { name, value });
            return Ok(());
        };
        let node = format!("the output `{}`", name.escape_debug());
        Err(Error::Invalid { node, fault })
    }

    /// The declared outputs, of which a verified graph has at least one.
    pub fn outputs(&self) -> &[NamedOutput] {
        &self.outputs
    }

    pub fn output_index(&self, name: &str) -> Option<usize> {
        self.outputs.iter().position(|output| output.name == name)
    }

    pub fn is_output(&self, value: Value) -> bool {
        self.outputs.iter().any(|output| output.value == value)
    }

    /// The values of the outputs in `set`, in order.
    pub fn output_values(&self, set: OutputSet) -> impl Iterator<Item = Value> {
        let outputs = self.outputs.iter().enumerate();
        outputs.filter_map(move |(index, output)| set.contains(index).then_some(output.value))
    }

    /// The inputs through which a step can give rows of numbers.
    pub fn float_inputs(&self) -> impl Iterator<Item = &FloatInput> {
        self.nodes().iter().filter_map(|node| match &node.op {
            Op::FloatInput(floats) => Some(floats),
            _ => None,
        })
    }

    /// For each node, the outputs that depend on it. A step that wants none of them may skip it.
    /// Every output counts as depending on an update of state, since later steps read that.
    pub fn demand(&self) -> Vec<OutputSet> {
        let all = OutputSet::all(self.outputs.len());
        let mut demand = vec![OutputSet::NONE; self.nodes().len()];
        for (index, output) in self.outputs.iter().enumerate() {
            let own = &mut demand[self.producer(output.value)];
            *own = own.with(index);
        }
        let updates = |node: &Node| node.results.iter().any(|&value| self[value].is_state());
        for (index, node) in self.nodes().iter().enumerate().rev() {
            if updates(node) {
                demand[index] = all;
            }
            for producer in node.operands.iter().map(|&value| self.producer(value)) {
                demand[producer] = demand[producer].union(demand[index]);
            }
        }
        demand
    }
}

/// Whether the text form can spell `name` as a key.
pub(crate) fn is_name(name: &str) -> bool {
    (1..=64).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}
