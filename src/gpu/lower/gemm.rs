//! Lowers a matmul for many tokens into up to three dispatches, which prepare the input, multiply,
//! and add up the partial sums of split-K.

use kiln_formats::quant::BLOCK;
use kiln_ir::{Dim, MatMul, Stack};

use super::Lowering;
use super::buffers::ScratchKind;
use super::epilogue::{Destination, KernelEpilogue};
use super::fused::{BranchFn, FusedMatMul, WeightReader};
use super::kernel::{KernelBuilder, Operand, View, half_tile, sum_tile};
use super::rows::moments;
use crate::blueprint::{BufferId, Launch};
use crate::matrix::Decoding;
use crate::schedule::{Arithmetic, Feed, GemmSchedule, MAX_THREADS, THREADS};
use crate::target::Matrices;
use crate::wgsl::WgslSource;

const DECODE_PAIR: BranchFn = BranchFn {
    name: "decode_pair",
    parameters: "tx: u32, matrix: u32, block: u32, col4: u32",
    returns: "array<Decoded, 2>",
};
const DECODE_ROW: BranchFn = BranchFn {
    name: "decode_row",
    parameters: "line: u32, matrix: u32, block: u32, half: u32",
    returns: "mat4x4f",
};

/// The format in which a GEMM reads its activations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InputFormat {
    F32,
    F16,
    Int8,
}

/// Split-K: when a step has too few tiles to fill the device, several workgroups divide the blocks
/// of each tile.
#[derive(Clone, Copy)]
struct SplitK {
    min_workgroups: usize,
    max_splits: usize,
}

/// The grid of a GEMM.
#[derive(Clone, Copy)]
struct Tiling {
    count: Dim,
    /// With no more rows than this, a GEMV runs instead.
    gemv_rows: usize,
    tile_tokens: usize,
    units: usize,
    matrices: usize,
    /// The total number of experts, if rows are grouped by expert.
    experts: Option<usize>,
}

impl SplitK {
    /// The fewest blocks in a split, since writing and rereading partial sums costs as much as a
    /// few blocks.
    const MIN_BLOCKS: usize = 8;
    const MAX: usize = 8;

    /// Returns the number of splits. This must agree with `splits` in shaders/tiles.wgsl.
    fn count(split: Option<Self>, tiles: usize) -> usize {
        split.map_or(1, |split| {
            (split.min_workgroups / tiles.max(1)).clamp(1, split.max_splits)
        })
    }
}

impl Tiling {
    fn tiles(&self, rows: usize) -> usize {
        self.units
            * match self.experts {
                _ if rows <= self.gemv_rows => 0,
                // Only the device knows the jobs. At worst, each expert's last job is a partial
                // tile.
                Some(experts) => rows / self.tile_tokens + experts,
                None => rows.div_ceil(self.tile_tokens) * self.matrices,
            }
    }
}

impl InputFormat {
    fn of(arithmetic: Arithmetic) -> Self {
        match arithmetic {
            Arithmetic::F32 => Self::F32,
            Arithmetic::F16 | Arithmetic::CoopMatrices(_) => Self::F16,
            Arithmetic::Int8 => Self::Int8,
        }
    }

    /// Returns the element type of a staged input, and the words in a head of `blocks` blocks.
    fn staged(self, blocks: usize) -> (&'static str, usize) {
        match self {
            // The last four words hold the exponent.
            Self::F16 => ("vec4h", BLOCK / 2 * blocks + 4),
            Self::Int8 => ("vec4u", 12 * blocks),
            Self::F32 => unreachable!("floats are not staged"),
        }
    }

    /// Declares the flags and constants of the templates that write or read this format.
    fn declare(self, kernel: &mut KernelBuilder, blocks: usize) {
        kernel.source.flag("HALF", self == Self::F16);
        if self == Self::F16 {
            kernel.enable("f16");
            kernel.source.int("ROW_VECS", self.staged(blocks).1 / 2);
        }
    }
}

