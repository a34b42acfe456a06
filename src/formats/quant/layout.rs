//! The layout that kernels read, and the lossless repacking into it.
//!
//! A matrix is cut into *strips* of `lanes` rows, one strip after another. Within a strip every
//! item is stored for all the rows at once, so a SIMD lane (or a component of a GPU thread's
//! vector) owns a row, and a strip is one sequential stream. With `[T]` for `lanes` values of `T`:
//!
//! ```text
//! float strip = one [float] a column, padded with zeros to a multiple of FLOAT_STEP columns
//! coded strip = one super-block for every `scheme.super_block_len` columns
//! super-block = [f16] scale, [f16] min (those that the scheme has), then a block every 32 columns
//! block       = a [u8] for each byte of each group, then `bits` times [u32]
//! ```
//!
//! The 32 codes of a block are eight *quads*: words of four neighbouring codes, one to a byte. The
//! codes' bits are split into planes, widest and lowest first: 5 bits are planes of 4 and 1, 6 are
//! 4 and 2, 3 are 2 and 1. A plane of width `w` is `w` words that each hold `8 / w` quads, the
//! first in the lowest bits of each byte. So a quad is `(word >> w * n) & mask`, with no shuffle.
//!
//! A scheme with a codebook has blocks of its own: see `codebook`.

use super::row::Lane;
use super::{BLOCK, BlockFormat, Encoding, Format, Row, Scheme, SuperBlock, SuperBlockScale};

/// Float strips have a multiple of this many columns.
pub const FLOAT_STEP: usize = 8;

/// Writes one row of the file into lane `lane` of a strip of `lanes`.
pub(super) type PackRow = fn(row: &[u8], lane: usize, lanes: usize, strip: &mut [u8]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub encoding: Encoding,
    /// The number of rows in a strip.
    pub lanes: usize,
}

/// How a tensor is cut into strips. All its rows count as one matrix, whose last strip is padded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Striping {
    pub lanes: usize,
    pub cols: usize,
}

impl Striping {
    const MAX_LANES: usize = 256;

    pub fn layout(self, format: &Format) -> Layout {
        let (encoding, lanes) = (format.encoding, self.lanes);
        Layout { encoding, lanes }
    }

    pub fn strip_bytes(self, format: &Format) -> usize {
        self.layout(format).strip_bytes(self.cols)
    }

    /// Returns the size of a tensor of `elements` weights in strips, or `None` if this striping
    /// does not fit it.
    pub fn bytes(self, format: &Format, elements: usize) -> Option<usize> {
        let suits = (1..=Self::MAX_LANES).contains(&self.lanes)
            && (1..=elements).contains(&self.cols)
            && self.cols.is_multiple_of(format.block_len)
            && elements.is_multiple_of(self.cols);
        suits.then(|| (elements / self.cols).div_ceil(self.lanes) * self.strip_bytes(format))
    }
}

impl Scheme {
    /// The width of the low plane and of the high one, which may be 0.
    pub const fn planes(&self) -> (usize, usize) {
        let low = 1 << self.bits.ilog2();
        (low, self.bits - low)
    }

    /// The bytes of a super-block's f16 numbers, for one row.
    pub const fn header_bytes(&self) -> usize {
        match self.super_block_scale {
            SuperBlockScale::None => 0,
            SuperBlockScale::Scale => 2,
            SuperBlockScale::ScaleAndMin => 4,
        }
    }

    /// The bytes of a block's group scales or extras, for one row.
    pub const fn group_bytes(&self) -> usize {
        match &self.codebook {
            Some(codebook) => codebook.extra_bytes(self.group),
            None => BLOCK / self.group * self.group_scale.bytes(),
        }
    }

    /// The bytes of a block, for one row.
    pub const fn block_bytes(&self) -> usize {
        let words = match &self.codebook {
            Some(codebook) => codebook.sign_words() + codebook.index_words(),
            None => self.bits,
        };
        self.group_bytes() + 4 * words
    }

    /// The bytes of a super-block, for one row.
    pub const fn super_block_bytes(&self) -> usize {
        self.header_bytes() + self.super_block_len / BLOCK * self.block_bytes()
    }
}

