//! Rewrites of the graph that keep its meaning.

mod fuse;
mod narrow;
mod rotate;
mod simplify;
mod specialize;

use crate::text::Field;
use crate::{Graph, Node, Op, Result, Value};

pub use rotate::rotate_caches;
pub use specialize::specialize;

pub struct Pass {
    pub name: &'static str,
    rewrite: fn(&Graph) -> Result<Graph>,
}

/// The passes that make the portable graph of a model.
pub const SIMPLIFY: &[Pass] = &[
    Pass::new("fold", simplify::fold_constants),
    Pass::new("cse", simplify::merge_common),
    Pass::new("dce", simplify::remove_dead),
    Pass::new("narrow", narrow::to_outputs),
];

/// The passes that fuse the portable graph into as few kernels as they can.
pub const FUSE: &[Pass] = &[
    Pass::new("fuse-epilogues", fuse::epilogues),
    Pass::new("merge-matmuls", fuse::siblings),
    Pass::new("fuse-norms", fuse::norms),
];

impl Pass {
    const fn new(name: &'static str, rewrite: fn(&Graph) -> Result<Graph>) -> Self {
        Self { name, rewrite }
    }

    /// Rewrites a verified graph, and verifies the outcome.
    pub fn run(&self, graph: &Graph) -> Result<Graph> {
        let graph = (self.rewrite)(graph)?;
        graph.verify()?;
        Ok(graph)
    }
}

pub fn run<'a>(passes: impl IntoIterator<Item = &'a Pass>, graph: Graph) -> Result<Graph> {
    (passes.into_iter()).try_fold(graph, |graph, pass| pass.run(&graph))
}

/// Copies a graph, and lets `amend` follow any node with further ones. It is given the node's
/// operation and first result, and returns the value to use in the place of that.
pub fn amend(
    graph: &Graph,
    mut amend: impl FnMut(&mut Graph, &Op, Value) -> Result<Value>,
) -> Result<Graph> {
    let mut rebuild = Rebuild::new(graph);
    for node in graph.nodes() {
        rebuild.new.enter(node.layer);
        let op = rebuild.rename(&node.op)?;
        let result = rebuild.define(&node.results, op.clone())?[0];
        let amended = amend(&mut rebuild.new, &op, result)?;
        rebuild.bind(&node.results, &[amended]);
    }
    let graph = rebuild.finish()?;
    graph.verify()?;
    Ok(graph)
}

/// Copies one graph into another, node by node.
struct Rebuild<'a> {
    old: &'a Graph,
    new: Graph,
    /// What each old value has become.
    renamed: Vec<Option<Value>>,
}

impl<'a> Rebuild<'a> {
    fn new(old: &'a Graph) -> Self {
        Self {
            old,
            new: Graph::default(),
            renamed: vec![None; old.value_count()],
        }
    }

    /// Leaves are copied when they are first needed, so a pass may move their users up.
    fn value(&mut self, old: Value) -> Result<Value> {
        let node = &self.old.nodes()[self.old.producer(old)];
        if self.renamed[old.index()].is_none() && node.op.is_leaf() {
            self.copy(node)?;
        }
        Ok(self.renamed[old.index()].expect("a pass kept a use of a node that it removed"))
    }

    /// `op` with its old operands replaced by `replace`.
    fn rename_by(
        &mut self,
        op: &Op,
        mut replace: impl FnMut(&mut Self, Value) -> Result<Value>,
    ) -> Result<Op> {
        let (mut op, mut outcome) = (op.clone(), Ok(()));
        op.each_value(&mut |value| match replace(self, *value) {
            Ok(new) => *value = new,
            Err(error) => outcome = Err(error),
        });
        outcome.map(|()| op)
    }

    fn rename(&mut self, op: &Op) -> Result<Op> {
        self.rename_by(op, Self::value)
    }

    fn bind(&mut self, old: &[Value], new: &[Value]) {
        for (old, &new) in old.iter().zip(new) {
            self.renamed[old.index()] = Some(new);
        }
    }

    /// Adds a renamed operation in the place of the one that defined `old`.
    fn define(&mut self, old: &[Value], op: Op) -> Result<Vec<Value>> {
        let new = self.new.push(op)?.to_vec();
        self.bind(old, &new);
        Ok(new)
    }

    /// Copies a node. A leaf joins the layer of the node that it is copied for.
    fn copy(&mut self, node: &Node) -> Result<()> {
        if !node.op.is_leaf() {
            self.new.enter(node.layer);
        }
        let op = self.rename(&node.op)?;
        self.define(&node.results, op).map(drop)
    }

    /// The new graph, with the outputs of the old.
    fn finish(mut self) -> Result<Graph> {
        for output in self.old.outputs() {
            let value = self.value(output.value)?;
            self.new.declare_output(&output.name, value)?;
        }
        Ok(self.new)
    }
}

/// Stands for the host among the users of a value, since the host reads every output.
const HOST: usize = usize::MAX;

/// For each value, the nodes that read it, each once, and [`HOST`] if it is an output.
fn users(graph: &Graph) -> Vec<Vec<usize>> {
    let mut users = vec![Vec::new(); graph.value_count()];
    for (index, node) in graph.nodes().iter().enumerate() {
        for value in &node.operands {
            if users[value.index()].last() != Some(&index) {
                users[value.index()].push(index);
            }
        }
    }
    for output in graph.outputs() {
        users[output.value.index()].push(HOST);
    }
    users
}
