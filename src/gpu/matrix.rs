//! How a weight lies on the device: its strips, the order of its rows, and its shards.

use std::ops::Range;

use kiln_backend::{Stored, Strips};
use kiln_base::{Error, Result, quoted};
use kiln_formats::quant::{
    self, BLOCK, Codebook, Encoding, Float, Format, GroupScale, Layout, Scheme, Signs,
};
use kiln_ir::Weight;

use super::wgsl::Source;

/// The rows in a strip, and so of a GEMV's workgroup: a power of two, from 16. That is the fewest
/// for which a byte of each row fills a vector, and it gives a small matrix the most workgroups.
pub const LANES: usize = 16;

#[derive(Clone)]
pub struct Matrix {
    pub weight: Weight,
    pub encoding: Encoding,
    pub order: RowOrder,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum RowOrder {
    Natural,
    /// In each `head`, rows `2i, 2i + 1, pairs + 2i, pairs + 2i + 1` make quad `i`, so that one
    /// thread has both numbers of RoPE's pairs. `pairs` is even.
    Halves {
        head: usize,
        pairs: usize,
    },
}

/// What one buffer holds: the same strips of each of some matrices of a stack.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shard {
    pub matrices: Range<usize>,
    pub strips: Range<usize>,
}

impl RowOrder {
    /// The row that is stored in place `place`. `columns` in shaders/piece.wgsl is the same.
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

impl Shard {
    pub fn strip_count(&self) -> usize {
        self.matrices.len() * self.strips.len()
    }
}

impl Matrix {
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

    /// In one matrix of the stack.
    pub fn strips(&self) -> usize {
        self.weight.rows.div_ceil(LANES)
    }

    pub fn strip_bytes(&self) -> usize {
        let (encoding, lanes) = (self.encoding, LANES);
        Layout { encoding, lanes }.strip_bytes(self.blocks() * BLOCK)
    }

    /// What each of its buffers holds before the strips.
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

    /// Cuts it into even shards of at most `most` strips, between matrices if a whole one fits.
    pub fn shards(&self, most: usize) -> Vec<Shard> {
        let cut = |len: usize, most: usize| {
            let size = len.div_ceil(len.div_ceil(most.max(1)));
            (0..len).step_by(size).map(move |at| at..len.min(at + size))
        };
        let shards = cut(self.weight.stack, most / self.strips()).flat_map(|matrices| {
            cut(self.strips(), most).map(move |strips| Shard {
                matrices: matrices.clone(),
                strips,
            })
        });
        shards.collect()
    }

    /// Repacks strip `index` of `shard` into `out`, which is zeroed.
    pub fn pack(&self, stored: Stored, shard: &Shard, index: usize, out: &mut [u8]) {
        let matrix = shard.matrices.start + index / shard.strips.len();
        let first = (shard.strips.start + index % shard.strips.len()) * LANES;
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

    /// Whether [`Self::take`] can convert these. Floats and reordered rows lie differently here.
    pub fn can_take(&self, packed: &Strips) -> bool {
        matches!(self.encoding, Encoding::Coded(_))
            && self.order == RowOrder::Natural
            && packed.layout.encoding == self.encoding
            && packed.layout.lanes.is_power_of_two()
    }

    /// [`Self::pack`] from strips of another number of lanes, which only moves runs of bytes.
    pub fn take(&self, packed: Strips, shard: &Shard, index: usize, out: &mut [u8]) {
        let Encoding::Coded(scheme) = self.encoding else {
            unreachable!("`can_take` asks for codes")
        };
        let matrix = shard.matrices.start + index / shard.strips.len();
        let first = (shard.strips.start + index % shard.strips.len()) * LANES;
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
            // In bytes of one row.
            let mut at = 0;
            let mut copy = |(item, bytes): (usize, usize)| {
                for start in (at..at + bytes).step_by(item) {
                    let from = &strip[start * lanes + row % lanes * item..][..run * item];
                    out[start * LANES + row % LANES * item..][..run * item].copy_from_slice(from);
                }
                at += bytes;
            };
            for _ in 0..self.weight.cols / scheme.span {
                copy((2, scheme.header_bytes()));
                (0..scheme.span / BLOCK).for_each(|_| block.into_iter().for_each(&mut copy));
            }
        }
    }

    /// The columns that share their scales.
    pub fn group(&self) -> usize {
        match self.encoding {
            Encoding::Float(_) => BLOCK,
            Encoding::Coded(scheme) => scheme.group,
        }
    }

    /// F32 would lose its precision, and BF16 its range.
    pub fn fits_f16(&self) -> bool {
        !matches!(self.encoding, Encoding::Float(Float::F32 | Float::BF16))
    }

    /// Whether a word of codes can go straight into a packed dot product.
    pub fn fits_int8(&self) -> bool {
        matches!(self.encoding, Encoding::Coded(scheme)
            if level_step(&scheme).is_some() && (scheme.bits < 8 || !scheme.has_min()))
    }

    /// shaders/weights.wgsl for this matrix, which is bound as `buffer`.
    pub fn decoder(&self, buffer: &str, is_bytes: bool) -> Source {
        let mut source = Source::default();
        match self.encoding {
            Encoding::Coded(mut scheme) => {
                // See `levels` in the template.
                if is_bytes && scheme.bits == 8 {
                    scheme.zero -= 128;
                }
                describe(&scheme, self.weight.cols, &mut source);
            }
            Encoding::Float(float) => {
                (source.flag("CODED", false).flag("TABLE", false))
                    .flag("F16", float == Float::F16)
                    .flag("BF16", float == Float::BF16)
                    .int("SPANS", self.blocks())
                    .int("SPAN_BLOCKS", 1)
                    .int("SPAN_BYTES", BLOCK * float.bytes())
                    .int("HEADER_BYTES", 0)
                    .int("BLOCK_BYTES", BLOCK * float.bytes())
                    .int("GROUP_BYTES", 0);
            }
        }
        let first = self.codebook().len() / size_of::<[u32; 4]>();
        let offset = if first > 0 {
            format!("{first}u + ")
        } else {
            String::new()
        };
        source.code(format!(
            "fn load(at: u32) -> vec4u {{ return {buffer}[{offset}at]; }}"
        ));
        if first > 0 {
            source.code(format!(
                "fn entry(at: u32) -> u32 {{ return {buffer}[at / 4u][at % 4u]; }}"
            ));
            source.include(kiln_shaders::CODEBOOK);
        }
        source.include(kiln_shaders::WEIGHTS);
        source
    }
}

/// What takes a code to its level, unless that needs a table. A table of two levels from 0 does not.
fn level_step(scheme: &Scheme) -> Option<usize> {
    match scheme.table {
        None => Some(1),
        Some([0, step @ ..128, ..]) if scheme.bits == 1 && scheme.codebook.is_none() => {
            Some(step.into())
        }
        Some(_) => None,
    }
}

fn describe(scheme: &Scheme, cols: usize, source: &mut Source) {
    let (low, high) = scheme.planes();
    // No wildcard, so that a new kind of scale cannot be taken for an integer.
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
        .flag("SPAN_SCALE", scheme.header_bytes() > 0)
        .flag("MIN", scheme.has_min())
        .flag("GROUP_SCALE", scheme.group_bytes() > 0)
        .flag("NIBBLES", nibbles)
        .flag("E8M0", e8m0)
        .flag("E4M3", e4m3)
        .int("SPANS", cols / scheme.span)
        .int("SPAN_BLOCKS", scheme.span / BLOCK)
        .int("SPAN_BYTES", scheme.span_bytes())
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

fn describe_codebook(codebook: &Codebook, source: &mut Source) {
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
