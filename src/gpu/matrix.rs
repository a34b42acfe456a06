//! The layout of a weight on the device: its strips, the order of its rows, and its shards.

use std::ops::{Range, RangeInclusive};

use kiln_backend::{Stored, Strips};
use kiln_base::{Error, Result, quoted};
use kiln_formats::quant::{
    self, BLOCK, Codebook, Encoding, Float, Format, GroupScale, Layout, Scheme, Signs,
};
use kiln_ir::Weight;

use super::wgsl::WgslSource;

/// The number of rows in a strip, and so in a GEMV's workgroup. It must be a power of two, and at
/// least 16 so that one byte of each row fills a vector. The smallest such value gives a small
/// matrix the most workgroups.
pub const LANES: usize = 16;

#[derive(Clone)]
pub struct GpuMatrix {
    pub weight: Weight,
    pub encoding: Encoding,
    pub order: RowOrder,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum RowOrder {
    Natural,
    /// The order for NeoX-style RoPE. In each `head`, rows `2i, 2i + 1, pairs + 2i, pairs + 2i +
    /// 1` make quad `i`, so that one thread has both values of each pair. `pairs` is even.
    Halves {
        head: usize,
        pairs: usize,
    },
}

/// The part of a weight that one buffer holds: the same range of strips from each of a range of
/// matrices.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WeightShard {
    pub matrices: Range<usize>,
    pub strips: Range<usize>,
}

/// The form in which a kernel takes its weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Decoding {
    /// A quad at a time, with levels as floats.
    Floats,
    /// A quad at a time, with levels as bytes for packed dot products.
    Int8,
    /// One row at a time, through shaders/prefetch.wgsl.
    OneRow,
}

impl Decoding {
    /// The type as which the weights' buffer is bound.
    pub fn element(self) -> &'static str {
        match self {
            Self::Floats | Self::Int8 => "vec4u",
            Self::OneRow => "u32",
        }
    }
}

impl RowOrder {
    /// Rows change places only within runs of this many.
    fn run(self) -> usize {
        match self {
            Self::Natural => 1,
            Self::Halves { head, .. } => head,
        }
    }

    /// Returns the row that is stored at index `place`. This must agree with `columns` in
    /// shaders/branch.wgsl.
    fn row(self, place: usize) -> usize {
        match self {
            Self::Halves { head, pairs } if place % head < 2 * pairs => {
                let at = place % head;
                place - at + at / 4 * 2 + at % 2 + at / 2 % 2 * pairs
            }
            _ => place,
        }
    }
}

impl WeightShard {
    /// The matrix that strip `index` is of, and its first row there.
    fn locate(&self, index: usize) -> (usize, usize) {
        let (matrix, strip) = (index / self.strips.len(), index % self.strips.len());
        (
            self.matrices.start + matrix,
            (self.strips.start + strip) * LANES,
        )
    }

    pub fn strip_count(&self) -> usize {
        self.matrices.len() * self.strips.len()
    }
}

impl GpuMatrix {
    pub fn new(weight: &Weight, order: RowOrder) -> Result<Self> {
        let is_whole = |format: &&Format| weight.cols.is_multiple_of(format.block_len);
        let format = Format::from_name(&weight.format)
            .filter(is_whole)
            .ok_or_else(|| {
                let (tensor, format) = (quoted(&weight.tensor), quoted(&weight.format));
                Error::Corrupt(format!(
                    "the tensor {tensor} cannot have the format {format}"
                ))
            })?;
        Ok(Self {
            weight: weight.clone(),
            encoding: format.encoding,
            order,
        })
    }

    pub fn blocks(&self) -> usize {
        self.weight.cols.div_ceil(BLOCK)
    }

    /// The number of strips in one matrix of the stack.
    pub fn strips(&self) -> usize {
        self.weight.rows.div_ceil(LANES)
    }

    pub fn strip_bytes(&self) -> usize {
        let (encoding, lanes) = (self.encoding, LANES);
        Layout { encoding, lanes }.strip_bytes(self.blocks() * BLOCK)
    }

