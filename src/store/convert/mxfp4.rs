//! gpt-oss's MXFP4 experts, which are repacked for the GGUF without being rounded again.

use kiln_base::Result;
use kiln_formats::quant::Format;
use safetensors::Dtype;

use super::tensor::{RawTensor, RawTensors, SourceTensor, Values};

/// The `general.file_type` of a model with such experts, whatever its other matrices are.
pub const FILE_TYPE: u32 = 38;

/// The number of weights that share a scale.
const BLOCK: usize = 32;
const CODE_BYTES: usize = BLOCK / 2;
/// The one scale that is not a power of two.
const NAN: u8 = 0xff;

#[derive(Clone, Copy)]
pub struct Mxfp4<'a> {
    codes: &'a [[u8; CODE_BYTES]],
    scales: &'a [u8],
}

pub fn format() -> &'static Format {
    Format::from_name("mxfp4").expect("GGUF has this format")
}

/// Takes each pair of `NAME_blocks` and `NAME_scales` out of `raw`, and presents it as the tensor
/// `NAME` of an unquantised checkpoint, whose matrices are the transposes of these.
pub fn take<'a>(raw: &mut RawTensors<'a>) -> Result<Vec<(String, SourceTensor<'a>)>> {
    let is_packed =
        |key: &String, it: &mut RawTensor| key.ends_with("_blocks") && it.dtype == Dtype::U8;
    let packed: Vec<_> = raw.extract_if(.., is_packed).collect();
    let join = |(mut key, codes): (String, RawTensor<'a>)| {
        key.truncate(key.len() - "_blocks".len());
        let &[experts @ (1..), rows @ (1..), blocks, CODE_BYTES] = codes.shape else {
            return Err(codes.corrupt("is not in blocks of MXFP4"));
        };
        let fits = |it: &RawTensor| {
            matches!(it.dtype, Dtype::U8 | Dtype::F8_E8M0) && it.shape == [experts, rows, blocks]
        };
        let scales = raw.remove(&format!("{key}_scales")).filter(fits);
        let values = Values::Mxfp4(Mxfp4 {
            codes: codes.bytes.as_chunks().0,
            scales: (scales.ok_or_else(|| codes.corrupt("lacks a scale for each block"))?).bytes,
        });
        let tensor = SourceTensor::new(&codes.name, &[experts, rows, blocks * BLOCK], values);
        Ok((key, tensor.transposed()))
    };
    packed.into_iter().map(join).collect()
}

impl Mxfp4<'_> {
    /// Appends `len` weights from `first` on, which are whole blocks. A byte of the checkpoint has
    /// two neighbouring weights, and a byte of the GGUF one from each half of the block.
    pub fn repack(&self, first: usize, len: usize, out: &mut Vec<u8>) -> Result<(), String> {
        let blocks = first / BLOCK..(first + len) / BLOCK;
        for (codes, &scale) in self.codes[blocks.clone()].iter().zip(&self.scales[blocks]) {
            if scale == NAN {
                return Err("NaN weights; use another copy of the model".into());
            }
            let (low, high) = codes.split_at(CODE_BYTES / 2);
            out.push(scale);
            for (low, high) in low.iter().zip(high) {
                out.extend([low & 0x0f | high << 4, low >> 4 | high & 0xf0]);
            }
        }
        Ok(())
    }
}