impl Lowering<'_> {
    /// Lowers the variant for steps in which the result has more than `gemv_rows` rows.
    pub(super) fn gemm(&mut self, fused: FusedMatMul, gemv_rows: usize) {
        let (name, shape) = (fused.name("gemm"), fused.matmul_shape());
        let candidates = GemmSchedule::candidates(self.target, shape);
        self.scheduled(&name, candidates, |this, schedule| {
            let grouped = match fused.op.stack {
                Stack::Experts(experts) => {
                    Some(this.group_by_expert(experts, gemv_rows, schedule.tile_tokens()))
                }
                Stack::Single | Stack::Heads => None,
            };
            let format = InputFormat::of(schedule.arithmetic);
            let x = this.prepared(fused, format, gemv_rows);
            let mut kernel = KernelBuilder::new(&name, schedule.threads());
            let (branch, function, decoding) = match schedule.arithmetic {
                Arithmetic::CoopMatrices(_) => {
                    (kiln_shaders::GEMM_ROW, DECODE_ROW, Decoding::OneRow)
                }
                Arithmetic::Int8 => (kiln_shaders::GEMM_BRANCH, DECODE_PAIR, Decoding::Int8),
                _ => (kiln_shaders::GEMM_BRANCH, DECODE_PAIR, Decoding::Floats),
            };
            let reader = WeightReader {
                weight: &[],
                branch,
                function,
                decoding,
            };
            let tiling = Tiling {
                count: fused.count(),
                gemv_rows,
                tile_tokens: schedule.tile_tokens(),
                units: this.declare_tiles(&mut kernel, fused, schedule, Some(reader)),
                matrices: fused.matrices().len(),
                experts: grouped.map(|_| fused.stack()),
            };
            if let Some(grouped) = grouped {
                (kernel.source).code(kernel.io.loader("grouped", grouped, "u32"));
            }
            declare_multiplication(&mut kernel, fused, x, schedule);

            let split = this.split(&kernel, fused, tiling, schedule);
            declare_split(split.map(|(split, _)| split), &mut kernel.source);
            if let Some((_, partials)) = split {
                (kernel.source).code(kernel.io.storer("store_partial", partials, "vec4f"));
            }
            let cost = fused.cost();
            this.dispatch(kernel, move |step| {
                let rows = tiling.count.at(step.bounds);
                let tiles = tiling.tiles(rows);
                cost.launch(tiles * SplitK::count(split.map(|s| s.0), tiles), rows)
            });
            if let Some((split, partials)) = split {
                this.reduce_splits(fused, schedule, tiling, split, partials);
            }
        });
    }

    fn declare_tiles(
        &mut self,
        kernel: &mut KernelBuilder,
        fused: FusedMatMul,
        schedule: GemmSchedule,
        reader: Option<WeightReader>,
    ) -> usize {
        (kernel.source.flag("SUMS_EXPERTS", false))
            .int("THREADS_X", schedule.threads_x)
            .int("TOKENS", schedule.tokens)
            .int("DEPTH", schedule.feed.depth)
            .include(kiln_shaders::TILES);
        let unit_quads = 2 * schedule.threads_x / fused.weights_per_branch();
        self.declare(kernel, fused, unit_quads, reader)
    }

    /// Sets up split-K, if some step may have too few tiles and the kernel has a binding to spare.
    fn split(
        &mut self,
        kernel: &KernelBuilder,
        fused: FusedMatMul,
        tiling: Tiling,
        schedule: GemmSchedule,
    ) -> Option<(SplitK, BufferId)> {
        let split = SplitK {
            min_workgroups: self.target.class.min_workgroups(),
            max_splits: (fused.matmul_shape().blocks / SplitK::MIN_BLOCKS).clamp(1, SplitK::MAX),
        };
        let bytes =
            split.min_workgroups * schedule.tile_rows() * schedule.tile_tokens() * size_of::<f32>();
        let can_split = tiling.experts.is_none()
            && SplitK::count(Some(split), tiling.tiles(tiling.gemv_rows + 1)) > 1
            && kernel.io.count() < self.target.storage_buffers
            && bytes <= self.target.binding_bytes;
        can_split.then(|| (split, self.buffers.at_least(ScratchKind::Partials, bytes)))
    }

    fn reduce_splits(
        &mut self,
        fused: FusedMatMul,
        schedule: GemmSchedule,
        tiling: Tiling,
        split: SplitK,
        partials: BufferId,
    ) {
        let mut kernel = KernelBuilder::new(fused.name("join"), schedule.tile_rows());
        self.declare_tiles(&mut kernel, fused, schedule, None);
        declare_split(Some(split), &mut kernel.source);
        (kernel.source)
            .code(kernel.io.loader("load_partial", partials, "vec4f"))
            .include(kiln_shaders::GEMM_REDUCE);
        self.dispatch(kernel, move |step| {
            let tiles = tiling.tiles(tiling.count.at(step.bounds));
            match SplitK::count(Some(split), tiles) {
                1 => Launch::default(),
                _ => Launch::light(tiles * schedule.tokens),
            }
        });
    }

    /// Returns the input, normalised and converted to `format`. Every tile would repeat that work,
    /// so it is a dispatch of its own, which all the dispatches of one matmul share.
    fn prepared(&mut self, fused: FusedMatMul, format: InputFormat, gemv_rows: usize) -> View {
        let MatMul { x, norm, .. } = fused.op;
        let (raw, mut shape, count) = (self.view(*x), self.shape(*x), fused.count());
        let (heads, blocks) = (shape.width / fused.cols(), fused.matmul_shape().blocks);
        if format != InputFormat::F32 {
            shape.width = heads * format.staged(blocks).1;
        } else if norm.is_none() {
            return raw;
        }
        let prepared = self.scratch(ScratchKind::Prepared, shape);
        let need = Some((self.node, self.candidate, format));
        if std::mem::replace(&mut self.prepared, need) == need {
            return prepared;
        }
        let is_needed = move |step: &super::StepExtent| count.at(step.bounds) > gemv_rows;
        if let (InputFormat::F32, Some(by)) = (format, norm) {
            let epilogue = KernelEpilogue::plain(shape, Destination::Rows(prepared));
            let (kernel, grid) = self.normalize(raw, by, &epilogue, None);
            self.dispatch(kernel, move |step| match is_needed(step) {
                true => grid(step),
                false => Launch::default(),
            });
            return prepared;
        }

        let (name, items) = match format {
            InputFormat::Int8 => ("int8", blocks),
            _ => ("f16", 2 * blocks),
        };
        let threads = items.next_power_of_two().clamp(THREADS, MAX_THREADS);
        let mut kernel = KernelBuilder::with_reductions(
            format!("stage-{name}-{}", fused.cols()),
            threads,
            threads,
        );
        kernel.rows(shape.count);
        format.declare(&mut kernel, blocks);
        if let Some(by) = norm {
            self.declare_gains(&mut kernel, Some(by));
            moments(by, fused.cols(), threads, &mut kernel.source);
        }
        if format == InputFormat::Int8 {
            kernel.source.include(kiln_shaders::INT8);
        }
        (kernel.source.flag("NORM", norm.is_some()))
            .flag("INT8", format == InputFormat::Int8)
            .int("HEADS", heads)
            .int("BLOCKS", blocks)
            .nest("x", kernel.io.quads(raw, fused.cols(), BLOCK))
            .code((kernel.io).storer("store", prepared.buffer, format.staged(blocks).0))
            .include(kiln_shaders::STAGE);
        self.dispatch(kernel, move |step| {
            Launch::light(usize::from(is_needed(step)) * shape.count.at(step.bounds) * heads)
        });
        prepared
    }
}

