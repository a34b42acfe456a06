//! What the GEMV and GEMM kernels have in common: the branches of a matmul, such as Q, K and V,
//! that are fused into one dispatch.

use std::ops::Range;

use kiln_formats::quant::BLOCK;
use kiln_ir::{Dim, MatMul, Stack};

use super::Lowering;
use super::epilogue::KernelEpilogue;
use super::kernel::KernelBuilder;
use crate::blueprint::{BufferId, Launch, product};
use crate::matrix::{Decoding, GpuMatrix, LANES, WeightShard};
use crate::schedule::MatMulShape;
use crate::wgsl::{Template, WgslSource};

/// The suffixes that tell the branches' declarations apart in a kernel.
pub const BRANCH_SUFFIXES: [&str; MatMul::MAX_BRANCHES] = ["0", "1", "2", "3"];

/// One shard of one branch.
pub struct BranchShard {
    /// One weight, or the gate and up weights of a gated branch.
    pub weights: Vec<(GpuMatrix, BufferId)>,
    pub shard: WeightShard,
    pub epilogue: KernelEpilogue,
}

/// The branch shards of one dispatch. Either all are gated or none is, and all cover the same
/// matrices of the stack.
#[derive(Clone, Copy)]
pub struct FusedMatMul<'a> {
    pub op: &'a MatMul,
    pub branches: &'a [BranchShard],
}

/// How a kernel reads the weights.
#[derive(Clone, Copy)]
pub struct WeightReader<'a> {
    /// The templates that are included for each weight.
    pub weight: &'a [Template],
    /// The template that is included for each branch.
    pub branch: Template,
    /// The function of that template that the kernel calls.
    pub function: BranchFn,
    pub decoding: Decoding,
}

/// A WGSL function that each branch defines, and that the kernel calls with the index of a unit.
#[derive(Clone, Copy)]
pub struct BranchFn {
    pub name: &'static str,
    pub parameters: &'static str,
    pub returns: &'static str,
}

const PREPARE: BranchFn = BranchFn {
    name: "prepare",
    parameters: "thread: u32",
    returns: "",
};
const EPILOGUE: BranchFn = BranchFn {
    name: "epilogue",
    parameters: "quad: u32, matrix: u32, row: u32, a: vec4f, b: vec4f",
    returns: "vec4f",
};

/// The cost of a fused matmul. `weights` and `bytes` are those of one matrix of the stack.
#[derive(Clone, Copy)]
pub struct MatMulCost {
    weights: usize,
    bytes: usize,
    matrices: usize,
    /// The total number of experts, if each row is multiplied by only one matrix.
    experts: Option<usize>,
}

impl MatMulCost {
    pub fn launch(self, workgroups: usize, rows: usize) -> Launch {
        // The estimate assumes that the chosen experts are all different, and spread evenly over
        // the shards.
        let (products, read) = match self.experts {
            Some(all) => (
                rows * self.matrices / all,
                rows.min(all) * self.matrices / all,
            ),
            None => (rows * self.matrices, self.matrices),
        };
        Launch {
            workgroups,
            work: product([products, self.weights]),
            bytes: product([read, self.bytes]),
        }
    }
}

impl Lowering<'_> {
    /// Declares the branches, and returns how many units of `unit_quads` quads each matrix has.
    /// Without a `reader`, the kernel gets only the branches' epilogues.
    pub(super) fn declare(
        &self,
        kernel: &mut KernelBuilder,
        fused: FusedMatMul,
        unit_quads: usize,
        reader: Option<WeightReader>,
    ) -> usize {
        let (matrices, shape) = (fused.matrices(), fused.matmul_shape());
        let mut ends = Vec::new();
        for (branch, suffix) in fused.branches.iter().zip(BRANCH_SUFFIXES) {
            let source = branch.source(kernel, reader);
            kernel.source.nest(suffix, source);
            let units = (branch.shard.strips.len() * LANES / 4).div_ceil(unit_quads);
            ends.push(ends.last().unwrap_or(&0) + units);
        }
        let units = ends[ends.len() - 1];
        let repeats = fused.count().factor / self.shape(fused.op.x).count.factor;
        kernel.rows(fused.count());
        (kernel.source.flag("GATED", shape.is_gated))
            .flag("EXPERTS", shape.has_experts)
            .flag("EPILOGUE_ONLY", reader.is_none())
            .int("LANES", LANES)
            .int("BLOCKS", shape.blocks)
            .int("UNITS", units)
            .int("UNIT_QUADS", unit_quads)
            .int("FIRST_MATRIX", matrices.start)
            .int("MATRICES", matrices.len())
            .int("BY_HEAD", usize::from(fused.op.stack == Stack::Heads))
            .int("REPEATS", repeats)
            .int("HEADS", self.graph[fused.op.x].width() / fused.cols())
            .include(kiln_shaders::MATH)
            .code(EPILOGUE.selector(&ends));
        if let Some(reader) = reader {
            (kernel
                .source
                .flag("INT8", reader.decoding == Decoding::Int8))
            .include(kiln_shaders::STRIPS)
            .code(PREPARE.selector(&ends))
            .code(reader.function.selector(&ends));
        }
        units
    }
}

