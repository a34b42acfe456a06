//! What comes back from a step.

use kiln_ir::Value;

/// The values that a step or a segment gives: its wanted outputs in the graph's order, and then
/// its exports.
#[derive(Clone, Debug, Default)]
pub struct Outputs<'a>(pub Vec<(Value, Readback<'a>)>);

/// One value's rows, one after another.
#[derive(Clone, Copy, Debug)]
pub enum Readback<'a> {
    /// Whole rows. Those of an exported value may be the bits of indices.
    Rows(&'a [f32]),
    /// The same number of entries for each row, highest first, with ties going to the lower index.
    /// A NaN counts as higher than any number.
    TopK(&'a [TopEntry]),
}

/// One of the highest numbers in a row.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TopEntry {
    pub index: u32,
    pub number: f32,
}

impl<'a> Outputs<'a> {
    pub fn get(&self, value: Value) -> Option<Readback<'a>> {
        let found = self.0.iter().find(|(own, _)| *own == value);
        found.map(|&(_, readback)| readback)
    }

    /// The first output that a whole step wanted.
    pub fn first(&self) -> Readback<'a> {
        self.0.first().expect("a checked step wants an output").1
    }
}

impl<'a> Readback<'a> {
    /// Returns the whole rows.
    ///
    /// # Panics
    ///
    /// Panics if the step asked for the top k of this value, and got them.
    pub fn rows(self) -> &'a [f32] {
        match self {
            Self::Rows(rows) => rows,
            Self::TopK(_) => panic!("the step asked for the top k only"),
        }
    }
}
