//! The weights of every matrix product, as strips.
//!
//! A packed plan has them in its mapping. Other weights are repacked at load, into one region in
//! the order of their use. What the memory has no room for is [spilled](crate::spill) to disk, or,
//! failing that, repacked a strip at a time just before each use. The graphs on one device share
//! what any of them has repacked.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kiln_backend::{Program, Resident, Stored, Strips, WeightCache, Weights};
use kiln_base::files::Mapping;
use kiln_base::progress::Progress;
use kiln_base::system::free_memory;
use kiln_base::{Cause, Result};
use kiln_formats::quant::{Encoding, Float, Layout, Row};
use kiln_ir::{Graph, Node, Op, Type, Value, Weight};

use super::int16;
use super::memory::{CACHE_LINE, Region, SharedSlice};
use super::numa::{self, ColumnShare};
use super::options::CpuOptions;
use super::pool::ThreadPool;
use super::spill::{Spill, Spilled};

/// A repacked copy has to leave this much memory for activations and the first pages of the KV
/// cache.
const HEADROOM: usize = 128 << 20;
/// The file's pages are given back after this many bytes have been copied.
const PIECE_BYTES: usize = 32 << 20;

/// Where a matrix has been repacked to.
pub enum PackedCopy {
    Memory { region: Arc<Region>, start: usize },
    Disk(Spilled),
}

/// What a device repacks weights with.
pub struct Packer<'a> {
    pub options: CpuOptions,
    pub cache: &'a PackedCache,
    pub pool: &'a mut ThreadPool,
    /// The folder for what does not fit in memory.
    pub spill: Option<&'a Path>,
    pub progress: &'a dyn Progress,
}

/// One device has one width of strip, so a weight's form there is only whether it is int16.
pub type PackedCache = WeightCache<bool, PackedCopy>;

pub struct Packed {
    weights: Weights,
    matrices: HashMap<Value, PackedMatrix>,
    /// The files that any of them are spilled to.
    packs: Vec<Arc<(PathBuf, Mapping)>>,
    /// Whether the strips in a packed plan are more than the memory holds.
    is_mapping_paged: bool,
}