fn declare_split(split: Option<SplitK>, source: &mut WgslSource) {
    source.flag("SPLIT_K", split.is_some());
    if let Some(split) = split {
        source
            .int("MIN_WORKGROUPS", split.min_workgroups)
            .int("MAX_SPLITS", split.max_splits);
    }
}

fn declare_multiplication(
    kernel: &mut KernelBuilder,
    fused: FusedMatMul,
    x: View,
    schedule: GemmSchedule,
) {
    let (format, blocks) = (
        InputFormat::of(schedule.arithmetic),
        fused.matmul_shape().blocks,
    );
    format.declare(kernel, blocks);
    let (source, io) = (&mut kernel.source, &mut kernel.io);
    match schedule.arithmetic {
        Arithmetic::F32 => source.nest("x", io.quads(x, fused.cols(), BLOCK)),
        Arithmetic::CoopMatrices(_) => source.code(io.loader("staged_octet", x.buffer, "vec4u")),
        _ => source.code(io.loader("staged", x.buffer, format.staged(blocks).0)),
    };
    // A token's slice is copied in this many pieces.
    let token_items = match schedule.arithmetic {
        Arithmetic::F32 | Arithmetic::F16 => 8,
        Arithmetic::Int8 => 3,
        Arithmetic::CoopMatrices(_) => 4 * schedule.feed.depth,
    };
    let copies = (token_items * schedule.tile_tokens()).div_ceil(schedule.threads());
    source.int("COPIES", copies);
    match schedule.arithmetic {
        Arithmetic::F32 | Arithmetic::F16 => _ = source.include(kiln_shaders::GEMM),
        Arithmetic::Int8 => {
            (source.int("RUNS", BLOCK / fused.scale_group()))
                .int("RUN_VECS", fused.scale_group() / 4)
                .include(kiln_shaders::GEMM_INT8);
        }
        Arithmetic::CoopMatrices(shape) => declare_coop_matrices(kernel, schedule, shape),
    }
}

fn declare_coop_matrices(kernel: &mut KernelBuilder, schedule: GemmSchedule, shape: Matrices) {
    let Feed {
        halves,
        depth,
        stages,
    } = schedule.feed;
    let (rows, tokens) = (schedule.tile_rows(), schedule.tile_tokens());
    let [row_subgroups, token_subgroups] = schedule.subgroup_grid(shape);
    let row_fragments = rows / shape.size / row_subgroups;
    let token_fragments = tokens / shape.size / token_subgroups;
    let tile = |operand, lines| half_tile(shape, operand, stages * lines, depth * BLOCK);
    kernel.use_matrices(shape);
    (kernel.source.int("ROW_SUBGROUPS", row_subgroups))
        .int("TOKEN_SUBGROUPS", token_subgroups)
        .int("ROW_FRAGMENTS", row_fragments)
        .int("TOKEN_FRAGMENTS", token_fragments)
        .int("FRAGMENTS", row_fragments * token_fragments)
        .int("SLICE_FRAGMENTS", depth * BLOCK / shape.size)
        .int("HALVES", halves)
        .int("STAGES", stages)
        .nest("x", tile(Operand::Left, tokens))
        .nest("w", tile(Operand::Right, rows))
        .nest(
            "results",
            sum_tile(row_subgroups * token_subgroups * shape.size, shape.size),
        )
        .include(kiln_shaders::PREFETCH)
        .include(kiln_shaders::GEMM_COOP_MATRICES);
}
