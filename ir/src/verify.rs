//! The rules that span nodes. Those of a single node are in `infer`, and hold by construction.

use crate::{Error, Graph, Node, Op, Result, Type, Value};

impl Graph {
    /// Checks that there is an output, and that updating state in place is safe:
    /// nothing mentions a state once a node has updated it, and attention reads only written
    /// caches. A draft head has to be able to run without the model, and the model without it.
    pub fn verify(&self) -> Result<()> {
        if self.outputs().is_empty() {
            let (node, fault) = ("the graph".into(), "it has no output".into());
            return Err(Error::Invalid { node, fault });
        }
        if self.is_draft(self.outputs()[0].value) {
            let (node, fault) = ("the graph".into(), "its first output is a draft".into());
            return Err(Error::Invalid { node, fault });
        }
        let mut widths = std::collections::HashMap::new();
        if let Some(odd) =
            (self.float_inputs()).find(|it| *widths.entry(&it.name).or_insert(it.width) != it.width)
        {
            let (node, fault) = (
                format!("the input `{}`", odd.name),
                "it has two widths".into(),
            );
            return Err(Error::Invalid { node, fault });
        }
        let mut updated = vec![false; self.value_count()];
        for node in self.nodes() {
            let invalid = |fault| Err(self.invalid(node.results[0].index(), &node.op, fault));
            if let Some(stale) = node.operands.iter().find(|value| updated[value.index()]) {
                return invalid(format!("the state %{} was already updated", stale.0));
            }
            if let Some(fault) = self.crossing(node) {
                return invalid(fault.into());
            }
            for (old, _) in node.updates(self) {
                // A slot belongs to the one kernel that updates it, and a cache to none.
                let is_second = !self.op_of(old).is_leaf() && matches!(self[old], Type::Slot(_));
                if is_second || std::mem::replace(&mut updated[old.index()], true) {
                    return invalid(format!("the state %{} is updated twice", old.0));
                }
            }
            let is_sparse = matches!(node.op, Op::SparseAttention(_));
            if is_sparse || matches!(node.op, Op::Attention(_) | Op::Indexer(_)) {
                for &cache in node.operands.iter().filter(|&&it| self[it].is_state()) {
                    if self.op_of(cache).is_leaf() {
                        return invalid("a cache lacks this step's tokens".into());
                    } else if is_sparse && self.is_keys(self.state_origin(cache)) {
                        return invalid("a cache is also read as a whole, as keys".into());
                    }
                }
            }
        }
        Ok(())
    }

    /// What `node` takes from the other side of the border between a model and its draft head, if
    /// that is more than a weight, an input, or a cache for the head to attend to.
    fn crossing(&self, node: &Node) -> Option<&'static str> {
        let may_read_caches = node.is_draft() && matches!(node.op, Op::Attention(_));
        let is_shared = |value| match self[value].is_state() {
            true => may_read_caches,
            false => self.op_of(value).is_leaf(),
        };
        let crosses = |&value: &Value| self.is_draft(value) != node.is_draft() && !is_shared(value);
        if node.is_draft() && matches!(node.op, Op::Slot(_)) {
            Some("a draft head has recurrent state")
        } else {
            let fault = "a value crosses between the model and its draft head";
            node.operands.iter().any(crosses).then_some(fault)
        }
    }
}