    /// The codebook that each of the weight's buffers holds before the strips. Most formats have
    /// none.
    pub fn codebook(&self) -> &'static [u8] {
        match self.encoding {
            Encoding::Coded(Scheme {
                codebook: Some(codebook),
                ..
            }) => bytemuck::cast_slice(codebook.points.entries()),
            _ => &[],
        }
    }

    pub fn strips_within(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.codebook().len()) / self.strip_bytes()
    }

    /// Cuts the weight into even shards of at most `max` strips, between matrices if a whole one
    /// fits.
    pub fn shards(&self, max: usize) -> Vec<WeightShard> {
        let cut = |len: usize, max: usize| {
            let size = len.div_ceil(len.div_ceil(max.max(1)));
            (0..len).step_by(size).map(move |at| at..len.min(at + size))
        };
        let shards = cut(self.weight.stack, max / self.strips()).flat_map(|matrices| {
            cut(self.strips(), max).map(move |strips| WeightShard {
                matrices: matrices.clone(),
                strips,
            })
        });
        shards.collect()
    }

    /// The rows of the stack that some strips of one of a shard's matrices are made from.
    pub fn rows_of(&self, shard: &WeightShard, strips: Range<usize>) -> RangeInclusive<usize> {
        let ((matrix, first), (_, last)) =
            (shard.locate(strips.start), shard.locate(strips.end - 1));
        let (rows, run) = (self.weight.rows, self.order.run());
        let end = (last + LANES).next_multiple_of(run).min(rows);
        matrix * rows + first / run * run..=matrix * rows + end - 1
    }

    /// Repacks strip `index` of `shard` into `out`, which is zeroed.
    pub fn pack(&self, stored: Stored, shard: &WeightShard, index: usize, out: &mut [u8]) {
        let (matrix, first) = shard.locate(index);
        let places = first..self.weight.rows.min(first + LANES);
        let rows = places.map(|place| stored.row(matrix, self.order.row(place)));
        let layout = |encoding| Layout {
            encoding,
            lanes: LANES,
        };
        if let Encoding::Coded(_) = self.encoding {
            return layout(self.encoding).pack_strip(stored.format, rows, out);
        }
        // A word holds two 16-bit floats of one row, so that a vector is again four rows.
        let rows: Vec<_> = (rows.map(|row| row.floats(stored.format, self.weight.cols))).collect();
        layout(quant::F32.encoding).pack_strip(&quant::F32, rows.iter().map(|row| &**row), out);
        for (lane, row) in rows.iter().enumerate() {
            let (words, odd) = row.as_chunks::<4>();
            if !odd.is_empty() {
                out[4 * (words.len() * LANES + lane)..][..odd.len()].copy_from_slice(odd);
            }
        }
    }

    /// Whether [`Self::take`] can convert these strips. It cannot for floats or reordered rows,
    /// whose layout on the GPU is different.
    pub fn can_take(&self, packed: &Strips) -> bool {
        matches!(self.encoding, Encoding::Coded(_))
            && self.order == RowOrder::Natural
            && packed.layout.encoding == self.encoding
            && packed.layout.lanes.is_power_of_two()
    }

    /// Like [`Self::pack`], but from strips that are already packed with another number of lanes,
    /// so that it only has to move runs of bytes.
    pub fn take(&self, packed: Strips, shard: &WeightShard, index: usize, out: &mut [u8]) {
        let Encoding::Coded(scheme) = self.encoding else {
            unreachable!("`can_take` asks for codes")
        };
        let (matrix, first) = shard.locate(index);
        let (lanes, strip_bytes) = (
            packed.layout.lanes,
            packed.layout.strip_bytes(self.weight.cols),
        );
        let (run, strips) = (lanes.min(LANES), self.weight.rows.div_ceil(lanes));
        let block = [
            (1, scheme.group_bytes()),
            (4, scheme.block_bytes() - scheme.group_bytes()),
        ];
        for row in (first..self.weight.rows.min(first + LANES)).step_by(run) {
            let strip =
                &packed.bytes[(matrix * strips + row / lanes) * strip_bytes..][..strip_bytes];
            // This offset counts the bytes of a single row.
            let mut at = 0;
            let mut copy = |(item, bytes): (usize, usize)| {
                for start in (at..at + bytes).step_by(item) {
                    let from = &strip[start * lanes + row % lanes * item..][..run * item];
                    out[start * LANES + row % LANES * item..][..run * item].copy_from_slice(from);
                }
                at += bytes;
            };
            for _ in 0..self.weight.cols / scheme.super_block_len {
                copy((2, scheme.header_bytes()));
                (0..scheme.super_block_len / BLOCK)
                    .for_each(|_| block.into_iter().for_each(&mut copy));
            }
        }
    }

    /// The number of columns that share their scales.
    pub fn group(&self) -> usize {
        match self.encoding {
            Encoding::Float(_) => BLOCK,
            Encoding::Coded(scheme) => scheme.group,
        }
    }

    /// Whether the weights can be rounded to f16. F32 would lose its precision, and BF16 its range.
    pub fn fits_f16(&self) -> bool {
        !matches!(self.encoding, Encoding::Float(Float::F32 | Float::BF16))
    }

    /// Whether a word of codes can go straight into a packed dot product.
    pub fn fits_int8(&self) -> bool {
        matches!(self.encoding, Encoding::Coded(scheme)
            if level_step(&scheme).is_some() && (scheme.bits < 8 || !scheme.has_min()))
    }

    /// Instantiates shaders/weights.wgsl for this matrix, which is bound as `buffer`.
    pub fn decoder(&self, buffer: &str, decoding: Decoding) -> WgslSource {
        let mut source = WgslSource::default();
        source.flag("ONE_ROW", decoding == Decoding::OneRow);
        match self.encoding {
            Encoding::Coded(mut scheme) => {
                // `levels` in the template subtracts 128 from the codes too, to make them signed.
                if decoding == Decoding::Int8 && scheme.bits == 8 {
                    scheme.zero -= 128;
                }
                describe(&scheme, self.weight.cols, &mut source);
            }
            Encoding::Float(float) => {
                (source.flag("CODED", false).flag("TABLE", false))
                    .flag("F16", float == Float::F16)
                    .flag("BF16", float == Float::BF16)
                    .flag("E4M3", float == Float::E4M3)
                    .int("SUPER_BLOCKS", self.blocks())
                    .int("SUB_BLOCKS", 1)
                    .int("SUPER_BLOCK_BYTES", BLOCK * float.bytes())
                    .int("HEADER_BYTES", 0)
                    .int("BLOCK_BYTES", BLOCK * float.bytes())
                    .int("GROUP_BYTES", 0);
            }
        }
        let first = self.codebook().len() / size_of::<[u32; 4]>();
        let word = |first| match decoding {
            Decoding::OneRow => format!("{buffer}[{}u + at]", 4 * first),
            _ => format!("{buffer}[{first}u + at / 4u][at % 4u]"),
        };
        if decoding != Decoding::OneRow {
            source.code(format!(
                "fn load(at: u32) -> vec4u {{ return {buffer}[{first}u + at]; }}"
            ));
        }
        source.code(format!(
            "fn load_word(at: u32) -> u32 {{ return {}; }}",
            word(first)
        ));
        if first > 0 {
            source.code(format!(
                "fn entry(at: u32) -> u32 {{ return {}; }}",
                word(0)
            ));
            source.include(kiln_shaders::CODEBOOK);
        }
        source.include(kiln_shaders::WEIGHTS);
        source
    }
}

