//! Matrix products.
//!
//! Each shard of each branch is a *piece*, and as many pieces as the bindings allow share a
//! dispatch. Every dispatch has up to three variants, of which a step's size picks one: a GEMV, a
//! GEMV for a few tokens, and a GEMM.

use std::ops::RangeInclusive;

use kiln_ir::{Branch, Dim, MatMul, NormKind, Normalize, Stack, Type, Value};

use super::Lowering;
use super::buffers::Scratch;
use super::epilogue::{Destination, Finish, Host, Unplaced};
use super::kernel::{Kernel, View};
use super::rows::moments;
use crate::backend::gpu::blueprint::{BufferId, Launch};
use crate::backend::gpu::matrix::{LANES, Matrix, RowOrder, Shard};
use crate::backend::gpu::schedule::{Gemm, Gemv, MOST_GEMV_TOKENS, Product};
use crate::backend::gpu::wgsl::{Source, Template, template};
use crate::error::Result;
use crate::quant::{BLOCK, Encoding};

/// The suffixes of the pieces in a kernel.
const PIECES: [&str; MatMul::MAX_BRANCHES] = ["0", "1", "2", "3"];

struct Piece {
    /// One, or twins.
    weights: Vec<(Matrix, BufferId)>,
    shard: Shard,
    finish: Finish,
}

/// The pieces of one dispatch. They all have twins or none has, and they have the same matrices.
#[derive(Clone, Copy)]
struct Bundle<'a> {
    op: &'a MatMul,
    pieces: &'a [Piece],
}

/// A function that each piece has, and that the kernel calls with the number of a unit.
struct Hook {
    name: &'static str,
    parameters: &'static str,
    returns: &'static str,
}

