//! The operations that work row by row. All end in shaders/finished.wgsl.

use kiln_base::Result;
use kiln_ir::{
    Concat, Gather, Map, Norm, NormKind, Normalize, Rope, Select, Slice, Sum, Type, Value, Write,
};

use super::Lowering;
use super::cache::CacheShard;
use super::epilogue::{Destination, Finish, Host, Unplaced};
use super::kernel::{Bindings, Kernel, View};
use crate::blueprint::{Extent, Grid, Launch};
use crate::matrix::{LANES, RowOrder};
use crate::schedule::{MOST_THREADS, THREADS};
use crate::wgsl::Source;

impl Host {
    /// The only branch of a kernel that binds two buffers, its parameters, the inputs and a result.
    pub fn small(can_place: bool) -> Self {
        Self {
            branch: 0,
            bindings: 5,
            can_place,
        }
    }
}

impl Kernel {
    fn finished(&mut self, finish: &Finish) {
        self.rows(finish.shape.count);
        finish.declare(&mut self.io, &mut self.source);
        (self.source.include(kiln_shaders::MATH)).include(kiln_shaders::FINISHED);
    }

    /// Declares `emit`, and returns the pairs in a row. They do not cross a multiple of `span`.
    fn pairs(&mut self, finish: &Finish, span: usize) -> usize {
        let span = match &finish.to {
            Destination::Rows(_) => span,
            Destination::Cache(shard) => shard.dim,
        };
        let pairs = finish.shape.width / span * span.div_ceil(2);
        self.finished(finish);
        self.source.int("SPAN", span).int("ROW_PAIRS", pairs);
        self.source.include(kiln_shaders::PAIRS);
        pairs
    }
}

/// Declares `moments`, for teams of `team` threads, in a kernel that has `read_x`.
pub fn moments(by: &Normalize, group: usize, team: usize, source: &mut Source) {
    (source.flag("CENTRED", by.kind == NormKind::Layer))
        .float("EPS", by.eps)
        .int("GROUP", group)
        .int("TEAM", team)
        .include(kiln_shaders::MOMENTS);
}

