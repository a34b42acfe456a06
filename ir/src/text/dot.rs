//! Draws a graph for Graphviz.

use std::collections::BTreeSet;

use crate::{Graph, Type};

impl Graph {
    /// A box for each node, with the tensors that it reads inside it. State flows along dashed
    /// edges.
    pub fn to_dot(&self) -> String {
        let names = self.value_names();
        let is_tensor = |ty: Type| matches!(ty, Type::Matrix { .. } | Type::Vector(_));
        let mut dot = String::from("digraph kiln {\n    node [shape=box, fontname=monospace];\n");
        for (index, node) in self.nodes().iter().enumerate() {
            if is_tensor(self[node.results[0]]) {
                continue;
            }
            let mut label = node.op.name().to_owned();
            for &value in node.operands.iter().collect::<BTreeSet<_>>() {
                let (name, ty, from) = (&names[value.index()], self[value], self.producer(value));
                if is_tensor(ty) {
                    label += &format!("\\n{name}");
                } else {
                    let style = if ty.is_state() { "dashed" } else { "solid" };
                    dot += &format!(
                        "    n{from} -> n{index} [label=\" {name}: {ty}\", style={style}];\n"
                    );
                }
            }
            dot += &format!("    n{index} [label=\"{label}\"];\n");
        }
        dot + "}\n"
    }
}
