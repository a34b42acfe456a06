use std::path::Path;

use kiln_formats::gguf::TensorInfo;
use kiln_ir::Bounds;

use super::*;

/// The tiny Llama, with its first layer repeated.
fn footprint(layers: u32) -> Footprint {
    let gguf =
        Gguf::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/zoo/llama.gguf"))
            .unwrap();
    let mut metadata = gguf.metadata.clone();
    metadata.set("llama.block_count", layers);
    let mut tensors = Vec::new();
    for tensor in gguf.tensors() {
        if let Some(name) = tensor.name.strip_prefix("blk.0.") {
            let copy = |layer| TensorInfo {
                name: format!("blk.{layer}.{name}"),
                ..tensor.info()
            };
            tensors.extend((0..layers).map(copy));
        } else if !tensor.name.starts_with("blk.") {
            tensors.push(tensor.info());
        }
    }
    let portable = passes::run(
        passes::SIMPLIFY,
        lower_as_declared(&metadata, &tensors).unwrap(),
    )
    .unwrap();
    Footprint::new(
        &schedule(&portable, true).unwrap(),
        Bounds {
            tokens: 512,
            outputs: 1,
        },
        256,
    )
}

#[test]
fn activation_memory_does_not_grow_with_the_layers() {
    let (shallow, deep) = (footprint(3), footprint(90));
    assert_eq!(deep.activations, shallow.activations);
    // Two caches a layer, of 256 positions by 32 f16.
    assert_eq!(deep.cache, 90 * 2 * 256 * 32 * 2);
}
