//! Lowers the operations that work row by row. All of them end in shaders/epilogue.wgsl.

use kiln_backend::CacheType;
use kiln_base::Result;
use kiln_ir::{
    Concat, Gather, Hadamard, Map, Norm, NormKind, Normalize, Rope, Select, Slice, Sum, Type,
    Unfold, Value, Write,
};

use super::Lowering;
use super::cache::CacheShard;
use super::epilogue::{DeferredStore, Destination, EpilogueSupport, KernelEpilogue};
use super::kernel::{Bindings, KernelBuilder, View};
use super::rounding::RoundedOutput;
use crate::blueprint::{GridFn, Launch, StepExtent};
use crate::matrix::{Decoding, LANES, RowOrder};
use crate::schedule::{MAX_GEMV_TOKENS, MAX_THREADS, THREADS};
use crate::wgsl::WgslSource;

impl EpilogueSupport {
    /// Describes a kernel with one branch that binds two buffers, its parameters, the step's inputs
    /// and a result.
    pub fn small(can_fuse_store: bool) -> Self {
        Self {
            branch: 0,
            bindings: 5,
            can_fuse_store,
        }
    }
}

impl KernelBuilder {
    fn declare_epilogue(&mut self, epilogue: &KernelEpilogue) {
        self.rows(epilogue.shape.count);
        epilogue.declare(&mut self.io, &mut self.source);
        (self.source.include(kiln_shaders::MATH)).include(kiln_shaders::EPILOGUE);
    }

    /// Declares `emit`, and returns the number of pairs in a row. No pair crosses a multiple of
    /// `segment`.
    fn pairs(&mut self, epilogue: &KernelEpilogue, segment: usize) -> usize {
        let segment = match &epilogue.to {
            Destination::Rows(_) => segment,
            Destination::Cache(shard) => shard.dim,
        };
        let pairs = epilogue.shape.width / segment * segment.div_ceil(2);
        self.declare_epilogue(epilogue);
        self.source.int("SEGMENT", segment).int("ROW_PAIRS", pairs);
        self.source.include(kiln_shaders::PAIRS);
        pairs
    }
}

/// Declares `moments`, for reduction groups of `reduce_width` threads, in a kernel that has
/// `read_x`.
pub fn moments(by: &Normalize, group: usize, reduce_width: usize, source: &mut WgslSource) {
    (source.flag("LAYER_NORM", by.kind == NormKind::Layer))
        .float("EPS", by.eps)
        .int("GROUP", group)
        .int("REDUCE_WIDTH", reduce_width)
        .include(kiln_shaders::MOMENTS);
}

/// Starts a kernel of shaders/map.wgsl. `raw` gives the body of the function of that name.
pub(super) fn map_kernel(name: &str, raw: impl FnOnce(&mut Bindings) -> String) -> KernelBuilder {
    let mut kernel = KernelBuilder::new(name, THREADS);
    let body = raw(&mut kernel.io);
    (kernel.source)
        .code(format!(
            "fn raw(row: u32, col: u32) -> f32 {{\n    {body}\n}}"
        ))
        .include(kiln_shaders::MAP);
    kernel
}

