//! Where the numbers of each value are.
//!
//! A node's results never share a buffer with its operands (see [`kiln_ir::Allocation`]), so a
//! kernel may write the former while it reads the latter.

use bytemuck::Pod;
use kiln_backend::{Capacity, HostInput, Program, Weights};
use kiln_base::Result;
use kiln_ir::{Op, Step, Value};

use super::memory::{Region, SharedSlice};

pub struct Values {
    buffers: Vec<Region>,
    slots: Vec<ValueSlot>,
    inputs: Vec<HostInput>,
}

struct ValueSlot {
    width: usize,
    place: ValueStorage,
}

enum ValueStorage {
    Buffer(usize),
    Vector(Vec<f32>),
    /// Weights and states belong to the kernels that use them.
    Elsewhere,
}

impl Values {
    pub fn new(program: &Program, weights: &Weights, capacity: &Capacity) -> Result<Self> {
        let Program {
            graph, allocation, ..
        } = program;
        let mut sizes = allocation.sizes(graph, capacity.step);
        let mut slots = Vec::new();
        let mut is_here = vec![false; graph.nodes().len()];
        program.nodes().for_each(|(index, _)| is_here[index] = true);
        for (node, &is_here) in graph.nodes().iter().zip(&is_here) {
            for &value in &node.results {
                let place = match (&node.op, allocation.buffer(value), graph[value].rows()) {
                    (Op::Param(param), ..) if is_here => {
                        ValueStorage::Vector(weights.vector(param))
                    }
                    (_, Some(buffer), _) => ValueStorage::Buffer(buffer),
                    (_, None, Some(input)) if is_here => {
                        sizes.push(input.elements(capacity.step));
                        ValueStorage::Buffer(sizes.len() - 1)
                    }
                    _ => ValueStorage::Elsewhere,
                };
                let width = graph[value].width();
                slots.push(ValueSlot { width, place });
            }
        }
        let mut inputs = HostInput::all(graph, weights, capacity.context);
        inputs.retain(|input| is_here[graph.producer(input.value)]);
        let region = |size: usize| Region::new(size.saturating_mul(4), "activations");
        Ok(Self {
            buffers: sizes.into_iter().map(region).collect::<Result<_>>()?,
            slots,
            inputs,
        })
    }

    pub fn fill_inputs(&mut self, step: &Step) {
        for input in &self.inputs {
            if let ValueStorage::Buffer(buffer) = self.slots[input.value.index()].place {
                input.fill(step, self.buffers[buffer].get_mut());
            }
        }
    }

    #[inline(always)]
    pub fn width(&self, value: Value) -> usize {
        self.slots[value.index()].width
    }

    /// A vector, or the whole buffer that starts with a value's rows.
    #[inline(always)]
    pub fn all<T: Pod>(&self, value: Value) -> &[T] {
        match &self.slots[value.index()].place {
            ValueStorage::Buffer(buffer) => self.buffers[*buffer].get(),
            ValueStorage::Vector(numbers) => bytemuck::cast_slice(numbers),
            ValueStorage::Elsewhere => unreachable!("not an array"),
        }
    }

    pub fn buffer_mut(&mut self, value: Value) -> &mut [u32] {
        match self.slots[value.index()].place {
            ValueStorage::Buffer(buffer) => self.buffers[buffer].get_mut(),
            _ => unreachable!("not an array"),
        }
    }

    /// Returns one row of a value. A vector is broadcast, so it is the same in every row.
    #[inline(always)]
    pub fn row(&self, value: Value, row: usize) -> &[f32] {
        let ValueSlot { width, place } = &self.slots[value.index()];
        match place {
            ValueStorage::Vector(numbers) => numbers,
            _ => &self.all(value)[row * width..][..*width],
        }
    }

    #[inline(always)]
    pub fn result<T: Pod>(&self, value: Value) -> SharedSlice<'_, T> {
        match self.slots[value.index()].place {
            ValueStorage::Buffer(buffer) => self.buffers[buffer].shared(),
            _ => unreachable!("not a result"),
        }
    }
}