/// A stack of matrices, each padded to whole strips.
#[derive(Clone)]
pub struct PackedMatrix {
    pub layout: Layout,
    /// Whether its strips are those of [`int16`], in place of the layout's.
    pub is_int16: bool,
    pub strip_bytes: usize,
    pub weight: Weight,
    pub share: ColumnShare,
    /// The strips in one matrix of the stack.
    strips: usize,
    /// The repacked copy. It is `None` if the file already has these strips, or if there was no
    /// room for a copy.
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
    pub fn new(program: &Program, weights: &Weights, mut packer: Packer) -> Self {
        let (options, cache) = (packer.options, packer.cache);
        let (graph, nodes) = (&program.graph, program.nodes().map(|(_, node)| node));
        let lanes = options.tier.strip_rows();
        let (mut matrices, mut order, mut mapped) = (HashMap::new(), Vec::new(), 0usize);
        for (value, share) in nodes.flat_map(|node| multiplied(graph, node)) {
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
                    share,
                    strips: weight.rows.div_ceil(lanes),
                    resident: cache.get(weights, weight, is_int16),
                };
                match stored.strips(lanes) {
                    Some(_) => mapped += matrix.stack_bytes(),
                    None => order.extend(matrix.resident.is_none().then_some(value)),
                }
                matrices.insert(value, matrix);
            }
        }
        let mut unpacked = Vec::from_iter(order.iter().map(|value| matrices[value].clone()));
        if options.may_copy {
            packer.copy(weights, &mut unpacked);
        }
        matrices.extend(order.into_iter().zip(unpacked));
        let copies = matrices.values().filter_map(|it| it.resident.as_ref());
        let packs = copies.filter_map(|resident| match &resident.copy {
            PackedCopy::Disk(Spilled { pack, .. }) => Some((&pack.0, pack.clone())),
            PackedCopy::Memory { .. } => None,
        });
        // A streamed table that is only looked up is read now, since its file may be gone later.
        for (_, node) in program.nodes() {
            if let (Op::Weight(table), false) = (&node.op, matrices.contains_key(&node.results[0]))
            {
                weights.matrix(table).row(0, 0);
            }
        }
        Self {
            packs: BTreeMap::from_iter(packs).into_values().collect(),
            is_mapping_paged: mapped > 0 && !has_room_for(mapped),
            weights: weights.clone(),
            matrices,
        }
    }

    /// Fails if another program has written to a pack.
    pub fn check_unchanged(&self) -> Result<()> {
        match self.packs.iter().find(|pack| pack.1.has_changed()) {
            Some(pack) => Err(Cause::FileChanged {
                path: pack.0.clone(),
            }
            .into()),
            None => Ok(()),
        }
    }

    /// The strips of one matrix of a stack, if they may have to be read from disk.
    pub fn paged<'a>(&'a self, matrix: &'a PackedMatrix, index: usize) -> Option<&'a [u8]> {
        let is_spilled = |it: &Arc<Resident<_>>| matches!(it.copy, PackedCopy::Disk(_));
        match self.source(matrix).from {
            StripOrigin::Copy(bytes) if matrix.resident.as_ref().is_some_and(is_spilled) => {
                Some(&bytes[index * matrix.bytes()..][..matrix.bytes()])
            }
            StripOrigin::Mapping(bytes) if self.is_mapping_paged => {
                let strip = |row| matrix.weight.source_row(index, row) / matrix.layout.lanes;
                let strips = strip(0)..strip(matrix.weight.rows - 1) + 1;
                Some(&bytes[strips.start * matrix.strip_bytes..strips.end * matrix.strip_bytes])
            }
            _ => None,
        }
    }

    /// Returns `None` unless a matmul reads this weight.
    pub fn matrix(&self, weight: Value) -> Option<&PackedMatrix> {
        self.matrices.get(&weight)
    }

    pub fn source<'a>(&'a self, matrix: &'a PackedMatrix) -> StripSource<'a> {
        let from = match matrix.resident.as_deref() {
            Some(Resident { copy, .. }) => StripOrigin::Copy(match copy {
                PackedCopy::Memory { region, start } => &region.get()[*start..],
                PackedCopy::Disk(Spilled { pack, start }) => &pack.1[*start..],
            }),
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

    pub fn stack_strips(&self) -> usize {
        self.weight.stack * self.strips
    }

    pub fn stack_bytes(&self) -> usize {
        self.weight.stack * self.bytes()
    }

    fn pack(&self, stored: &Stored, index: usize, strip: usize, zeroed: &mut [u8]) {
        let rows = (strip * self.layout.lanes..self.weight.rows).map(|row| stored.row(index, row));
        let shape = [self.weight.cols, self.layout.lanes];
        match self.is_int16 {
            true => int16::pack_strip(stored.format, rows, shape, zeroed),
            false => self.layout.pack_strip(stored.format, rows, zeroed),
        }
    }

    /// Repacks a strip that is counted through the whole stack.
    pub fn pack_counted(&self, stored: &Stored, strip: usize, zeroed: &mut [u8]) {
        self.pack(stored, strip / self.strips, strip % self.strips, zeroed);
    }

    /// Repacks some strips that are counted in that way.
    pub fn pack_all(
        &self,
        weights: &Weights,
        strips: Range<usize>,
        zeroed: &mut [u8],
        pool: &mut ThreadPool,
    ) {
        let (rows, lanes, to) = (
            self.weight.rows,
            self.layout.lanes,
            SharedSlice::new(zeroed),
        );
        let row_of = |strip: usize, lane: usize| {
            strip / self.strips * rows + (strip % self.strips * lanes + lane).min(rows - 1)
        };
        let needed = row_of(strips.start, 0)..=row_of(strips.end - 1, lanes - 1);
        weights.matrix(&self.weight).with_rows(needed, |stored| {
            pool.run(strips.len(), &|item, _| {
                // SAFETY: each item has its own strip.
                let out = unsafe { to.part(item * self.strip_bytes, self.strip_bytes) };
                self.pack_counted(&stored, strips.start + item, out);
            })
        });
    }
}

/// The weights of a node, if it is a product.
fn multiplied(graph: &Graph, node: &Node) -> Vec<(Value, ColumnShare)> {
    let Op::MatMul(op) = &node.op else {
        return Vec::new();
    };
    let rows = |branch: &kiln_ir::Branch| match graph[branch.weights[0]] {
        Type::Matrix { rows, .. } => rows,
        _ => unreachable!("a weight is a matrix"),
    };
    let (total, mut before, mut weights) = (op.branches.iter().map(rows).sum(), 0, Vec::new());
    for branch in &op.branches {
        weights.extend((branch.weights.iter()).map(|&it| (it, ColumnShare { before, total })));
        before += rows(branch);
    }
    weights
}

/// With overcommit, the system would grant too large a region, and then kill the process as it fills
/// it.
fn has_room_for(bytes: usize) -> bool {
    free_memory().is_none_or(|free| bytes + HEADROOM <= free)
}

impl Packer<'_> {
    /// Gives each matrix a copy, in memory or else on disk. A token reads only a few matrices of a
    /// stack of experts, so stacks are the first to go to disk.
    fn copy(&mut self, weights: &Weights, matrices: &mut [PackedMatrix]) {
        let is_in_file = |it: &PackedMatrix| weights.file_of(&it.weight).is_some();
        let choices: [&dyn Fn(&PackedMatrix) -> bool; 3] = [
            &|_| true,
            &|it| !is_in_file(it) || it.weight.stack == 1,
            &|it| !is_in_file(it),
        ];
        for stays in choices {
            if self.copy_to_memory(
                weights,
                matrices.iter_mut().filter(|it| stays(it)).collect(),
            ) {
                break;
            }
        }
        let rest = (matrices.iter_mut()).filter(|it| it.resident.is_none() && is_in_file(it));
        let rest: Vec<_> = rest.collect();
        let Some(root) = self.spill.filter(|_| !rest.is_empty()) else {
            return;
        };
        let mut spill = Spill {
            root,
            weights,
            pool: self.pool,
            progress: self.progress,
        };
        match spill.obtain(&Vec::from_iter(rest.iter().map(|it| &**it))) {
            Ok(copies) => (rest.into_iter().zip(copies))
                .for_each(|(matrix, copy)| self.register(weights, matrix, PackedCopy::Disk(copy))),
            Err(error) => (self.progress).notice(&format!(
                "warning: the weights cannot be repacked to disk: {error}"
            )),
        }
    }

    /// Returns false, and copies nothing, if there is no room for them all.
    fn copy_to_memory(&mut self, weights: &Weights, matrices: Vec<&mut PackedMatrix>) -> bool {
        let padded = |matrix: &PackedMatrix| matrix.stack_bytes().next_multiple_of(CACHE_LINE);
        let bytes = matrices.iter().map(|it| padded(it)).sum();
        let region = has_room_for(bytes).then(|| Region::new(bytes, "weights").ok());
        let Some(mut region) = region.flatten() else {
            return false;
        };
        if self.pool.spans_nodes() {
            region.use_small_pages();
        }
        let mut rest: &mut [u8] = region.get_mut();
        let take = |it: &&mut PackedMatrix| rest.split_off_mut(..padded(it)).expect("room");
        let mut parts: Vec<_> = matrices.iter().map(take).collect();
        if self.pool.spans_nodes() {
            let shared = parts.iter_mut().map(|part| SharedSlice::new(part));
            let shared = Vec::from_iter(matrices.iter().map(|it| &**it).zip(shared));
            self.pool.limit(self.options.threads);
            numa::touch(self.pool, &shared);
            self.pool.limit(usize::MAX);
        }
        for (matrix, own) in matrices.iter().zip(parts) {
            let each = PIECE_BYTES.div_ceil(matrix.strip_bytes);
            let pieces = own[..matrix.stack_bytes()].chunks_mut(each * matrix.strip_bytes);
            for (first, piece) in (0..).step_by(each).zip(pieces) {
                let strips = first..first + piece.len() / matrix.strip_bytes;
                matrix.pack_all(weights, strips, piece, self.pool);
                weights.release(&matrix.weight);
            }
        }
        let (region, mut start) = (Arc::new(region), 0);
        for matrix in matrices {
            let region = region.clone();
            self.register(weights, matrix, PackedCopy::Memory { region, start });
            start += padded(matrix);
        }
        true
    }

    fn register(&self, weights: &Weights, matrix: &mut PackedMatrix, copy: PackedCopy) {
        let (form, bytes) = (matrix.is_int16, matrix.stack_bytes());
        matrix.resident = Some(
            self.cache
                .insert(weights, &matrix.weight, form, copy, bytes),
        );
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
