//! Shows a caller the inputs of matrix products. A program that nobody watches pays nothing.

use kiln_ir::{Dim, Op, Stack, Value, Weight};

use super::backend::{Cpu, NodeKernel};
use super::kernels::{Kernel, StepContext};
use super::memory::Scratch;
use super::pool::ThreadPool;

/// Takes the index of a matrix in its stack, and a vector that it is about to multiply.
pub type Watcher = Box<dyn FnMut(usize, &[f32]) + Send>;

impl Cpu {
    /// Asks for a watcher for each weight and the value that it multiplies. The graph must have no
    /// norm fused into a product.
    pub fn watch(&mut self, mut watcher_of: impl FnMut(&Weight, Value) -> Option<Watcher>) {
        let graph = &self.graph;
        let count = |value: Value| graph[value].rows().map_or(Dim::TOKENS, |rows| rows.count);
        for product in std::mem::take(&mut self.kernels) {
            let node = &graph.nodes()[product.node];
            if let Op::MatMul(op) = &node.op {
                assert!(op.norm.is_none());
                for &weight in op.branches.iter().flat_map(|branch| &branch.weights) {
                    if let Op::Weight(weight) = graph.op_of(weight)
                        && let Some(watcher) = watcher_of(weight, op.x)
                    {
                        let kernel = Box::new(Observer {
                            x: op.x,
                            stack: op.stack,
                            cols: weight.cols,
                            counts: (count(op.x), count(node.results[0])),
                            watcher,
                        });
                        self.kernels.push(NodeKernel {
                            node: product.node,
                            demand: product.demand,
                            name: "watch".into(),
                            kernel,
                        });
                    }
                }
            }
            self.kernels.push(product);
        }
    }
}

/// A kernel that runs just before a matmul, and shows its input to a watcher.
struct Observer {
    x: Value,
    stack: Stack,
    cols: usize,
    /// The row counts of the input and of the result.
    counts: (Dim, Dim),
    watcher: Watcher,
}

impl Kernel for Observer {
    fn run(&mut self, cx: &StepContext, _: &mut ThreadPool, _: &mut Scratch) {
        let [inputs, results] = [self.counts.0, self.counts.1].map(|dim| dim.at(cx.step.bounds()));
        for row in 0..results {
            let x = cx.values.row(self.x, row / (results / inputs));
            match self.stack {
                Stack::Experts(experts) => {
                    (self.watcher)(cx.values.all::<u32>(experts)[row] as usize, x)
                }
                Stack::Single | Stack::Heads => {
                    for (head, x) in x.chunks_exact(self.cols).enumerate() {
                        (self.watcher)(head, x);
                    }
                }
            }
        }
    }
}
