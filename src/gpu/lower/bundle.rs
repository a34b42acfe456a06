//! What the kernels of a matrix product have in common: their pieces.

use std::ops::Range;

use kiln_formats::quant::BLOCK;
use kiln_ir::{Dim, MatMul, Stack};

use super::Lowering;
use super::epilogue::Finish;
use super::kernel::Kernel;
use crate::blueprint::{BufferId, Launch};
use crate::matrix::{LANES, Matrix, Shard};
use crate::schedule::Product;
use crate::wgsl::{Source, Template};

/// The suffixes of the pieces in a kernel.
pub const PIECES: [&str; MatMul::MAX_BRANCHES] = ["0", "1", "2", "3"];

/// One shard of one branch.
pub struct Piece {
    /// One, or twins.
    pub weights: Vec<(Matrix, BufferId)>,
    pub shard: Shard,
    pub finish: Finish,
}

/// The pieces of one dispatch. They all have twins or none has, and they have the same matrices.
#[derive(Clone, Copy)]
pub struct Bundle<'a> {
    pub op: &'a MatMul,
    pub pieces: &'a [Piece],
}

/// How a kernel reads the weights.
#[derive(Clone, Copy)]
pub struct Reading {
    /// Included for each weight, and for each piece.
    pub weight: Option<Template>,
    pub piece: Template,
    pub hook: Hook,
    /// Whether levels stay bytes.
    pub is_bytes: bool,
}

/// A function that each piece has, and that the kernel calls with the number of a unit.
#[derive(Clone, Copy)]
pub struct Hook {
    pub name: &'static str,
    pub parameters: &'static str,
    pub returns: &'static str,
}

const PREPARE: Hook = Hook {
    name: "prepare",
    parameters: "thread: u32",
    returns: "",
};
const FINISH: Hook = Hook {
    name: "finish",
    parameters: "quad: u32, matrix: u32, row: u32, a: vec4f, b: vec4f",
    returns: "",
};

/// What one matrix of a bundle's stack takes.
#[derive(Clone, Copy)]
pub struct Cost {
    weights: usize,
    bytes: usize,
    matrices: usize,
    /// How many there are to choose from, if a row meets only one.
    experts: Option<usize>,
}

impl Cost {
    pub fn launch(self, workgroups: usize, rows: usize) -> Launch {
        // A shard has its share of the chosen experts, which are taken to be all different.
        let (products, read) = match self.experts {
            Some(all) => (
                rows * self.matrices / all,
                rows.min(all) * self.matrices / all,
            ),
            None => (rows * self.matrices, self.matrices),
        };
        Launch {
            workgroups,
            work: products.saturating_mul(self.weights),
            bytes: read * self.bytes,
        }
    }
}

impl Lowering<'_> {
    /// Declares the pieces, and returns the units of `unit_quads` in each matrix. Without a
    /// `reading`, the kernel has only their epilogues.
    pub(super) fn declare(
        &self,
        kernel: &mut Kernel,
        bundle: Bundle,
        unit_quads: usize,
        reading: Option<Reading>,
    ) -> usize {
        let (matrices, product) = (bundle.matrices(), bundle.product());
        let mut ends = Vec::new();
        for (piece, suffix) in bundle.pieces.iter().zip(PIECES) {
            let source = piece.source(kernel, reading);
            kernel.source.nest(suffix, source);
            let units = (piece.shard.strips.len() * LANES / 4).div_ceil(unit_quads);
            ends.push(ends.last().unwrap_or(&0) + units);
        }
        let units = ends[ends.len() - 1];
        let repeats = bundle.count().factor / self.shape(bundle.op.x).count.factor;
        kernel.rows(bundle.count());
        (kernel.source.flag("TWIN", product.has_twins))
            .flag("EXPERTS", product.has_experts)
            .flag("JOINS", reading.is_none())
            .int("LANES", LANES)
            .int("BLOCKS", product.blocks)
            .int("UNITS", units)
            .int("UNIT_QUADS", unit_quads)
            .int("FIRST_MATRIX", matrices.start)
            .int("MATRICES", matrices.len())
            .int("BY_HEAD", usize::from(bundle.op.stack == Stack::Heads))
            .int("REPEATS", repeats)
            .include(kiln_shaders::MATH)
            .code(FINISH.switch(&ends));
        if let Some(reading) = reading {
            (kernel.source.flag("BYTES", reading.is_bytes))
                .include(kiln_shaders::STRIPS)
                .code(PREPARE.switch(&ends))
                .code(reading.hook.switch(&ends));
        }
        units
    }
}

