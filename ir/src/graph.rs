//! The graph. It only grows through [`Graph::push`], so it is always well typed and in order.

use std::collections::HashSet;
use std::ops::Index;

use crate::{Error, Op, Result, Type, Value, Window};

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    /// Every mention of a value in `op`.
    pub operands: Vec<Value>,
    pub results: Vec<Value>,
    pub layer: Layer,
}

/// A value that a step can ask for. It has a row of f32 for each of the step's output tokens, or for
/// each of its tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedOutput {
    pub name: String,
    pub value: Value,
}

/// The part of a model that a node belongs to, in the order in which the parts run. Placement
/// moves whole layers between devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    /// Everything before the first block, such as the lookup of embeddings.
    #[default]
    Input,
    Block(u16),
    /// Everything after the last block: the final norm and the heads.
    Output,
    /// A draft head, which runs in steps of its own. It shares the model's weights and page tables,
    /// and may read its KV caches, but no activations.
    Draft,
}

/// What a cache holds, which decides how far it may be quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheRole {
    /// Keys, or keys that serve as values too.
    Keys,
    Values,
    /// An indexer's keys, or the summaries of blocks.
    Index,
}

/// Nodes in the order in which they run. The graph's inputs are its [`Op::Input`],
/// [`Op::FloatInput`] and [`Op::Angles`] nodes, and its outputs are values that have been given
/// names.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    values: Vec<Definition>,
    pub(crate) outputs: Vec<NamedOutput>,
    /// The layer of the next node.
    layer: Layer,
    // These are asked about for every cache, so a search of the nodes would be quadratic.
    windows: Vec<Window>,
    keys: HashSet<Value>,
    sparse_keys: HashSet<Value>,
    index_keys: HashSet<Value>,
}

#[derive(Clone, Debug, PartialEq)]
struct Definition {
    ty: Type,
    node: usize,
    /// For a state, its declaration. Any other value is its own origin.
    origin: Value,
}

impl Graph {
    pub const MAX_NODES: usize = 1 << 18;
    /// The most distinct windows in a model; each costs every sequence a page table.
    const MAX_WINDOWS: usize = 8;

    /// Appends a node that has passed the typing rules, which gave the `types` of its results.
    pub(crate) fn append(
        &mut self,
        op: Op,
        operands: Vec<Value>,
        types: Vec<Type>,
    ) -> Result<&[Value]> {
        match &op {
            Op::Cache(cache) if !self.windows.contains(&cache.window) => {
                if self.windows.len() == Self::MAX_WINDOWS {
                    let fault = format!("there are over {} different windows", Self::MAX_WINDOWS);
                    return Err(self.invalid(self.values.len(), &op, fault));
                }
                self.windows.push(cache.window);
            }
            Op::Attention(op) => drop(self.keys.insert(self.state_origin(op.keys))),
            Op::Indexer(op) => drop(self.index_keys.insert(self.state_origin(op.keys))),
            Op::SparseAttention(op) => {
                for set in &op.sets {
                    self.sparse_keys.insert(self.state_origin(set.keys));
                }
            }
            _ => {}
        }

        let (first, node) = (self.values.len() as u32, self.nodes.len());
        let results: Vec<_> = (first..).take(types.len()).map(Value).collect();
        let definition = |(&origin, ty)| Definition { ty, node, origin };
        (self.values).extend(results.iter().zip(types).map(definition));
        self.nodes.push(Node {
            op,
            operands,
            results,
            layer: self.layer,
        });
        for (old, new) in self.nodes[node].updates(self) {
            self.values[new.index()].origin = self.state_origin(old);
        }
        Ok(&self.nodes[node].results)
    }

    /// Puts the nodes that are pushed from here on into `layer`.
    pub fn enter(&mut self, layer: Layer) {
        self.layer = layer;
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The index of the node that defines `value`.
    pub fn producer(&self, value: Value) -> usize {
        self.values[value.index()].node
    }

    pub fn op_of(&self, value: Value) -> &Op {
        &self.nodes[self.producer(value)].op
    }

    /// Whether the draft head defines `value`. A weight or an input may serve both it and the model.
    pub fn is_draft(&self, value: Value) -> bool {
        self.nodes[self.producer(value)].is_draft()
    }

    /// The distinct windows of the caches. Those with one window share their page tables.
    pub fn cache_groups(&self) -> Vec<Window> {
        self.windows.clone()
    }

    /// Whether dense attention or an indexer reads the cache that `declaration` declares as its
    /// keys. Those read many positions at once, so backends store such a cache transposed.
    pub fn is_keys(&self, declaration: Value) -> bool {
        self.keys.contains(&declaration) || self.index_keys.contains(&declaration)
    }

    pub fn cache_role(&self, declaration: Value) -> CacheRole {
        if self.index_keys.contains(&declaration) || self.cache_stride(declaration) > 1 {
            CacheRole::Index
        } else if self.keys.contains(&declaration) || self.sparse_keys.contains(&declaration) {
            CacheRole::Keys
        } else {
            CacheRole::Values
        }
    }

    /// The [`stride`](crate::Cache::stride) of a cache, or of an update of one.
    pub fn cache_stride(&self, cache: Value) -> usize {
        match self.op_of(self.state_origin(cache)) {
            Op::Cache(cache) => cache.stride,
            _ => 1,
        }
    }

    /// The declaration that a state value is an update of. Updates are in place.
    pub fn state_origin(&self, state: Value) -> Value {
        self.values[state.index()].origin
    }

    /// An error that names a node by its first result and by the tensor that it reads.
    pub(crate) fn invalid(&self, result: usize, op: &Op, fault: String) -> Error {
        let tensor = |op: &Op| match op {
            Op::Weight(crate::Weight { tensor, .. }) | Op::Param(crate::Param { tensor, .. }) => {
                Some(format!(" of {}", tensor.escape_debug()))
            }
            _ => None,
        };
        let defined = |value: &Value| value.index() < self.values.len();
        let mut operands = op.clone().operands().into_iter().filter(defined);
        let tensor = tensor(op).or_else(|| operands.find_map(|value| tensor(self.op_of(value))));
        let node = format!("%{result} = {}{}", op.name(), tensor.unwrap_or_default());
        Error::Invalid { node, fault }
    }
}

/// Compares the nodes and the outputs, from which everything else in a graph follows.
impl PartialEq for Graph {
    fn eq(&self, other: &Self) -> bool {
        self.nodes == other.nodes && self.outputs == other.outputs
    }
}

impl Index<Value> for Graph {
    type Output = Type;

    fn index(&self, value: Value) -> &Type {
        &self.values[value.index()].ty
    }
}

impl Node {
    pub fn is_draft(&self) -> bool {
        self.layer == Layer::Draft
    }

    /// Each state that the node changes, with the result that stands for it afterwards.
    pub fn updates(&self, graph: &Graph) -> Vec<(Value, Value)> {
        // A node that has state results updates all its state operands, in order.
        let is_state = |value: &Value| graph[*value].is_state();
        let old = self.operands.iter().copied().filter(is_state);
        old.zip(self.results.iter().copied().filter(is_state))
            .collect()
    }
}