impl BranchShard {
    pub fn bindings(&self) -> usize {
        self.weights.len() + self.epilogue.row_operands() + 1
    }

    fn source(&self, kernel: &mut KernelBuilder, reader: Option<WeightReader>) -> WgslSource {
        let mut source = WgslSource::default();
        (source.int("ROWS", self.weights[0].0.weight.rows))
            .int("FIRST_STRIP", self.shard.strips.start)
            .int("STRIPS", self.shard.strips.len());
        self.epilogue.declare(&mut kernel.io, &mut source);
        source.include(kiln_shaders::BRANCH);
        let Some(reader) = reader else {
            return source;
        };
        for ((matrix, buffer), suffix) in self.weights.iter().zip(["a", "b"]) {
            let array = kernel
                .io
                .reads("weights", *buffer, reader.decoding.element());
            let mut decoder = matrix.decoder(&array, reader.decoding);
            (decoder.int("RUNS", BLOCK / matrix.group())).int("RUN_OCTETS", matrix.group() / 8);
            for &template in reader.weight {
                decoder.include(template);
            }
            source.nest(suffix, decoder);
        }
        source.include(reader.branch);
        source
    }
}

impl FusedMatMul<'_> {
    fn weights(&self) -> impl Iterator<Item = &GpuMatrix> {
        let stored = self.branches.iter().flat_map(|branch| &branch.weights);
        stored.map(|(matrix, _)| matrix)
    }

    /// The number of rows in the result.
    pub fn count(&self) -> Dim {
        self.branches[0].epilogue.shape.count
    }

    pub fn cols(&self) -> usize {
        self.branches[0].weights[0].0.weight.cols
    }

    /// The number of matrices in a whole weight.
    pub fn stack(&self) -> usize {
        self.branches[0].weights[0].0.weight.stack
    }

    /// The matrices of the stack that this dispatch covers.
    pub fn matrices(&self) -> Range<usize> {
        self.branches[0].shard.matrices.clone()
    }

    /// Returns 2 if the branches are gated, and otherwise 1.
    pub fn weights_per_branch(&self) -> usize {
        self.branches[0].weights.len()
    }

    /// The largest number of columns that share their scales in every branch.
    pub fn scale_group(&self) -> usize {
        self.weights().map(GpuMatrix::group).fold(BLOCK, usize::min)
    }

    pub fn has_codebook(&self) -> bool {
        self.weights().any(|matrix| !matrix.codebook().is_empty())
    }

    pub fn matmul_shape(&self) -> MatMulShape {
        let strips = self.branches.iter().map(|branch| branch.shard.strips.len());
        MatMulShape {
            strips: strips.sum(),
            blocks: self.cols().div_ceil(BLOCK),
            is_gated: self.weights_per_branch() == 2,
            has_experts: matches!(self.op.stack, Stack::Experts(_)),
            fits_f16: self.weights().all(GpuMatrix::fits_f16),
            fits_int8: self.weights().all(GpuMatrix::fits_int8),
        }
    }

    pub fn cost(&self) -> MatMulCost {
        let bytes = self.branches.iter().flat_map(|branch| {
            let strips = branch.shard.strips.len();
            (branch.weights.iter()).map(move |(matrix, _)| strips * matrix.strip_bytes())
        });
        let shape = self.matmul_shape();
        MatMulCost {
            weights: shape.strips * LANES * self.cols() * self.weights_per_branch(),
            bytes: bytes.sum(),
            matrices: self.matrices().len(),
            experts: shape.has_experts.then(|| self.stack()),
        }
    }

    /// Returns a name such as `gemv1-q4_k-q6_k-3072x2048`, or `gemm-q8_0-64x2x768x2048` for the
    /// gate and up weights of 64 experts. Stored plans select schedules by this name.
    pub fn name(&self, kernel: &str) -> String {
        let mut name = kernel.to_owned();
        for matrix in self.weights() {
            if !name.ends_with(&format!("-{}", matrix.weight.format)) {
                name.extend(["-", &matrix.weight.format]);
            }
        }
        let factors = [self.matrices().len(), self.weights_per_branch()].into_iter();
        let factors = factors.filter(|&n| n > 1).map(|n| format!("{n}x"));
        let (factors, rows) = (
            factors.collect::<String>(),
            self.matmul_shape().strips * LANES,
        );
        format!("{name}-{factors}{rows}x{}", self.cols())
    }
}

impl BranchFn {
    /// Generates the function that forwards to the branch that a unit is in. `ends` holds the unit
    /// at which each branch ends.
    fn selector(&self, ends: &[usize]) -> String {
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