impl Lowering<'_> {
    /// Dispatches a kernel with a thread for each pair.
    fn for_each_pair(&mut self, mut kernel: Kernel, finish: &Finish) {
        let (pairs, count) = (kernel.pairs(finish, finish.shape.width), finish.shape.count);
        let grid =
            move |step: &Extent| Launch::light((count.at(step.bounds) * pairs).div_ceil(THREADS));
        self.dispatch_small(kernel, Box::new(grid));
    }

    /// Dispatches shaders/quantize.wgsl.
    fn quantize(&mut self, from: View, finish: &Finish, cache: &CacheShard) {
        let mut kernel = Kernel::with_teams(format!("write-{}", cache.ty.name()), THREADS);
        (kernel.source.code(kernel.io.reader("raw", from))).include(kiln_shaders::QUANTIZE);
        kernel.finished(finish);
        let threads = cache.heads * 8 * cache.scale_words();
        let grid =
            move |step: &Extent| Launch::light((step.bounds.tokens * threads).div_ceil(THREADS));
        self.dispatch_small(kernel, Box::new(grid));
    }

    /// Dispatches shaders/map.wgsl. `raw` gives the body of the function of that name.
    fn elementwise(
        &mut self,
        name: &str,
        finish: &Finish,
        raw: impl FnOnce(&mut Bindings) -> String,
    ) {
        let mut kernel = Kernel::new(name, THREADS);
        let body = raw(&mut kernel.io);
        (kernel.source)
            .code(format!(
                "fn raw(row: u32, col: u32) -> f32 {{\n    {body}\n}}"
            ))
            .include(kiln_shaders::MAP);
        self.for_each_pair(kernel, finish);
    }

    fn plain(&mut self, result: Value) -> Finish {
        Finish::plain(self.shape(result), Destination::Rows(self.view(result)))
    }

    pub(super) fn copy(&mut self, name: &str, from: View, finish: &Finish) {
        self.elementwise(name, finish, |io| {
            format!("return {};", io.number(from, "row", "col"))
        });
    }

    /// Rotates and stores what another kernel could not.
    pub(super) fn place(&mut self, unplaced: impl IntoIterator<Item = Unplaced>) {
        for Unplaced { from, rope, result } in unplaced {
            for to in self.destinations(result) {
                let mut finish = Finish::plain(self.shape(result), to);
                finish.rope = rope.map(|by| self.rotation(by));
                match &finish.to {
                    Destination::Cache(cache) if cache.is_quantized() => {
                        self.quantize(from, &finish, cache)
                    }
                    _ => self.copy(if rope.is_some() { "rope" } else { "write" }, from, &finish),
                }
            }
        }
    }

    pub(super) fn rope(&mut self, op: &Rope, result: Value) {
        let (from, rope) = (self.view(op.x), Some(op.by));
        self.place([Unplaced { from, rope, result }]);
    }

    pub(super) fn write(&mut self, op: &Write, result: Value) {
        let (from, rope) = (self.view(op.x), None);
        self.place([Unplaced { from, rope, result }]);
    }

    pub(super) fn map(&mut self, op: &Map, result: Value) {
        let mut finish = self.plain(result);
        self.set_map(&mut finish, &op.expr);
        self.elementwise("map", &finish, |_| "return 0.0;".into());
    }

    pub(super) fn slice(&mut self, op: &Slice, result: Value) {
        let (from, finish) = (
            self.view(op.x).columns(op.start, op.width),
            self.plain(result),
        );
        self.copy("slice", from, &finish);
    }

    pub(super) fn select(&mut self, op: &Select, result: Value) {
        let (x, rows, finish) = (self.view(op.x), self.view(op.rows), self.plain(result));
        let mut kernel = Kernel::new("select", THREADS);
        (kernel.source.code(kernel.io.reader("x", x)))
            .code(kernel.io.index_reader("wanted", rows))
            .code("fn raw(row: u32, col: u32) -> f32 { return x(wanted(row), col); }")
            .include(kiln_shaders::MAP);
        self.for_each_pair(kernel, &finish);
    }

    pub(super) fn concat(&mut self, op: &Concat, result: Value) {
        let (left, right, finish) = (self.view(op.left), self.view(op.right), self.plain(result));
        let (l, r) = (left.width / op.heads, right.width / op.heads);
        self.elementwise("concat", &finish, |io| {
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

    pub(super) fn sum(&mut self, op: &Sum, result: Value) {
        let (x, rows) = (self.view(op.x), op.rows);
        let (finish, rest) = self.finish(&op.epilogue, result, Host::small(true));
        self.elementwise("sum", &finish, |io| {
            let term = |i| io.number(x, &format!("(row * {rows}u + {i}u)"), "col");
            let terms: Vec<_> = (0..rows).map(term).collect();
            format!("return {};", terms.join("\n        + "))
        });
        self.place(rest);
    }

    pub(super) fn gather(&mut self, op: &Gather, result: Value) -> Result<()> {
        let (table, rows) = (
            self.matrix(op.table, RowOrder::Natural)?,
            self.view(op.rows),
        );
        let (finish, rest) = self.finish(&op.epilogue, result, Host::small(true));
        for shard in table.shards(table.strips_within(self.target.binding_bytes)) {
            let mut kernel = Kernel::new(format!("gather-{}", table.weight.format), THREADS);
            let buffer = self.buffers.weights(&table, &shard);
            let weights = kernel.io.reads("weights", buffer, "vec4u");
            (kernel.source.flag("BYTES", false).int("LANES", LANES))
                .int("ROWS", table.weight.rows)
                .int("FIRST_STRIP", shard.strips.start)
                .int("STRIPS", shard.strips.len())
                .code(kernel.io.index_reader("wanted", rows))
                .include(kiln_shaders::STRIPS)
                .nest("table", table.decoder(&weights, false))
                .include(kiln_shaders::GATHER);
            self.for_each_pair(kernel, &finish);
        }
        self.place(rest);
        Ok(())
    }

    pub(super) fn norm(&mut self, op: &Norm, result: Value) {
        let x = self.view(op.x);
        // A team knows only its own group's moments.
        let is_in_group = |head: usize| op.by.group.unwrap_or(x.width).is_multiple_of(head);
        let can_place = op.epilogue.rope.is_none_or(|by| is_in_group(by.head))
            && !matches!(self.graph[result], Type::Cache { dim, .. } if !is_in_group(dim));
        let (finish, rest) = self.finish(&op.epilogue, result, Host::small(can_place));
        let (kernel, grid) = self.normalize(x, &op.by, &finish);
        self.dispatch_small(kernel, grid);
        self.place(rest);
    }

    /// shaders/norm.wgsl, and its grid.
    pub(super) fn normalize(&mut self, x: View, by: &Normalize, finish: &Finish) -> (Kernel, Grid) {
        let group = by.group.unwrap_or(x.width);
        let team = group.div_ceil(8).next_power_of_two().min(MOST_THREADS);
        let (threads, groups, count) = (team.max(THREADS), x.width / group, finish.shape.count);
        let [gain, bias] = [by.gain, by.bias].map(|vector| vector.map(|value| self.vector(value)));

        let mut kernel = Kernel::with_teams(format!("norm-{group}"), threads);
        (kernel.source.int("GROUPS", groups))
            .code(kernel.io.reader("x", x))
            .code(kernel.io.vector_reader("gain", gain, 1.0))
            .code(kernel.io.vector_reader("bias", bias, 0.0))
            .nest("x", kernel.io.quads(x, group, 4))
            .include(kiln_shaders::NORM);
        moments(by, group, team, &mut kernel.source);
        kernel.pairs(finish, group);
        let grid = move |step: &Extent| {
            Launch::light((count.at(step.bounds) * groups * team).div_ceil(threads))
        };
        (kernel, Box::new(grid))
    }
}
