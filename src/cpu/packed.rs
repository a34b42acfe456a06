//! The weights of every matrix product, as strips.
//!
//! A packed plan has them in its mapping. Other weights are repacked at load, into one region in
//! the order of their use; or, if there is no memory for that, a strip at a time just before each
//! use. The graphs on one device share what any of them has repacked.

use std::collections::HashMap;
use std::sync::Arc;

use kiln_backend::{Program, Resident, Stored, Strips, WeightCache, Weights};
use kiln_base::system::free_memory;
use kiln_formats::quant::{Encoding, Float, Layout, Row};
use kiln_ir::{Op, Value, Weight};

use super::int16;
use super::memory::Region;
use super::options::CpuOptions;
use super::pool::ThreadPool;

/// A repacked copy has to leave this much memory for activations and the first pages of the KV
/// cache.
const HEADROOM: usize = 128 << 20;
/// The file's pages are given back after this many bytes have been copied.
const PIECE_BYTES: usize = 32 << 20;

/// A matrix's place in a region of repacked weights.
pub struct PackedCopy {
    region: Arc<Region>,
    start: usize,
}

/// One device has one width of strip, so a weight's form there is only whether it is int16.
pub type PackedCache = WeightCache<bool, PackedCopy>;

pub struct Packed {
    weights: Weights,
    matrices: HashMap<Value, PackedMatrix>,
}

/// A stack of matrices, each padded to whole strips.
#[derive(Clone)]
pub struct PackedMatrix {
    pub layout: Layout,
    /// Whether its strips are those of [`int16`], in place of the layout's.
    pub is_int16: bool,
    strip_bytes: usize,
    weight: Weight,
    /// The strips in one matrix of the stack.
    strips: usize,
    /// The repacked copy. It is `None` if the file already has these strips, or if there was no
    /// memory for a copy.
    resident: Option<Arc<Resident<PackedCopy>>>,
}

/// Where a matrix's strips come from.
pub struct StripSource<'a> {
    matrix: &'a PackedMatrix,
    from: StripOrigin<'a>,
}