impl Layout {
    /// Returns one row of the strips in `bytes`.
    pub fn row<'a>(&self, bytes: &'a [u8], cols: usize, row: usize) -> Row<'a> {
        let (lanes, size) = (self.lanes, self.strip_bytes(cols));
        Row::Lane(Lane {
            strip: &bytes[row / lanes * size..][..size],
            lane: row % lanes,
            lanes,
        })
    }

    pub fn strip_bytes(&self, cols: usize) -> usize {
        self.lanes
            * match self.encoding {
                Encoding::Float(float) => cols.next_multiple_of(FLOAT_STEP) * float.bytes(),
                Encoding::Coded(scheme) => {
                    cols / scheme.super_block_len * scheme.super_block_bytes()
                }
            }
    }

    /// Repacks up to `lanes` rows into `strip`, which must be zeroed. Zero bytes mean
    /// weights of zero, so lanes without a row need no special care in a kernel.
    pub fn pack_strip<'a>(
        &self,
        format: &Format,
        rows: impl IntoIterator<Item = impl Into<Row<'a>>>,
        strip: &mut [u8],
    ) {
        assert_eq!(format.encoding, self.encoding);
        for (lane, row) in (0..self.lanes).zip(rows) {
            match row.into() {
                Row::Blocks(row) => (format.pack)(row, lane, self.lanes, strip),
                Row::Lane(row) => row.copy(&self.encoding, lane, self.lanes, strip),
            }
        }
    }
}

/// Writes one lane's items into a strip, front to back.
struct LaneWriter<'a> {
    strip: &'a mut [u8],
    lane: usize,
    lanes: usize,
    at: usize,
}

impl<'a> LaneWriter<'a> {
    fn new(strip: &'a mut [u8], lane: usize, lanes: usize) -> Self {
        Self {
            strip,
            lane,
            lanes,
            at: 0,
        }
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, item: [u8; N]) {
        self.strip[self.at + self.lane * N..][..N].copy_from_slice(&item);
        self.at += self.lanes * N;
    }

    /// Writes `width` bits of each code, from bit `shift` up.
    #[inline(always)]
    fn plane(&mut self, codes: &[u8; BLOCK], width: usize, shift: usize) {
        let mask = (0xff >> (8 - width)) * 0x0101_0101;
        for quads in codes.as_chunks().0.chunks_exact(8 / width) {
            let field = |(n, quad): (usize, &[u8; 4])| {
                ((u32::from_le_bytes(*quad) >> shift) & mask) << (n * width)
            };
            let word: u32 = quads.iter().enumerate().map(field).sum();
            self.put(word.to_le_bytes());
        }
    }
}

pub(super) fn pack_integers<const N: usize>(
    row: &[u8],
    lane: usize,
    lanes: usize,
    strip: &mut [u8],
) {
    let mut out = LaneWriter::new(strip, lane, lanes);
    (row.as_chunks::<N>().0.iter()).for_each(|x| out.put(super::integer(*x).to_le_bytes()));
}

pub(super) fn pack_floats<const N: usize>(row: &[u8], lane: usize, lanes: usize, strip: &mut [u8]) {
    let mut out = LaneWriter::new(strip, lane, lanes);
    row.as_chunks::<N>().0.iter().for_each(|x| out.put(*x));
}

pub(super) fn pack_blocks<F: BlockFormat>(row: &[u8], lane: usize, lanes: usize, strip: &mut [u8]) {
    let scheme = F::SCHEME;
    let (low, high) = scheme.planes();
    let groups = BLOCK / scheme.group;
    let mut out = LaneWriter::new(strip, lane, lanes);
    let mut super_block = SuperBlock::EMPTY;
    for bytes in row.chunks_exact(F::BYTES) {
        F::unpack(bytes, &mut super_block);
        for number in &[super_block.scale, super_block.min][..scheme.header_bytes() / 2] {
            out.put(number.to_le_bytes());
        }
        for (block, codes) in super_block.codes[..scheme.super_block_len]
            .as_chunks()
            .0
            .iter()
            .enumerate()
        {
            if let Some(codebook) = &scheme.codebook {
                let (extras, signs, indices) = codebook.pack(&super_block, block, scheme.group);
                extras.to_le_bytes()[..scheme.group_bytes()]
                    .iter()
                    .for_each(|&byte| out.put([byte]));
                let words = [signs]
                    .into_iter()
                    .take(codebook.sign_words())
                    .chain(indices.into_iter().take(codebook.index_words()));
                words.for_each(|word| out.put(word.to_le_bytes()));
                continue;
            }
            for group in block * groups..(block + 1) * groups {
                for bytes in &super_block.groups[..scheme.group_scale.bytes()] {
                    out.put([bytes[group]]);
                }
            }
            out.plane(codes, low, 0);
            if high > 0 {
                out.plane(codes, high, low);
            }
        }
    }
}