impl Piece {
    pub fn bindings(&self) -> usize {
        self.weights.len() + self.finish.row_operands() + 1
    }

    fn source(&self, kernel: &mut Kernel, reading: Option<Reading>) -> Source {
        let mut source = Source::default();
        (source.int("ROWS", self.weights[0].0.weight.rows))
            .int("FIRST_STRIP", self.shard.strips.start)
            .int("STRIPS", self.shard.strips.len());
        self.finish.declare(&mut kernel.io, &mut source);
        source.include(kiln_shaders::PIECE);
        let Some(reading) = reading else {
            return source;
        };
        for ((matrix, buffer), suffix) in self.weights.iter().zip(["a", "b"]) {
            let array = kernel.io.reads("weights", *buffer, "vec4u");
            let mut decoder = matrix.decoder(&array, reading.is_bytes);
            if let Some(template) = reading.weight {
                // A run's bytes take no more registers than eight columns of floats.
                let stage = if reading.is_bytes { matrix.group() } else { 8 };
                (decoder.int("RUNS", BLOCK / matrix.group()))
                    .int("RUN_STAGES", matrix.group() / stage)
                    .int("STAGE_FOURS", stage / 4)
                    .include(template);
            }
            source.nest(suffix, decoder);
        }
        source.include(reading.piece);
        source
    }
}

impl Bundle<'_> {
    fn weights(&self) -> impl Iterator<Item = &Matrix> {
        let stored = self.pieces.iter().flat_map(|piece| &piece.weights);
        stored.map(|(matrix, _)| matrix)
    }

    /// The rows of the result.
    pub fn count(&self) -> Dim {
        self.pieces[0].finish.shape.count
    }

    pub fn cols(&self) -> usize {
        self.pieces[0].weights[0].0.weight.cols
    }

    /// The matrices of a whole weight.
    pub fn stack(&self) -> usize {
        self.pieces[0].weights[0].0.weight.stack
    }

    /// Those of them that its pieces have.
    pub fn matrices(&self) -> Range<usize> {
        self.pieces[0].shard.matrices.clone()
    }

    /// 2 with twins.
    pub fn sides(&self) -> usize {
        self.pieces[0].weights.len()
    }

    /// The columns that share their scales in every piece.
    pub fn run(&self) -> usize {
        self.weights().map(Matrix::group).fold(BLOCK, usize::min)
    }

    pub fn has_codebook(&self) -> bool {
        self.weights().any(|matrix| !matrix.codebook().is_empty())
    }

    pub fn product(&self) -> Product {
        let strips = self.pieces.iter().map(|piece| piece.shard.strips.len());
        Product {
            strips: strips.sum(),
            blocks: self.cols().div_ceil(BLOCK),
            has_twins: self.sides() == 2,
            has_experts: matches!(self.op.stack, Stack::Experts(_)),
            fits_f16: self.weights().all(Matrix::fits_f16),
            fits_int8: self.weights().all(Matrix::fits_int8),
        }
    }

    pub fn cost(&self) -> Cost {
        let bytes = self.pieces.iter().flat_map(|piece| {
            let strips = piece.shard.strips.len();
            (piece.weights.iter()).map(move |(matrix, _)| strips * matrix.strip_bytes())
        });
        let product = self.product();
        Cost {
            weights: product.strips * LANES * self.cols() * self.sides(),
            bytes: bytes.sum(),
            matrices: self.matrices().len(),
            experts: product.has_experts.then(|| self.stack()),
        }
    }

    /// Such as `gemv1-q4_k-q6_k-3072x2048`, or `gemm-q8_0-64x2x768x2048` for twins of 64 experts.
    pub fn name(&self, kernel: &str) -> String {
        let mut name = kernel.to_owned();
        for matrix in self.weights() {
            if !name.ends_with(&format!("-{}", matrix.weight.format)) {
                name.extend(["-", &matrix.weight.format]);
            }
        }
        let factors = [self.matrices().len(), self.sides()].into_iter();
        let factors = factors.filter(|&n| n > 1).map(|n| format!("{n}x"));
        let (factors, rows) = (factors.collect::<String>(), self.product().strips * LANES);
        format!("{name}-{factors}{rows}x{}", self.cols())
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