enum StripOrigin<'a> {
    Copy(&'a [u8]),
    Mapping(&'a [u8]),
    Rows(Stored<'a>),
}

impl Packed {
    pub fn new(
        program: &Program,
        weights: &Weights,
        options: CpuOptions,
        cache: &PackedCache,
        pool: &mut ThreadPool,
    ) -> Self {
        let (graph, nodes) = (&program.graph, program.nodes().map(|(_, node)| node));
        let lanes = options.tier.strip_rows();
        let products = nodes.filter(|node| matches!(node.op, Op::MatMul(_)));
        let (mut matrices, mut order, mut end) = (HashMap::new(), Vec::new(), 0usize);
        for &value in products.flat_map(|node| &node.operands) {
            if let (Op::Weight(weight), false) = (graph.op_of(value), matrices.contains_key(&value))
            {
                let stored = weights.matrix(weight);
                let encoding = stored.format.encoding;
                let layout = Layout { encoding, lanes };
                let is_int16 = options.allows_int16
                    && options.tier.has_int16_dot()
                    && matches!(encoding, Encoding::Float(Float::F16 | Float::BF16))
                    && weight.cols >= int16::RUN
                    && stored.strips(lanes).is_none();
                let matrix = PackedMatrix {
                    layout,
                    is_int16,
                    strip_bytes: match is_int16 {
                        true => int16::strip_bytes(weight.cols, lanes),
                        false => layout.strip_bytes(weight.cols),
                    },
                    weight: weight.clone(),
                    strips: weight.rows.div_ceil(lanes),
                    resident: cache.get(weights, weight, is_int16),
                };
                if matrix.resident.is_none() && stored.strips(lanes).is_none() {
                    let start = end.next_multiple_of(64);
                    end = start + weight.stack * matrix.bytes();
                    order.push((value, start));
                }
                matrices.insert(value, matrix);
            }
        }
        // With overcommit, the system would grant too large a region, and then kill the process as
        // it fills it.
        let fits = options.may_copy && free_memory().is_none_or(|free| end + HEADROOM <= free);
        let region = fits.then(|| Region::new(end, "weights").ok()).flatten();
        if let Some(region) = region.map(Arc::new) {
            for (value, start) in order {
                let matrix = matrices
                    .get_mut(&value)
                    .expect("it was listed with its matrix");
                matrix.copy(weights, &region, start, pool);
                let copy = PackedCopy {
                    region: region.clone(),
                    start,
                };
                let bytes = matrix.weight.stack * matrix.bytes();
                matrix.resident =
                    Some(cache.insert(weights, &matrix.weight, matrix.is_int16, copy, bytes));
            }
        }
        Self {
            weights: weights.clone(),
            matrices,
        }
    }

    /// Returns `None` unless a matmul reads this weight.
    pub fn matrix(&self, weight: Value) -> Option<&PackedMatrix> {
        self.matrices.get(&weight)
    }

    pub fn source<'a>(&'a self, matrix: &'a PackedMatrix) -> StripSource<'a> {
        let from = match matrix.resident.as_deref() {
            Some(Resident { copy, .. }) => StripOrigin::Copy(&copy.region.get()[copy.start..]),
            None => {
                let stored = self.weights.matrix(&matrix.weight);
                let strips = stored.strips(matrix.layout.lanes);
                strips.map_or(StripOrigin::Rows(stored), StripOrigin::Mapping)
            }
        };
        StripSource { matrix, from }
    }

    pub fn strips(&self, weight: &Weight) -> Option<Strips<'_>> {
        let matrix = self
            .matrices
            .values()
            .find(|it| it.weight == *weight && !it.is_int16)?;
        let bytes = match self.source(matrix).from {
            StripOrigin::Copy(bytes) => bytes,
            StripOrigin::Mapping(bytes) if matrix.weight.view.is_none() => bytes,
            _ => return None,
        };
        let layout = matrix.layout;
        Some(Strips { layout, bytes })
    }

    /// Whether some weights are repacked for every use.
    pub fn is_repacking(&self) -> bool {
        (self.matrices.values())
            .any(|matrix| matches!(self.source(matrix).from, StripOrigin::Rows(_)))
    }

    /// Returns a row of an embedding table. A table that a matmul also reads is read from the
    /// repacked copy, so that the file's pages need not be loaded again.
    pub fn row<'a>(&'a self, value: Value, table: &'a Weight, row: usize) -> Row<'a> {
        match self.matrix(value).map(|matrix| self.source(matrix)) {
            Some(StripSource {
                matrix,
                from: StripOrigin::Copy(bytes),
            }) if !matrix.is_int16 => matrix.layout.row(bytes, table.cols, row),
            _ => self.weights.matrix(table).row(0, row),
        }
    }
}

impl PackedMatrix {
    /// The size of one matrix of the stack.
    pub fn bytes(&self) -> usize {
        self.strips * self.strip_bytes
    }

    fn pack(&self, stored: &Stored, index: usize, strip: usize, zeroed: &mut [u8]) {
        let rows = (strip * self.layout.lanes..self.weight.rows).map(|row| stored.row(index, row));
        let shape = [self.weight.cols, self.layout.lanes];
        match self.is_int16 {
            true => int16::pack_strip(stored.format, rows, shape, zeroed),
            false => self.layout.pack_strip(stored.format, rows, zeroed),
        }
    }

    fn copy(&self, weights: &Weights, to: &Region, start: usize, pool: &mut ThreadPool) {
        let (stored, to, bytes) = (weights.matrix(&self.weight), to.shared(), self.strip_bytes);
        let (count, piece) = (self.weight.stack * self.strips, PIECE_BYTES.div_ceil(bytes));
        for first in (0..count).step_by(piece) {
            pool.run(piece.min(count - first), &|item, _| {
                let strip = first + item;
                // SAFETY: each item has its own strip.
                let out = unsafe { to.part(start + strip * bytes, bytes) };
                self.pack(&stored, strip / self.strips, strip % self.strips, out);
            });
            weights.release(&self.weight);
        }
    }
}

impl StripSource<'_> {
    /// The bytes in which [`Self::strip`] repacks a strip, if it has to.
    pub fn room(&self) -> usize {
        match self.from {
            StripOrigin::Rows(_) => self.matrix.strip_bytes,
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn strip<'a>(
        &'a self,
        index_in_stack: usize,
        strip: usize,
        room: &'a mut [u8],
    ) -> &'a [u8] {
        let (matrix, size) = (self.matrix, self.matrix.strip_bytes);
        match &self.from {
            StripOrigin::Copy(bytes) => {
                &bytes[(index_in_stack * matrix.strips + strip) * size..][..size]
            }
            StripOrigin::Mapping(bytes) => {
                let lanes = matrix.layout.lanes;
                let row = matrix.weight.source_row(index_in_stack, strip * lanes);
                &bytes[row / lanes * size..][..size]
            }
            StripOrigin::Rows(stored) => {
                room.fill(0);
                matrix.pack(stored, index_in_stack, strip, room);
                room
            }
        }
    }
}
