//! Assigns computed values to buffers, so that values alive together never share one.
//!
//! Values get whole buffers, not ranges of one arena, because wgpu tracks use by the buffer: one
//! that a dispatch both reads and writes fails validation even at disjoint ranges.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use crate::{Bounds, Error, Graph, Hadamard, Op, Result, Value};

/// Sizes are compared at these bounds. The assignment is valid at any.
const TYPICAL: Bounds = Bounds {
    tokens: 512,
    outputs: 1,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    /// The buffer of each value, or `None` for leaves and states.
    buffers: Vec<Option<usize>>,
}

impl Allocation {
    pub fn new(graph: &Graph) -> Self {
        let mut last_use = last_uses(graph);
        // A backend may add up the experts in the kernel that multiplies them, which then reads the
        // matmul's operands while it writes the sum.
        for (index, node) in graph.nodes().iter().enumerate() {
            if let Op::Sum(sum) = &node.op {
                for operand in &graph.nodes()[graph.producer(sum.x)].operands {
                    last_use[operand.index()] = index.max(last_use[operand.index()]);
                }
            }
        }
        // Neighbouring transforms can share a dispatch only if none writes what another reads.
        let mut last_of_run = None;
        for (index, node) in graph.nodes().iter().enumerate().rev() {
            match node.op {
                Op::Hadamard(Hadamard { x, .. }) => {
                    last_use[x.index()] = last_use[x.index()].max(*last_of_run.get_or_insert(index))
                }
                _ => last_of_run = None,
            }
        }
        let mut buffers = vec![None; graph.value_count()];
        // A free buffer is listed as `(size, number)`. A busy one is ordered by its last reader
        // first.
        let (mut free, mut busy) = (BTreeSet::new(), BinaryHeap::new());
        for (node, value, size) in computed(graph, TYPICAL) {
            while let Some(&Reverse((reader, buffer))) = busy.peek()
                && reader < node
            {
                busy.pop();
                free.insert(buffer);
            }
            // The best fit is the smallest buffer that is large enough, or else the one that has to
            // grow least.
            let enough = free.last().map_or(0, |&(largest, _)| size.min(largest));
            let best = free.range((enough, 0)..).next().copied();
            // The size of an output follows a bound of its own, so it has a buffer of its own.
            let best = best.filter(|_| !graph.is_output(value));
            let (had, buffer) = best.unwrap_or((0, free.len() + busy.len()));
            free.remove(&(had, buffer));
            busy.push(Reverse((last_use[value.index()], (size.max(had), buffer))));
            buffers[value.index()] = Some(buffer);
        }
        Self { buffers }
    }

    /// Checks an assignment that [`Allocation::assignment`] gave.
    pub fn from_assignment(graph: &Graph, assignment: &[usize]) -> Result<Self> {
        let invalid = |fault: String| Error::Invalid {
            node: "the buffer assignment".into(),
            fault,
        };
        if assignment.len() != computed(graph, TYPICAL).count() {
            return Err(invalid("it has the wrong length".into()));
        }
        let last_use = last_uses(graph);
        let mut buffers = vec![None; graph.value_count()];
        let mut free_from = vec![0; assignment.len()];
        for ((node, value, _), &buffer) in computed(graph, TYPICAL).zip(assignment) {
            match free_from.get_mut(buffer) {
                Some(free) if *free <= node => *free = last_use[value.index()] + 1,
                _ => return Err(invalid(format!("%{} cannot use buffer {buffer}", value.0))),
            }
            buffers[value.index()] = Some(buffer);
        }
        Ok(Self { buffers })
    }

    /// The buffer of each computed value, in order.
    pub fn assignment(&self) -> Vec<usize> {
        self.buffers.iter().flatten().copied().collect()
    }

    pub fn buffer(&self, value: Value) -> Option<usize> {
        self.buffers[value.index()]
    }

    /// The elements that each buffer needs for steps within `bounds`.
    pub fn sizes(&self, graph: &Graph, bounds: Bounds) -> Vec<usize> {
        let count = self
            .buffers
            .iter()
            .flatten()
            .max()
            .map_or(0, |last| last + 1);
        let mut sizes = vec![0; count];
        for (_, value, size) in computed(graph, bounds) {
            if let Some(buffer) = self.buffer(value) {
                sizes[buffer] = size.max(sizes[buffer]);
            }
        }
        sizes
    }
}

/// Yields the node, the value and the number of elements of each array that a kernel computes.
fn computed(graph: &Graph, bounds: Bounds) -> impl Iterator<Item = (usize, Value, usize)> {
    let nodes = graph.nodes().iter().enumerate();
    nodes
        .filter(|(_, node)| !node.op.is_leaf())
        .flat_map(move |(index, node)| {
            let sized =
                move |&value: &Value| Some((index, value, graph[value].rows()?.elements(bounds)));
            node.results.iter().filter_map(sized)
        })
}

/// For each value, the last node that defines or reads it. An output outlives every node.
fn last_uses(graph: &Graph) -> Vec<usize> {
    let mut last = vec![0; graph.value_count()];
    for (index, node) in graph.nodes().iter().enumerate() {
        for value in node.operands.iter().chain(&node.results) {
            last[value.index()] = index;
        }
    }
    for output in graph.outputs() {
        last[output.value.index()] = graph.nodes().len();
    }
    last
}
