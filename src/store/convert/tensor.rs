//! A tensor of the checkpoint, as weights that can be read in any order.

use std::collections::BTreeMap;

use kiln_base::{Error, Result, quoted};
use kiln_formats::quant::{BF16, F16, F32, Format};
use safetensors::Dtype;

use super::fp8::{self, Fp8};
use super::mxfp4::{self, Mxfp4};
use super::quantization::{Quantization, UNQUANTISED};

/// An entry of a safetensors file. A quantised tensor is made of two.
pub struct RawTensor<'a> {
    pub name: String,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

pub type RawTensors<'a> = BTreeMap<String, RawTensor<'a>>;

/// A view of the checkpoint's weights.
#[derive(Clone)]
pub struct SourceTensor<'a> {
    pub name: String,
    /// The dimensions, outermost first as in PyTorch.
    pub shape: Vec<usize>,
    pub values: Values<'a>,
    /// The index of this view's first weight among the values.
    first: usize,
    /// Whether each matrix is stored column by column.
    is_transposed: bool,
}

#[derive(Clone, Copy)]
pub enum Values<'a> {
    /// These are decoded, and encoded again in the GGUF's format.
    Floats(Floats<'a>),
    /// These go into the GGUF as they are.
    Mxfp4(Mxfp4<'a>),
}

#[derive(Clone, Copy)]
pub enum Floats<'a> {
    Plain(&'static Format, &'a [u8]),
    Fp8(Fp8<'a>),
}

/// Joins each quantised tensor with its scales.
pub fn assemble<'a>(
    mut raw: RawTensors<'a>,
    quantization: &Quantization,
) -> Result<BTreeMap<String, SourceTensor<'a>>> {
    let mut all = fp8::take(&mut raw, quantization.blocks())?;
    all.extend(mxfp4::take(&mut raw)?);
    for (key, tensor) in raw {
        let format = tensor.float_format().ok_or_else(|| tensor.unreadable())?;
        let values = Values::Floats(Floats::Plain(format, tensor.bytes));
        all.push((key, SourceTensor::new(&tensor.name, tensor.shape, values)));
    }
    let mut tensors = BTreeMap::new();
    for (key, tensor) in all {
        if let Some(twin) = tensors.insert(key, tensor) {
            return Err(stored_twice(&twin.name));
        }
    }
    Ok(tensors)
}

pub fn stored_twice(name: &str) -> Error {
    Error::Corrupt(format!("the checkpoint has two tensors {}", quoted(name)))
}

impl RawTensor<'_> {
    pub fn float_format(&self) -> Option<&'static Format> {
        match self.dtype {
            Dtype::F32 => Some(&F32),
            Dtype::F16 => Some(&F16),
            Dtype::BF16 => Some(&BF16),
            _ => None,
        }
    }

    pub fn unreadable(&self) -> Error {
        Error::Unsupported(format!(
            "the checkpoint stores {} as {}, so it may be already quantised; {UNQUANTISED}",
            quoted(&self.name),
            self.dtype
        ))
    }

    pub fn corrupt(&self, fault: &str) -> Error {
        let name = quoted(&self.name);
        Error::Corrupt(format!("the checkpoint's tensor {name} {fault}"))
    }
}

impl<'a> SourceTensor<'a> {
    pub fn new(name: &str, shape: &[usize], values: Values<'a>) -> Self {
        Self {
            name: name.into(),
            shape: shape.into(),
            values,
            first: 0,
            is_transposed: false,
        }
    }

    /// The same weights with the last two dimensions exchanged.
    pub fn transposed(mut self) -> Self {
        if let [.., rows, columns] = &mut self.shape[..] {
            std::mem::swap(rows, columns);
            self.is_transposed ^= true;
        }
        self
    }

    pub fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// Takes the tensor as a series of pieces of the given shape, and returns one of them.
    pub fn piece(&self, index: usize, shape: &[usize]) -> Self {
        Self {
            shape: shape.into(),
            first: self.first + index * shape.iter().product::<usize>(),
            ..self.clone()
        }
    }

    /// Returns the index among the values of the weight `at`, and the distance from there to the
    /// next weight of its row.
    pub fn locate(&self, at: usize) -> (usize, usize) {
        match self.shape[..] {
            [.., rows, columns] if self.is_transposed => {
                let within = at % (rows * columns);
                let stored = within % columns * rows + within / columns;
                (self.first + at - within + stored, rows)
            }
            _ => (self.first + at, 1),
        }
    }
}

impl Floats<'_> {
    /// Decodes every `stride`th value, from `first` on.
    pub fn decode(&self, (first, stride): (usize, usize), out: &mut [f32]) {
        match *self {
            Self::Plain(format, bytes) => {
                let (bytes, size) = (&bytes[format.bytes(first)..], format.block_bytes);
                if stride == 1 {
                    return format.decode(&bytes[..format.bytes(out.len())], out);
                }
                let mut gathered = Vec::with_capacity(format.bytes(out.len()));
                for run in bytes.chunks(stride * size).take(out.len()) {
                    gathered.extend_from_slice(&run[..size]);
                }
                format.decode(&gathered, out);
            }
            Self::Fp8(fp8) if stride == 1 => fp8.decode(first, out),
            Self::Fp8(fp8) => {
                for (index, weight) in out.chunks_mut(1).enumerate() {
                    fp8.decode(first + index * stride, weight);
                }
            }
        }
    }
}
