//! transformers saves the experts of an MoE layer either one by one, or stacked with the gate and
//! up matrices fused. The family tables describe only the first form, so this module presents the
//! second as slices in the first.

use std::collections::BTreeMap;

use super::tensor::SourceTensor;

/// This is several times as many experts as any model has.
const MAX_EXPERTS: usize = 4096;

/// Each stacked tensor, and the matrices that it holds for one expert.
const STACKS: [(&str, &[&str]); 2] = [
    ("gate_up_proj", &["gate_proj", "up_proj"]),
    ("down_proj", &["down_proj"]),
];

/// Replaces each stacked tensor by one matrix for each expert. A stack of an unexpected shape is
/// left alone, so its experts are later reported as missing.
pub fn unstack(tensors: &mut BTreeMap<String, SourceTensor<'_>>) {
    let mut views = Vec::new();
    tensors.retain(|name, stack| {
        let Some((layer, stacked)) = name.split_once(".experts.") else {
            return true;
        };
        let kind = STACKS.iter().find(|(known, _)| *known == stacked);
        let (Some((_, matrices)), &[experts @ 1..=MAX_EXPERTS, rows, columns]) =
            (kind, &stack.shape[..])
        else {
            return true;
        };
        if stack.shape.contains(&0) || !rows.is_multiple_of(matrices.len()) {
            return true;
        }
        let names = (0..experts).flat_map(|expert| {
            let name = move |matrix| format!("{layer}.experts.{expert}.{matrix}.weight");
            matrices.iter().map(name)
        });
        let shape = [rows / matrices.len(), columns];
        views.extend(names.zip((0..).map(|index| stack.piece(index, &shape))));
        false
    });
    tensors.extend(views);
}
