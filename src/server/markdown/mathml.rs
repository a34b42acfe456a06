//! Turns a LaTeX formula into MathML elements.

use math_core::{LatexToMathML, MathDisplay};
use roxmltree::{Document, Node};
use serde_json::Value;

use super::formulas::Formula;
use super::tree::TreeBuilder;

/// Each group and each command may take the converter one call deeper.
const MAX_GROUP_DEPTH: usize = 32;
const MAX_COMMANDS: usize = 256;

/// A formula that cannot be converted is shown as code, with its backslashes.
pub fn append(tree: &mut TreeBuilder, formula: &Formula) {
    let xml = convert(formula);
    match xml.as_deref().map(Document::parse) {
        Some(Ok(document)) => append_node(tree, document.root_element()),
        _ => tree.leaf("code", formula.source),
    }
}

fn convert(formula: &Formula) -> Option<String> {
    let (mut depth, mut commands) = (0_usize, 0);
    for byte in formula.latex.bytes() {
        match byte {
            b'{' => depth += 1,
            b'}' => depth = depth.saturating_sub(1),
            b'\\' | b'^' | b'_' => commands += 1,
            _ => {}
        }
        if depth > MAX_GROUP_DEPTH || commands > MAX_COMMANDS {
            return None;
        }
    }
    let display = match formula.is_display {
        true => MathDisplay::Block,
        false => MathDisplay::Inline,
    };
    let converted = LatexToMathML::default().convert_with_local_state(&formula.latex, display);
    Some(converted.ok()?.mathml)
}

fn append_node(tree: &mut TreeBuilder, node: Node) {
    if !node.is_element() {
        return tree.text(node.text().unwrap_or_default());
    }
    let attributes: Value = (node.attributes().map(|it| (it.name(), it.value()))).collect();
    tree.open(node.tag_name().name(), attributes);
    node.children().for_each(|child| append_node(tree, child));
    tree.close();
}
