//! Tensors that are stored inside another kind of file, such as a plan. Some are already repacked
//! into strips.

use std::path::Path;

use kiln_base::files::Mapping;

use super::{Gguf, MAX_DIMS, MAX_ENTRIES, Metadata, Part, Tensor, TensorInfo};
use crate::quant::Striping;

pub struct Embedded {
    pub info: TensorInfo,
    pub striping: Option<Striping>,
    /// The offset of the tensor's first byte in the file.
    pub start: usize,
}

impl Embedded {
    /// Returns the tensor's size, or `None` if its shape is impossible.
    pub fn bytes(&self) -> Option<usize> {
        let TensorInfo { dims, format, .. } = &self.info;
        let elements = (dims.iter()).try_fold(1usize, |count, &dim| count.checked_mul(dim))?;
        let is_sound = (1..=MAX_DIMS).contains(&dims.len())
            && (1..=usize::MAX >> 16).contains(&elements)
            && dims[0].is_multiple_of(format.block_len);
        match self.striping.filter(|_| is_sound) {
            Some(striping) => striping.bytes(format, elements),
            None => is_sound.then(|| format.bytes(elements)),
        }
    }
}

impl Gguf {
    /// Presents tensors of another file as a model. Returns `None` unless their names are unique,
    /// and they lie inside the file in order and without overlap.
    pub fn embedded(path: &Path, map: Mapping, tensors: Vec<Embedded>) -> Option<Self> {
        let mut gguf = Self {
            metadata: Metadata::default(),
            tensors: Vec::new(),
            by_name: Default::default(),
            parts: Vec::new(),
        };
        let mut end = 0;
        for (index, tensor) in tensors.into_iter().enumerate() {
            let range = tensor.start..tensor.start.checked_add(tensor.bytes()?)?;
            let TensorInfo { name, dims, format } = tensor.info;
            let is_new = gguf.by_name.insert(name.clone(), index).is_none();
            if !is_new || index == MAX_ENTRIES || range.start < end || range.end > map.len() {
                return None;
            }
            end = range.end;
            gguf.tensors.push(Tensor {
                name,
                dims: std::array::from_fn(|at| dims.get(at).copied().unwrap_or(1)),
                format,
                striping: tensor.striping,
                part: 0,
                offset: range.start as u64,
                len: range.len(),
            });
        }
        gguf.parts.push(Part::mapped(path.into(), map, 0));
        Some(gguf)
    }
}
