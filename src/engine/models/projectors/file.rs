//! A projector's keys and tensors, as its graphs want them.
//!
//! Some tensors are stored in a form that no kernel reads: transposed, in two halves, or with their
//! rows in another order. Such a tensor is replaced by a recipe, which runs when a device first asks
//! for its numbers. So lowering still reads no weight.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use kiln_backend::{TensorData, Tensors};
use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Gguf, Metadata, MetadataValue, Tensor, TensorInfo};
use kiln_formats::quant::{F32, Format};

pub struct ProjectorFile {
    pub gguf: Arc<Gguf>,
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, TowerTensor>,
}

#[derive(Clone)]
pub struct TowerTensor {
    /// Innermost first.
    pub dims: Vec<usize>,
    format: &'static Format,
    content: Content,
}

type Recipe = Box<dyn FnOnce() -> Vec<u8> + Send>;

#[derive(Clone)]
enum Content {
    Stored(Arc<Gguf>, Tensor),
    Derived(Arc<LazyLock<Vec<u8>, Recipe>>),
}

impl ProjectorFile {
    pub fn new(mut gguf: Gguf) -> Self {
        let metadata = std::mem::take(&mut gguf.metadata);
        let gguf = Arc::new(gguf);
        let stored = |tensor: &Tensor| TowerTensor {
            dims: tensor.shape().into(),
            format: tensor.format,
            content: Content::Stored(gguf.clone(), tensor.clone()),
        };
        let tensors = (gguf.tensors().iter()).map(|tensor| (tensor.name.clone(), stored(tensor)));
        Self {
            tensors: tensors.collect(),
            metadata,
            gguf,
        }
    }

    pub fn infos(&self) -> Vec<TensorInfo> {
        let info = |(name, tensor): (&String, &TowerTensor)| TensorInfo {
            name: name.clone(),
            dims: tensor.dims.clone(),
            format: tensor.format,
        };
        self.tensors.iter().map(info).collect()
    }

    /// Gives a key this value, unless the file has one.
    pub fn assume(&mut self, key: &str, value: impl Into<MetadataValue>) {
        if self.metadata.value(key).is_none() {
            self.metadata.set(key, value);
        }
    }

    pub fn tensor(&self, name: &str) -> Result<TowerTensor> {
        let tensor = self.tensors.get(name).cloned();
        tensor.ok_or_else(|| bad_tensor(name, "is missing"))
    }

    /// Replaces each tensor whose name starts with `prefix` and ends with `suffix`. `change` returns
    /// `None` for one whose shape it cannot take.
    pub fn change(
        &mut self,
        [prefix, suffix]: [&str; 2],
        change: impl Fn(TowerTensor) -> Option<TowerTensor>,
    ) -> Result<()> {
        for (name, tensor) in &mut self.tensors {
            if name.starts_with(prefix) && name.ends_with(suffix) {
                let changed = change(tensor.clone());
                *tensor = changed.ok_or_else(|| bad_tensor(name, "has the wrong shape"))?;
            }
        }
        Ok(())
    }
}

pub fn bad_tensor(name: &str, fault: &str) -> Error {
    Error::Corrupt(format!("the projector's tensor {} {fault}", quoted(name)))
}

impl Tensors for ProjectorFile {
    fn get(&self, name: &str) -> Option<TensorData<'_>> {
        self.tensors.get(name).map(TowerTensor::data)
    }

    fn release(&self, bytes: &[u8]) {
        self.gguf.release(bytes);
    }
}

impl TowerTensor {
    /// A tensor of f32. `numbers` has to give as many as `dims` call for.
    pub fn derived(dims: &[usize], numbers: impl FnOnce() -> Vec<f32> + Send + 'static) -> Self {
        Self::from_recipe(dims, &F32, || bytemuck::cast_slice(&numbers()).into())
    }

    fn from_recipe(
        dims: &[usize],
        format: &'static Format,
        recipe: impl FnOnce() -> Vec<u8> + Send + 'static,
    ) -> Self {
        Self {
            dims: dims.into(),
            format,
            content: Content::Derived(Arc::new(LazyLock::new(Box::new(recipe)))),
        }
    }

    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// The length of its rows, and their number.
    pub fn shape(&self) -> (usize, usize) {
        (self.dims[0], self.len() / self.dims[0])
    }

    fn data(&self) -> TensorData<'_> {
        TensorData::blocks(
            self.format,
            match &self.content {
                Content::Stored(gguf, tensor) => gguf.data(tensor),
                Content::Derived(bytes) => bytes,
            },
        )
    }

    pub fn floats(&self) -> Vec<f32> {
        let mut numbers = vec![0.0; self.len()];
        self.format.decode(self.data().bytes.whole(), &mut numbers);
        numbers
    }

    /// Adds `weight` times one of its rows to `sum`.
    pub fn add_row(&self, row: usize, weight: f32, sum: &mut [f32]) {
        let mut numbers = vec![0.0; self.dims[0]];
        (self.data().row(numbers.len(), row)).decode(self.format, &mut numbers);
        (sum.iter_mut().zip(numbers)).for_each(|(sum, number)| *sum += weight * number);
    }

    /// The same numbers as `rows` rows.
    pub fn with_rows(self, rows: usize) -> Option<Self> {
        let cols = self.len().checked_div(rows)?;
        (cols * rows == self.len() && cols.is_multiple_of(self.format.block_len)).then(|| Self {
            dims: vec![cols, rows],
            ..self
        })
    }

    pub fn transposed(self) -> Self {
        let (cols, rows) = self.shape();
        Self::derived(&[rows, cols], move || {
            let numbers = self.floats();
            (0..numbers.len())
                .map(|at| numbers[at % rows * cols + at / rows])
                .collect()
        })
    }

    /// Reorders each run of `order.len()` rows, or of elements if it is a vector, in its own format.
    pub fn permuted(self, order: Vec<usize>) -> Option<Self> {
        let (cols, rows) = match self.shape() {
            (len, 1) => (1, len),
            shape => shape,
        };
        if !rows.is_multiple_of(order.len()) || !cols.is_multiple_of(self.format.block_len) {
            return None;
        }
        let (dims, format, size) = (self.dims.clone(), self.format, self.format.bytes(cols));
        Some(Self::from_recipe(&dims, format, move || {
            let runs = self.data().bytes.whole().chunks_exact(size * order.len());
            let rows = runs.flat_map(|run| order.iter().map(|row| &run[row * size..][..size]));
            Vec::from_iter(rows).concat()
        }))
    }
}
