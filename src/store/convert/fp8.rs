//! FP8 weights (Micikevicius et al., 2022), with a scale for each tensor, row or block.

use kiln_base::{Error, Result, quoted};
use kiln_formats::quant::Format;
use safetensors::Dtype;

use super::quantization::UNQUANTISED;
use super::tensor::{Floats, RawTensor, RawTensors, SourceTensor, Values};

/// What follows a tensor's name in the name of its scales. Despite the second's spelling, both
/// multiply the stored values.
const SCALES: [&str; 2] = ["_scale", "_scale_inv"];

/// The endings of the scales for rounding activations and KV caches to FP8, which no reader of a
/// GGUF does.
const ACTIVATION_SCALES: [&str; 6] = [
    ".input_scale",
    "activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

/// E4M3 has no infinities, and gives up only its largest code for NaN.
static E4M3: [f32; 256] = minifloats(3, 7, 0x7f);
static E5M2: [f32; 256] = minifloats(2, 15, 0x7c);

#[derive(Clone, Copy)]
pub struct Fp8<'a> {
    table: &'static [f32; 256],
    codes: &'a [u8],
    /// The format of the scales, or `None` for MXFP8's bare exponents (E8M0).
    scale_format: Option<&'static Format>,
    scales: &'a [u8],
    /// The stack of experts, the rows and the columns.
    axes: [Axis; 3],
}

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    /// The number of weights along the axis that share a scale. The last block may be shorter.
    block: usize,
}

/// Takes the FP8 tensors and their scales out of `raw`. `blocks` are the shapes of a block that
/// `config.json` declares.
pub fn take<'a>(
    raw: &mut RawTensors<'a>,
    blocks: &[[usize; 2]],
) -> Result<Vec<(String, SourceTensor<'a>)>> {
    let is_fp8 = |it: &RawTensor| matches!(it.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2);
    // NVFP4's scales are FP8 themselves. They stay, and its packed weights are refused by name.
    let is_weight = |key: &str| !SCALES.iter().any(|ending| key.ends_with(ending));
    let weights: Vec<_> = (raw.extract_if(.., |key, it| is_fp8(it) && is_weight(key))).collect();
    if !weights.is_empty() {
        raw.retain(|key, _| !ACTIVATION_SCALES.iter().any(|it| key.ends_with(it)));
    }
    let join = |(key, weight): (String, RawTensor<'a>)| {
        let mut names = SCALES.iter().map(|ending| format!("{key}{ending}"));
        let scales = names.find_map(|name| raw.remove(&name)).ok_or_else(|| {
            let name = quoted(&weight.name);
            Error::Unsupported(format!(
                "the checkpoint's FP8 tensor {name} has no scale; {UNQUANTISED}"
            ))
        })?;
        let values = Values::Floats(Floats::Fp8(Fp8::new(&weight, &scales, blocks)?));
        Ok((key, SourceTensor::new(&weight.name, weight.shape, values)))
    };
    weights.into_iter().map(join).collect()
}

impl<'a> Fp8<'a> {
    fn new(weight: &RawTensor<'a>, scales: &RawTensor<'a>, blocks: &[[usize; 2]]) -> Result<Self> {
        let scale_format = scales.float_format();
        if scale_format.is_none() && !matches!(scales.dtype, Dtype::U8 | Dtype::F8_E8M0) {
            return Err(scales.unreadable());
        }
        let axes = axes(weight.shape, scales.shape, blocks).ok_or_else(|| {
            let (own, weights) = (scales.shape, weight.shape);
            scales.corrupt(&format!(
                "has the shape {own:?}, which does not tile {weights:?} as config.json says"
            ))
        })?;
        Ok(Self {
            table: match weight.dtype {
                Dtype::F8_E5M2 => &E5M2,
                _ => &E4M3,
            },
            codes: weight.bytes,
            scale_format,
            scales: scales.bytes,
            axes,
        })
    }

    pub fn decode(&self, mut at: usize, mut out: &mut [f32]) {
        let [stack, rows, columns] = self.axes;
        while !out.is_empty() {
            let (row, column) = (at / columns.len, at % columns.len);
            let position = [
                (stack, row / rows.len),
                (rows, row % rows.len),
                (columns, column),
            ];
            let scale = self.scale(position.iter().fold(0, |index, (axis, at)| {
                index * axis.len.div_ceil(axis.block) + at / axis.block
            }));
            let in_block = (columns.block - column % columns.block).min(columns.len - column);
            let (run, rest) = out.split_at_mut(in_block.min(out.len()));
            for (weight, &code) in run.iter_mut().zip(&self.codes[at..]) {
                *weight = self.table[usize::from(code)] * scale;
            }
            (at, out) = (at + run.len(), rest);
        }
    }

