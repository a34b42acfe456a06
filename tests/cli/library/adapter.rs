//! Makes a LoRA adapter for the tiny Llama. The tests of the C API use it too.

use std::path::Path;

use kiln_formats::gguf::{self, Gguf, Metadata, TensorInfo};
use kiln_formats::quant::F32;

/// Writes an adapter of rank 2, with arbitrary numbers, for the matrix `target` of `model`.
pub fn write(path: &Path, model: &Path, target: &str) {
    const RANK: usize = 2;
    let [cols, rows, ..] = Gguf::open(model).unwrap().tensor(target).unwrap().dims;
    let factors = [("a", [cols, RANK]), ("b", [RANK, rows])].map(|(end, dims)| TensorInfo {
        name: format!("{target}.lora_{end}"),
        dims: dims.into(),
        format: &F32,
    });
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    gguf::write(path, &metadata, &factors, |index, sink| {
        let numbers = (0..factors[index].dims.iter().product()).map(|at: usize| (at as f32).sin());
        sink(&numbers.flat_map(f32::to_le_bytes).collect::<Vec<_>>())
    })
    .unwrap();
}
