//! Starts reading a step's experts from disk as soon as they are chosen.

use kiln_base::files::read_ahead;
use kiln_ir::{Dim, Graph, Node, Op, Stack, Value};

use crate::kernels::{Kernel, StepContext};
use crate::memory::Scratch;
use crate::packed::{Packed, PackedMatrix};
use crate::pool::ThreadPool;

/// A kernel that runs before the first product over a router's choice.
pub struct ReadAhead {
    experts: Value,
    count: Dim,
    /// The stacks of all the products over that choice, in the order of their use.
    stacks: Vec<PackedMatrix>,
}

impl ReadAhead {
    /// Returns `None` unless `node` is such a product, and some of those stacks may be on disk.
    pub fn before(node: &Node, graph: &Graph, packed: &Packed) -> Option<Self> {
        let choice = |node: &Node| match &node.op {
            Op::MatMul(op) => match op.stack {
                Stack::Experts(experts) => Some(experts),
                Stack::Single | Stack::Heads => None,
            },
            _ => None,
        };
        let experts = choice(node)?;
        let later = graph.nodes()[graph.producer(experts)..].iter();
        let products = later.take_while(|it| it.layer == node.layer);
        let mut products = products.filter(|it| choice(it) == Some(experts)).peekable();
        products
            .peek()
            .filter(|first| first.results == node.results)?;
        let stacks = products
            .flat_map(|it| &it.operands)
            .filter_map(|&it| packed.matrix(it));
        let stacks = Vec::from_iter(stacks.filter(|it| packed.paged(it, 0).is_some()).cloned());
        let count = graph[experts].rows()?.count;
        (!stacks.is_empty()).then_some(Self {
            experts,
            count,
            stacks,
        })
    }
}

impl Kernel for ReadAhead {
    fn run(&mut self, cx: &StepContext, _: &mut ThreadPool, _: &mut Scratch) {
        let mut chosen =
            cx.values.all::<u32>(self.experts)[..self.count.at(cx.step.bounds())].to_vec();
        chosen.sort_unstable();
        chosen.dedup();
        for stack in &self.stacks {
            let strips = chosen
                .iter()
                .filter_map(|&it| cx.packed.paged(stack, it as usize));
            strips.for_each(read_ahead);
        }
    }
}