impl Lowering<'_> {
    /// Dispatches a kernel with a thread for each pair of values, in steps with more than
    /// `fused_rows` rows. In the others, an earlier kernel has done its work.
    pub(super) fn for_each_pair(
        &mut self,
        mut kernel: KernelBuilder,
        epilogue: &KernelEpilogue,
        fused_rows: usize,
    ) {
        let (pairs, count) = (
            kernel.pairs(epilogue, epilogue.shape.width),
            epilogue.shape.count,
        );
        let grid = move |step: &StepExtent| match count.at(step.bounds) {
            rows if rows <= fused_rows => Launch::default(),
            rows => Launch::light((rows * pairs).div_ceil(THREADS)),
        };
        match fused_rows {
            0 => self.dispatch_mergeable(kernel, Box::new(grid)),
            _ => self.dispatch(kernel, grid),
        }
    }

    /// Dispatches shaders/quantize.wgsl.
    fn quantize(&mut self, from: View, epilogue: &KernelEpilogue, cache: &CacheShard) {
        let mut kernel =
            KernelBuilder::with_reductions(format!("write-{}", cache.ty.name()), THREADS, 8);
        let extremes = CacheType::Q4_0_EXTREMES.map(|code| format!("{code:?}f"));
        (kernel.source.flag("FITS", cache.ty == CacheType::Q4_0))
            .code(format!("const EXTREMES = vec4f({});", extremes.join(", ")))
            .code(kernel.io.reader("raw", from))
            .include(kiln_shaders::QUANTIZE);
        kernel.declare_epilogue(epilogue);
        let threads = cache.heads * 8 * cache.scale_words();
        let grid = move |step: &StepExtent| {
            Launch::light((step.bounds.tokens * threads).div_ceil(THREADS))
        };
        self.dispatch_mergeable(kernel, Box::new(grid));
    }

    fn elementwise(
        &mut self,
        name: &str,
        epilogue: &KernelEpilogue,
        raw: impl FnOnce(&mut Bindings) -> String,
    ) {
        self.for_each_pair(map_kernel(name, raw), epilogue, 0);
    }

    fn plain(&mut self, result: Value) -> KernelEpilogue {
        KernelEpilogue::plain(self.shape(result), Destination::Rows(self.view(result)))
    }

    pub(super) fn copy(&mut self, name: &str, from: View, epilogue: &KernelEpilogue) {
        self.elementwise(name, epilogue, |io| {
            format!("return {};", io.number(from, "row", "col"))
        });
    }

    /// Dispatches the RoPE and the stores that another kernel could not fuse.
    pub(super) fn store_deferred(&mut self, deferred: impl IntoIterator<Item = DeferredStore>) {
        for DeferredStore { from, rope, result } in deferred {
            for to in self.destinations(result) {
                let mut epilogue = KernelEpilogue::plain(self.shape(result), to);
                epilogue.rope = rope.map(|by| self.rotation(by));
                match &epilogue.to {
                    Destination::Cache(cache) if cache.is_quantized() => {
                        self.quantize(from, &epilogue, cache)
                    }
                    _ => self.copy(
                        if rope.is_some() { "rope" } else { "write" },
                        from,
                        &epilogue,
                    ),
                }
            }
        }
    }

    pub(super) fn rope(&mut self, op: &Rope, result: Value) {
        let (from, rope) = (self.view(op.x), Some(op.by));
        self.store_deferred([DeferredStore { from, rope, result }]);
    }

    pub(super) fn hadamard(&mut self, op: &Hadamard, result: Value) {
        let (x, shape) = (self.view(op.x), self.shape(result));
        let mut kernel = KernelBuilder::with_reductions("hadamard", THREADS, op.size / 4);
        kernel.rows(shape.count);
        (kernel.source.int("ROW_QUADS", x.width / 4))
            .float("SCALE", op.scale())
            .code(kernel.io.writer(self.view(result)))
            .nest("x", kernel.io.quads(x, x.width, 4))
            .include(kiln_shaders::HADAMARD);
        let grid = move |step: &StepExtent| {
            Launch::light(shape.elements(step.bounds).div_ceil(4 * THREADS))
        };
        self.dispatch_mergeable(kernel, Box::new(grid));
    }

    pub(super) fn write(&mut self, op: &Write, result: Value) {
        let (from, rope) = (self.view(op.x), None);
        self.store_deferred([DeferredStore { from, rope, result }]);
    }

    pub(super) fn map(&mut self, op: &Map, result: Value) {
        let mut epilogue = self.plain(result);
        self.set_map(&mut epilogue, &op.expr);
        self.elementwise("map", &epilogue, |_| "return 0.0;".into());
    }

    pub(super) fn slice(&mut self, op: &Slice, result: Value) {
        let (from, epilogue) = (
            self.view(op.x).columns(op.start, op.width),
            self.plain(result),
        );
        self.copy("slice", from, &epilogue);
    }

    pub(super) fn select(&mut self, op: &Select, result: Value) {
        let (x, rows, epilogue) = (self.view(op.x), self.view(op.rows), self.plain(result));
        let mut kernel = KernelBuilder::new("select", THREADS);
        (kernel.source.code(kernel.io.reader("x", x)))
            .code(kernel.io.index_reader("source_row", rows))
            .code("fn raw(row: u32, col: u32) -> f32 { return x(source_row(row), col); }")
            .include(kiln_shaders::MAP);
        self.for_each_pair(kernel, &epilogue, 0);
    }

    pub(super) fn concat(&mut self, op: &Concat, result: Value) {
        let (left, right, epilogue) = (self.view(op.left), self.view(op.right), self.plain(result));
        let (l, r) = (left.width / op.heads, right.width / op.heads);
        self.elementwise("concat", &epilogue, |io| {
            let left = io.number(left, "row", &format!("head * {l}u + at"));
            let right = io.number(right, "row", &format!("head * {r}u + at - {l}u"));
            let lines = [
                format!("let head = col / {}u;", l + r),
                format!("let at = col % {}u;", l + r),
                format!("if at < {l}u {{ return {left}; }}"),
                format!("return {right};"),
            ];
            lines.join("\n    ")
        });
    }

    pub(super) fn unfold(&mut self, op: &Unfold, result: Value) {
        let (x, indices, epilogue) = (self.view(op.x), self.view(op.indices), self.plain(result));
        let mut kernel = KernelBuilder::new("unfold", THREADS);
        kernel.declare_count("x_rows", self.shape(op.x).count);
        (kernel.source.flag("INTERLEAVED", op.interleaved))
            .int("CHANNELS", op.channels)
            .int("TAPS", op.taps)
            .int("ROW_VECTORS", x.width / op.channels)
            .int("ROW_INDICES", indices.width)
            .code(kernel.io.reader("x", x))
            .code(kernel.io.reader("source_index", indices))
            .include(kiln_shaders::UNFOLD)
            .include(kiln_shaders::MAP);
        self.for_each_pair(kernel, &epilogue, 0);
    }

    pub(super) fn sum(&mut self, op: &Sum, result: Value) {
        let (x, rows) = (self.view(op.x), op.rows);
        let (epilogue, rest) =
            self.lower_epilogue(&op.epilogue, result, EpilogueSupport::small(true));
        let kernel = map_kernel("sum", |io| {
            let term = |i| io.number(x, &format!("(row * {rows}u + {i}u)"), "col");
            let terms: Vec<_> = (0..rows).map(term).collect();
            format!("return {};", terms.join("\n        + "))
        });
        let fused_rows = std::mem::take(&mut self.summed_rows);
        self.for_each_pair(kernel, &epilogue, fused_rows);
        self.store_deferred(rest);
    }

    pub(super) fn gather(&mut self, op: &Gather, result: Value) -> Result<()> {
        let rows = self.view(op.rows);
        let (epilogue, rest) =
            self.lower_epilogue(&op.epilogue, result, EpilogueSupport::small(true));
        self.look_up(op.table, rows, &epilogue)?;
        self.store_deferred(rest);
        Ok(())
    }

    /// Dispatches shaders/gather.wgsl for each shard of a table.
    pub(super) fn look_up(
        &mut self,
        table: Value,
        rows: View,
        epilogue: &KernelEpilogue,
    ) -> Result<()> {
        let table = self.matrix(table, RowOrder::Natural)?;
        for shard in table.shards(table.strips_within(self.target.binding_bytes)) {
            let mut kernel = KernelBuilder::new(format!("gather-{}", table.weight.format), THREADS);
            let buffer = self.buffers.weights(&table, &shard);
            let weights = kernel.io.reads("weights", buffer, "vec4u");
            (kernel.source.flag("INT8", false).int("LANES", LANES))
                .int("ROWS", table.weight.rows)
                .int("FIRST_STRIP", shard.strips.start)
                .int("STRIPS", shard.strips.len())
                .code(kernel.io.index_reader("source_row", rows))
                .include(kiln_shaders::STRIPS)
                .nest("table", table.decoder(&weights, Decoding::Floats))
                .include(kiln_shaders::GATHER);
            self.for_each_pair(kernel, epilogue, 0);
        }
        Ok(())
    }

    pub(super) fn norm(&mut self, op: &Norm, result: Value) {
        let x = self.view(op.x);
        // A thread knows only its own group's moments, so a head must not straddle two groups.
        let is_in_group = |head: usize| op.by.group.unwrap_or(x.width).is_multiple_of(head);
        let can_fuse_store = op.epilogue.rope.is_none_or(|by| is_in_group(by.head))
            && !matches!(self.graph[result], Type::Cache { dim, .. } if !is_in_group(dim));
        let (epilogue, rest) =
            self.lower_epilogue(&op.epilogue, result, EpilogueSupport::small(can_fuse_store));
        let can_round = op.by.group.is_none_or(|group| group == x.width)
            && op.epilogue.rope.is_none()
            && op.epilogue.store.is_none()
            && EpilogueSupport::small(true).bindings + epilogue.row_operands()
                < self.target.storage_buffers;
        let rows = MAX_GEMV_TOKENS.min(epilogue.shape.count.at(self.capacity.step));
        let rounded = can_round
            .then(|| self.rounded_output(result, rows))
            .flatten();
        let (mut kernel, grid) = self.normalize(x, &op.by, &epilogue, rounded);
        kernel.source.int("ROUNDED_ROWS", rows);
        self.dispatch_mergeable(kernel, grid);
        self.store_deferred(rest);
    }

    /// Builds the kernel of shaders/norm.wgsl, and its grid.
    pub(super) fn normalize(
        &mut self,
        x: View,
        by: &Normalize,
        epilogue: &KernelEpilogue,
        rounded: Option<RoundedOutput>,
    ) -> (KernelBuilder, GridFn) {
        let group = by.group.unwrap_or(x.width);
        let reduce_width = group.div_ceil(8).next_power_of_two().min(MAX_THREADS);
        let (threads, groups, count) = (
            reduce_width.max(THREADS),
            x.width / group,
            epilogue.shape.count,
        );
        let [gain, bias] = [by.gain, by.bias].map(|vector| vector.map(|value| self.vector(value)));

        let mut kernel =
            KernelBuilder::with_reductions(format!("norm-{group}"), threads, reduce_width);
        (kernel.source.int("GROUPS", groups))
            .code(kernel.io.reader("x", x))
            .code(kernel.io.vector_reader("gain", gain, 1.0))
            .code(kernel.io.vector_reader("bias", bias, 0.0))
            .nest("x", kernel.io.quads(x, group, 4))
            .include(kiln_shaders::NORM);
        moments(by, group, reduce_width, &mut kernel.source);
        kernel.pairs(epilogue, group);
        RoundedOutput::declare(rounded, &mut kernel);
        let grid = move |step: &StepExtent| {
            Launch::light((count.at(step.bounds) * groups * reduce_width).div_ceil(threads))
        };
        (kernel, Box::new(grid))
    }
}