/// Returns the factor that turns a code into its level, or `None` if that needs a table lookup. A
/// table of two levels whose first is 0 needs none.
fn level_step(scheme: &Scheme) -> Option<usize> {
    match scheme.table {
        None => Some(1),
        Some([0, step @ ..128, ..]) if scheme.bits == 1 && scheme.codebook.is_none() => {
            Some(step.into())
        }
        Some(_) => None,
    }
}

fn describe(scheme: &Scheme, cols: usize, source: &mut WgslSource) {
    let (low, high) = scheme.planes();
    // There is no wildcard arm, so that a new kind of scale cannot be mistaken for an integer.
    let (nibbles, e8m0, e4m3) = match scheme.group_scale {
        GroupScale::None | GroupScale::Int | GroupScale::IntAndMin => (false, false, false),
        GroupScale::Nibbles => (true, false, false),
        GroupScale::E8M0 => (false, true, false),
        GroupScale::E4M3 => (false, false, true),
    };
    source
        .flag("CODED", true)
        .flag("TABLE", level_step(scheme).is_none())
        .int("LEVEL_STEP", level_step(scheme).unwrap_or(1))
        .flag("CODEBOOK", scheme.codebook.is_some())
        .flag("TWO_PLANES", high > 0)
        .flag("SUPER_BLOCK_SCALE", scheme.header_bytes() > 0)
        .flag("MIN", scheme.has_min())
        .flag("GROUP_SCALE", scheme.group_bytes() > 0)
        .flag("NIBBLES", nibbles)
        .flag("E8M0", e8m0)
        .flag("E4M3", e4m3)
        .int("SUPER_BLOCKS", cols / scheme.super_block_len)
        .int("SUB_BLOCKS", scheme.super_block_len / BLOCK)
        .int("SUPER_BLOCK_BYTES", scheme.super_block_bytes())
        .int("HEADER_BYTES", scheme.header_bytes())
        .int("BLOCK_BYTES", scheme.block_bytes())
        .int("GROUP_BYTES", scheme.group_bytes())
        .int("GROUP", scheme.group)
        .int("LOW_BITS", low)
        .int("HIGH_BITS", high)
        .float("ZERO", scheme.zero.into());
    if let Some(codebook) = &scheme.codebook {
        describe_codebook(codebook, source);
    }
    if let (Some(table), None) = (scheme.table, level_step(scheme)) {
        let word = |bytes: &[u8; 4]| format!("{:#010x}u", u32::from_le_bytes(*bytes));
        let words: Vec<_> = table.as_chunks().0.iter().map(word).collect();
        source.code(format!("const TABLE_BYTES = vec4u({});", words.join(", ")));
    }
}

fn describe_codebook(codebook: &Codebook, source: &mut WgslSource) {
    source
        .flag("EVEN_SIGNS", codebook.signs == Signs::Even)
        .flag("SHARED_SIGNS", codebook.sign_words() == 0)
        .int("SIGN_WORDS", codebook.sign_words())
        .int("INDEX_WORDS", codebook.index_words())
        .int("INDEX_HIGH_BITS", codebook.high_bits())
        .int("SPARE_BITS", codebook.spare_bits())
        .int("SIGNS_AT", codebook.signs_at())
        .int("SIGN_BITS", codebook.scales_at() - codebook.signs_at())
        .int("SCALES_AT", codebook.scales_at())
        .int("SCALE_BITS", codebook.scale_bits)
        .float("DIVISOR", codebook.divisor.into());
}