const PREPARE: Hook = Hook {
    name: "prepare",
    parameters: "thread: u32",
    returns: "",
};
const MULTIPLY: Hook = Hook {
    name: "multiply",
    parameters: "job: Job, thread: u32",
    returns: "Sums",
};
const DECODE_PAIR: Hook = Hook {
    name: "decode_pair",
    parameters: "across: u32, matrix: u32, block: u32, four: u32",
    returns: "array<mat4x4f, 2>",
};
const FINISH: Hook = Hook {
    name: "finish",
    parameters: "quad: u32, matrix: u32, row: u32, a: vec4f, b: vec4f",
    returns: "",
};

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, op: &MatMul, results: &[Value]) -> Result<()> {
        let (mut pieces, mut unplaced) = (Vec::new(), Vec::new());
        for (index, &result) in results.iter().enumerate() {
            unplaced.extend(self.cut(op, index, result, &mut pieces)?);
        }
        let bundles = self.bundle(op, &pieces);
        let (x, count) = (self.view(op.x), pieces[0].finish.shape.count);

        // The variants, by the rows of the result. Those that no step can reach are left out.
        let most_rows = count.at(self.capacity.step);
        let (single, batched) = match op.stack {
            // Each row has a matrix of its own, until enough share one to be worth sorting.
            Stack::Experts(_) => {
                let experts = pieces[0].weights[0].0.weight.stack;
                let rows = (count.factor * MOST_GEMV_TOKENS).max(2 * experts);
                (rows, rows)
            }
            Stack::Single | Stack::Heads => (1, MOST_GEMV_TOKENS),
        };
        for (tokens, rows) in [(1, 1..=single), (Gemv::BATCH, single + 1..=batched)] {
            if !rows.is_empty() && *rows.start() <= most_rows {
                (bundles.iter()).for_each(|&bundle| self.gemv(bundle, x, tokens, rows.clone()));
            }
        }
        if most_rows > batched {
            let x = self.normed(op, x, count, batched);
            let grouped = match op.stack {
                Stack::Experts(experts) => Some(self.group_by_expert(experts, batched)),
                Stack::Single | Stack::Heads => None,
            };
            (bundles.iter()).for_each(|&bundle| self.gemm(bundle, x, grouped, batched));
        }
        self.place(unplaced);
        Ok(())
    }

    /// The input, the parameters, the step's inputs, and the choice of experts.
    fn common_bindings(op: &MatMul) -> usize {
        3 + usize::from(matches!(op.stack, Stack::Experts(_)))
    }

    /// Adds the pieces of a branch.
    fn cut(
        &mut self,
        op: &MatMul,
        branch: usize,
        result: Value,
        pieces: &mut Vec<Piece>,
    ) -> Result<Option<Unplaced>> {
        let Branch { weights, then } = &op.branches[branch];
        // A thread has a quad of the result: it must be whole pairs, and whole words of a cache.
        let can_rotate = then.rope.is_none_or(|by| {
            by.head.is_multiple_of(4) && self.graph[by.angles].width().is_multiple_of(4)
        });
        let can_store = !matches!(self.graph[result], Type::Cache { dim, .. } if dim % 2 == 1);
        let host = Host {
            branch,
            bindings: Self::common_bindings(op) + weights.len() + 1,
            can_place: can_rotate && can_store,
        };
        let (finish, rest) = self.finish(then, result, host);
        let order = match finish.rope {
            Some(rope) if rope.is_halves => RowOrder::Halves {
                head: rope.head,
                pairs: rope.pairs,
            },
            _ => RowOrder::Natural,
        };

        let matrices = weights.iter().map(|&weight| self.matrix(weight, order));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        let fitting = matrices
            .iter()
            .map(|m| m.strips_within(self.target.binding_bytes));
        for shard in matrices[0].shards(fitting.fold(usize::MAX, usize::min)) {
            let stored = |matrix: &Matrix| (matrix.clone(), self.buffers.weights(matrix, &shard));
            pieces.push(Piece {
                weights: matrices.iter().map(stored).collect(),
                shard,
                finish: finish.clone(),
            });
        }
        Ok(rest)
    }

    fn bundle<'p>(&self, op: &'p MatMul, mut pieces: &'p [Piece]) -> Vec<Bundle<'p>> {
        let mut bundles = Vec::new();
        while let [first, rest @ ..] = pieces {
            let mut bindings = Self::common_bindings(op) + first.bindings();
            let joins = |piece: &&Piece| {
                bindings += piece.bindings();
                bindings <= self.target.storage_buffers
                    && piece.weights.len() == first.weights.len()
                    && piece.shard.matrices == first.shard.matrices
            };
            let len = 1 + rest.iter().take(PIECES.len() - 1).take_while(joins).count();
            bundles.push(Bundle {
                op,
                pieces: &pieces[..len],
            });
            pieces = &pieces[len..];
        }
        bundles
    }

    /// The input of a GEMM. Every tile would repeat a norm, so that is a dispatch of its own.
    fn normed(&mut self, op: &MatMul, x: View, count: Dim, beyond: usize) -> View {
        let Some(by) = &op.norm else { return x };
        let shape = self.shape(op.x);
        let normed = self.scratch(Scratch::Normed, shape);
        let finish = Finish::plain(shape, Destination::Rows(normed));
        self.normalize(x, by, &finish, move |step| count.at(step.bounds) > beyond);
        normed
    }

    /// Declares what both kernels need, and returns the units of `unit_quads` in each matrix.
    fn declare(
        &self,
        kernel: &mut Kernel,
        bundle: Bundle,
        x: View,
        unit_quads: usize,
        inner: (Template, Hook),
    ) -> usize {
        let (matrices, product) = (&bundle.pieces[0].shard.matrices, bundle.product());
        let mut ends = Vec::new();
        for (piece, suffix) in bundle.pieces.iter().zip(PIECES) {
            let source = piece.source(kernel, inner.0);
            kernel.source.nest(suffix, source);
            let units = (piece.shard.strips.len() * LANES / 4).div_ceil(unit_quads);
            ends.push(ends.last().unwrap_or(&0) + units);
        }
        let units = ends[ends.len() - 1];
        kernel.rows(bundle.count());
        (kernel.source.flag("TWIN", product.has_twins))
            .flag("EXPERTS", product.has_experts)
            .int("LANES", LANES)
            .int("BLOCKS", product.blocks)
            .int("UNITS", units)
            .int("UNIT_QUADS", unit_quads)
            .int("FIRST_MATRIX", matrices.start)
            .int("MATRICES", matrices.len())
            .int("BY_HEAD", usize::from(bundle.op.stack == Stack::Heads))
            .int(
                "REPEATS",
                bundle.count().factor / self.shape(bundle.op.x).count.factor,
            )
            .nest("x", kernel.io.quads(x, bundle.cols(), BLOCK))
            .include(template!("math"))
            .include(template!("strips"));
        for hook in [PREPARE, inner.1, FINISH] {
            kernel.source.code(hook.switch(&ends));
        }
        units
    }

    fn gemv(&mut self, bundle: Bundle, x: View, tokens: usize, rows: RangeInclusive<usize>) {
        let schedule = Gemv::choose(self.target, bundle.product(), tokens);
        let mut kernel =
            Kernel::with_teams(bundle.name(&format!("gemv{tokens}")), schedule.threads);
        let units = self.declare(
            &mut kernel,
            bundle,
            x,
            LANES / 4,
            (template!("gemv_piece"), MULTIPLY),
        );
        let mut matrices = bundle.pieces[0].shard.matrices.len();
        if let Stack::Experts(experts) = bundle.op.stack {
            (kernel.source).code(kernel.io.index_reader("expert", self.view(experts)));
            matrices = 1;
        }
        self.prologue(&mut kernel, bundle.op.norm.as_ref(), bundle.cols());
        (kernel.source.int("TOKENS", schedule.tokens))
            .int("MOST_PARTS", schedule.most_parts(self.target))
            .include(template!("gemv"));

        let (count, work) = (bundle.count(), bundle.work(LANES * tokens));
        self.dispatch(kernel, move |step| match count.at(step.bounds) {
            count if rows.contains(&count) => {
                Launch::of(count.div_ceil(tokens) * units * matrices, work)
            }
            _ => Launch::default(),
        });
    }

    /// Declares a GEMV's norm. Only a mean or a bias makes it wait for the moments of its input.
    fn prologue(&self, kernel: &mut Kernel, norm: Option<&Normalize>, cols: usize) {
        let is_early = norm.is_some_and(|by| by.kind == NormKind::Layer || by.bias.is_some());
        let gain = norm.and_then(|by| by.gain).map(|value| self.vector(value));
        let bias = norm.and_then(|by| by.bias).map(|value| self.vector(value));
        (kernel.source.flag("EARLY_NORM", is_early))
            .flag("LATE_NORM", norm.is_some() && !is_early)
            .code(kernel.io.vector_quads("gain", gain, 1.0));
        match norm {
            Some(by) if is_early => {
                (kernel.source).code(kernel.io.vector_quads("bias", bias, 0.0));
                moments(by, cols, kernel.threads, &mut kernel.source);
            }
            Some(by) => _ = kernel.source.int("GROUP", cols).float("EPS", by.eps),
            None => {}
        }
    }

    fn gemm(&mut self, bundle: Bundle, x: View, grouped: Option<BufferId>, beyond: usize) {
        let schedule = Gemm::choose(self.target, bundle.product());
        let unit_quads = 2 * schedule.across / bundle.pieces[0].weights.len();
        let mut kernel = Kernel::new(bundle.name("gemm"), schedule.threads());
        let units = self.declare(
            &mut kernel,
            bundle,
            x,
            unit_quads,
            (template!("gemm_piece"), DECODE_PAIR),
        );
        if let Some(grouped) = grouped {
            (kernel.source).code(kernel.io.loader("grouped", grouped, "u32"));
        }
        let tile = schedule.tile_tokens();
        (kernel.source.int("ACROSS", schedule.across))
            .int("TOKENS", schedule.tokens)
            .int("COPIES", tile / schedule.across)
            .include(template!("gemm"));

        let (count, work) = (bundle.count(), bundle.work(4 * unit_quads * tile));
        let piece = &bundle.pieces[0];
        let (matrices, experts) = (piece.shard.matrices.len(), piece.weights[0].0.weight.stack);
        self.dispatch(kernel, move |step| match count.at(step.bounds) {
            rows if rows <= beyond => Launch::default(),
            // Only the device knows the number of jobs. At worst each expert ends in a short one.
            rows if grouped.is_some() => Launch::of((rows / tile + experts) * units, work),
            rows => Launch::of(rows.div_ceil(tile) * matrices * units, work),
        });
    }
}