    fn scale(&self, index: usize) -> f32 {
        let Some(format) = self.scale_format else {
            return (f32::from(self.scales[index]) - 127.0).exp2();
        };
        let mut scale = [0.0];
        let bytes = &self.scales[format.bytes(index)..format.bytes(index + 1)];
        format.decode(bytes, &mut scale);
        scale[0]
    }
}

/// Works out which weights share a scale, or returns `None` if the shapes do not fit.
fn axes(shape: &[usize], scales: &[usize], blocks: &[[usize; 2]]) -> Option<[Axis; 3]> {
    if !(2..=3).contains(&shape.len()) || shape.contains(&0) {
        return None;
    }
    let mut counts = match scales {
        _ if scales.iter().all(|&count| count == 1) => Vec::new(),
        // ModelOpt shapes its scales for broadcasting over each block.
        &[rows, 1, columns, 1] if shape.len() == 2 => vec![rows, columns],
        _ if scales.len() <= shape.len() => scales.to_vec(),
        _ => return None,
    };
    counts.resize(shape.len(), 1);
    let mut sizes = [(1, 1); 3];
    for (size, (&len, count)) in sizes[3 - shape.len()..]
        .iter_mut()
        .zip(shape.iter().zip(counts))
    {
        *size = (len, count);
    }
    let declared = blocks.iter().find(|block| {
        let mut axes = sizes[1..].iter().zip(*block);
        axes.all(|(&(len, count), &block)| len.div_ceil(block) == count)
    });
    let axis = |index: usize| {
        let (len, count) = sizes[index];
        // Any other count does not give the size of a block: 192 rows in blocks of 128 have two
        // scales, as they would in blocks of 96.
        let is_plain = count == 1 || count == len;
        let block = match declared {
            Some(block) if index > 0 => block[index - 1],
            _ => is_plain.then(|| len / count)?,
        };
        Some(Axis { len, block })
    };
    Some([axis(0)?, axis(1)?, axis(2)?])
}

/// The value of each code of a signed 8-bit float. Magnitudes from `first_special` on are not
/// finite, and all become NaN, which the encoder refuses.
const fn minifloats(mantissa_bits: u32, bias: u32, first_special: u32) -> [f32; 256] {
    let mut table = [f32::NAN; 256];
    let mut code = 0;
    while code < first_special {
        let (exponent, mantissa) = (code >> mantissa_bits, code % (1 << mantissa_bits));
        let (exponent, significand) = match exponent {
            0 => (1, mantissa),
            _ => (exponent, mantissa + (1 << mantissa_bits)),
        };
        let unit = f32::from_bits((127 + exponent - bias - mantissa_bits) << 23);
        table[code as usize] = significand as f32 * unit;
        table[code as usize + 128] = -(significand as f32 * unit);
        code += 1;
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_codes_have_their_published_values() {
        let codes = [0x01, 0x07, 0x08, 0x38, 0x7e, 0xfe];
        let expected = [1.0 / 512.0, 7.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -448.0];
        assert_eq!(codes.map(|code| E4M3[code]), expected);
        assert!(E4M3[0x7f].is_nan() && E4M3[0xff].is_nan());
        // E5M2 is the upper byte of an F16.
        for (code, &value) in (0..).zip(&E5M2) {
            let half = half::f16::from_bits(code << 8).to_f32();
            assert!(value == half || value.is_nan() && !half.is_finite());
        }
    }

    #[test]
    fn the_shape_of_the_scales_gives_the_blocks() {
        let blocks = |shape: &[usize], scales: &[usize], declared: &[[usize; 2]]| {
            axes(shape, scales, declared).map(|axes| axes.map(|axis| axis.block))
        };
        let (matrix, stack, declared) = (&[192, 256][..], &[3, 192, 256][..], &[[128; 2]][..]);
        assert_eq!(blocks(matrix, &[], declared), Some([1, 192, 256]));
        assert_eq!(blocks(matrix, &[192], declared), Some([1, 1, 256]));
        assert_eq!(blocks(matrix, &[192, 1], &[]), Some([1, 1, 256]));
        assert_eq!(blocks(matrix, &[192, 8], &[[1, 32]]), Some([1, 1, 32]));
        assert_eq!(blocks(matrix, &[2, 2], declared), Some([1, 128, 128]));
        assert_eq!(blocks(matrix, &[2, 1, 2, 1], declared), Some([1, 128, 128]));
        assert_eq!(blocks(stack, &[3], &[]), Some([1, 192, 256]));
        assert_eq!(blocks(stack, &[3, 2, 2], declared), Some([1, 128, 128]));
        for scales in [&[3, 4][..], &[0, 2], &[2, 2, 2], &[384, 1]] {
            assert_eq!(blocks(matrix, scales, declared), None, "{scales:?}");
        }
        for scales in [&[5, 2][..], &[0], &[2, 2], &[3]] {
            assert_eq!(blocks(matrix, scales, &[]), None, "{scales:?}");
        }
    }
}