impl Piece {
    fn bindings(&self) -> usize {
        self.weights.len() + self.finish.row_operands() + 1
    }

    fn source(&self, kernel: &mut Kernel, inner: Template) -> Source {
        let matrices = || self.weights.iter().map(|(matrix, _)| matrix);
        let run = matrices().map(Matrix::group).fold(BLOCK, usize::min);
        let mut source = Source::default();
        source
            .flag(
                "OFFSETS",
                matrices().any(|m| matches!(m.encoding, Encoding::Coded(_))),
            )
            .int("ROWS", self.weights[0].0.weight.rows)
            .int("FIRST_STRIP", self.shard.strips.start)
            .int("STRIPS", self.shard.strips.len())
            .int("RUNS", BLOCK / run)
            .int("RUN_FOURS", run / 4);
        for ((matrix, buffer), suffix) in self.weights.iter().zip(["a", "b"]) {
            source.nest(
                suffix,
                matrix.decoder(&kernel.io.reads("weights", *buffer, "vec4u")),
            );
        }
        self.finish.declare(&mut kernel.io, &mut source);
        source.include(template!("piece")).include(inner);
        source
    }
}

impl Bundle<'_> {
    /// The rows of the result.
    fn count(&self) -> Dim {
        self.pieces[0].finish.shape.count
    }

    fn cols(&self) -> usize {
        self.pieces[0].weights[0].0.weight.cols
    }

    fn product(&self) -> Product {
        Product {
            strips: self
                .pieces
                .iter()
                .map(|piece| piece.shard.strips.len())
                .sum(),
            blocks: self.cols().div_ceil(BLOCK),
            has_twins: self.pieces[0].weights.len() == 2,
            has_experts: matches!(self.op.stack, Stack::Experts(_)),
        }
    }

    /// The multiply-adds behind this many numbers of the result.
    fn work(&self, numbers: usize) -> usize {
        numbers * self.cols() * self.pieces[0].weights.len()
    }

    /// Such as `gemv1-q4_k-q6_k-3072x2048`.
    fn name(&self, kernel: &str) -> String {
        let mut name = kernel.to_owned();
        for (matrix, _) in self.pieces.iter().flat_map(|piece| &piece.weights) {
            if !name.ends_with(&format!("-{}", matrix.weight.format)) {
                name.extend(["-", &matrix.weight.format]);
            }
        }
        format!("{name}-{}x{}", self.product().strips * LANES, self.cols())
    }
}

impl Hook {
    /// The function that calls the hook of the piece that a unit is in, given where each one ends.
    fn switch(&self, ends: &[usize]) -> String {
        let Self {
            name,
            parameters,
            returns,
        } = self;
        let arguments = parameters.split(", ").filter_map(|p| p.split(':').next());
        let arguments = arguments.collect::<Vec<_>>().join(", ");
        let (arrow, before, after) = match returns.is_empty() {
            true => ("", "", " return;"),
            false => (" -> ", "return ", ""),
        };
        let mut code = format!("fn {name}(unit: u32, {parameters}){arrow}{returns} {{\n");
        for (index, end) in ends.iter().enumerate() {
            let start = index.checked_sub(1).map_or(0, |previous| ends[previous]);
            let call = format!("{before}{name}_{index}(unit - {start}u, {arguments});");
            code += &match index + 1 < ends.len() {
                true => format!("    if unit < {end}u {{ {call}{after} }}\n"),
                false => format!("    {call}\n"),
            };
        }
        code + "}"
    }
}
