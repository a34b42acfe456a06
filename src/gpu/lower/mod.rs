//! Turns a program into a [`Blueprint`] for a target. It needs no device and no weight data.

mod attention;
mod buffers;
mod cache;
mod emit;
mod epilogue;
mod experts;
mod fused;
mod gemm;
mod gemv;
mod kernel;
mod matmul;
mod ngram;
mod recurrent;
mod rounding;
mod rows;
mod sparse;
mod streams;
mod top_k;

use std::collections::HashMap;

use kiln_backend::{Capacity, Program, Schedules};
use kiln_base::{Error, Result};
use kiln_ir::{Demand, Graph, Node, Op, Rows, Value};

use super::blueprint::{
    Blueprint, BufferId, Candidate, Dispatch, ShaderModule, Size, SplitRows, StepExtent, TopK,
    TuningKey,
};
use super::matrix::{GpuMatrix, RowOrder};
use super::records::RecordLayout;
use super::target::GpuTarget;
use super::wgsl::WgslSource;
use buffers::{Buffers, ScratchKind};
use cache::PagePools;
use kernel::{Vector, View};

/// Which schedules to lower.
#[derive(Clone, Copy)]
pub enum ScheduleChoice<'a> {
    /// Lowers the schedule that is named here for each kernel, or else its default.
    Tuned(&'a Schedules),
    /// Lowers every candidate, of which a step runs one.
    Every,
}

#[derive(Clone, Copy)]
pub struct LowerOptions<'a> {
    pub target: &'a GpuTarget,
    pub choice: ScheduleChoice<'a>,
    /// For each node, whether its weights live on the host. Empty if none do.
    pub streamed: &'a [bool],
}

pub fn lower(program: &Program, capacity: &Capacity, options: LowerOptions) -> Result<Blueprint> {
    let (graph, target) = (&program.graph, options.target);
    let records = RecordLayout::new(graph);
    let inputs = Size {
        base: 4 * RecordLayout::other_words(capacity),
        least: 0,
        per_token: 4 * records.stride,
        per_output: 4 * records.stride,
    };
    let mut lowering = Lowering {
        program,
        graph,
        capacity,
        target,
        choice: options.choice,
        streamed: options.streamed,
        demand: graph.demand(),
        records,
        pools: PagePools::new(graph, capacity, target)?,
        buffers: Buffers::new(inputs),
        modules: Vec::new(),
        module_of: HashMap::new(),
        dispatches: Vec::new(),
        pending: Vec::new(),
        tuning_keys: Vec::new(),
        node: 0,
        candidate: None,
        grouped: None,
        prepared: None,
        rounded: Default::default(),
        last_rounding: None,
        split_router: None,
        summed_rows: 0,
        split_rows: SplitRows::default(),
    };
    lowering.split_rows = lowering.plan_splits();
    let is_streamed = |index| options.streamed.get(index) == Some(&true);
    let leading = [false, true].map(|is_draft| graph.leading_output(graph.outputs_of(is_draft)));
    let mut top_k: Option<TopK> = None;
    for (index, node) in program.nodes().filter(|(_, node)| !node.op.is_leaf()) {
        // A dispatch cannot span a segment on another device, or an upload.
        let between = graph.nodes().get(lowering.node + 1..index).unwrap_or(&[]);
        if is_streamed(index)
            || is_streamed(lowering.node)
            || !between.iter().all(|n| n.op.is_leaf())
        {
            lowering.flush();
        }
        // A step may skip either node, so they share no scratch buffer's content. They still share a
        // dispatch if only a step with no output tokens tells them apart.
        let (last, next) = (lowering.demand[lowering.node], lowering.demand[index]);
        if last.outputs != next.outputs {
            lowering.flush();
        }
        if last != next {
            lowering.grouped = None;
        }
        lowering.node = index;
        lowering.buffers.streamed_node = is_streamed(index).then_some(index);
        lowering.node(node)?;
        if let Some(&output) = node.results.iter().find(|it| leading.contains(it)) {
            // Both use one buffer.
            let all = top_k.into_iter().chain([lowering.top_k(output)]);
            top_k = all.min_by_key(|it| it.outputs);
        }
    }
    lowering.flush();
    let (buffers, bounds) = (lowering.buffers).finish(capacity.step, target.binding_bytes)?;
    Ok(Blueprint {
        bounds,
        buffers,
        modules: lowering.modules,
        dispatches: lowering.dispatches,
        tuning_keys: lowering.tuning_keys,
        top_k,
        split_rows: lowering.split_rows,
    })
}

struct Lowering<'a> {
    program: &'a Program,
    graph: &'a Graph,
    capacity: &'a Capacity,
    target: &'a GpuTarget,
    choice: ScheduleChoice<'a>,
    streamed: &'a [bool],
    /// For each node, the steps that need it.
    demand: Vec<Demand>,
    records: RecordLayout,
    pools: PagePools,
    buffers: Buffers,
    modules: Vec<ShaderModule>,
    module_of: HashMap<WgslSource, usize>,
    dispatches: Vec<Dispatch>,
    pending: Vec<emit::PendingKernel>,
    tuning_keys: Vec<TuningKey>,
    /// The index of the node that is being lowered.
    node: usize,
    candidate: Option<Candidate>,
    /// The choice of experts that [`ScratchKind::Grouped`] is sorted by, the size of its jobs, and
    /// the candidate that sorted it.
    grouped: Option<(Value, usize, Option<Candidate>)>,
    /// The node, the candidate and the format of the GEMM input that [`ScratchKind::Prepared`]
    /// holds.
    prepared: Option<(usize, Option<Candidate>, gemm::InputFormat)>,
    rounded: rounding::RoundedBuffers,
    /// The node, the candidate and the batch size of the last GEMV whose input got a dispatch to
    /// round it.
    last_rounding: Option<(usize, Option<Candidate>, usize)>,
    /// What the last matmul has left for the next node, a router, to finish.
    split_router: Option<experts::SplitRouter>,
    /// Up to how many rows the last matmul does the work of the next node, a sum.
    summed_rows: usize,
    split_rows: SplitRows,
}

impl<'a> Lowering<'a> {
    /// Whether a node runs on this device in steps of every size.
    fn is_resident(&self, node: usize) -> bool {
        self.program.has_node(node) && self.streamed.get(node) != Some(&true)
    }

    /// Returns the next node that is not a leaf, if it runs on this device whenever this one does.
    fn next_node(&self) -> Option<&'a Node> {
        let mut later = self.graph.nodes().iter().enumerate().skip(self.node + 1);
        let (index, node) = later.find(|(_, node)| !node.op.is_leaf())?;
        let goes_with = self.is_resident(self.node)
            && self.is_resident(index)
            && self.demand[index] == self.demand[self.node];
        goes_with.then_some(node)
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        let result = node.results[0];
        match &node.op {
            Op::Input(_) | Op::FloatInput(_) | Op::Angles(_) | Op::Weight(_) | Op::Param(_) => {}
            Op::Cache(_) | Op::Slot(_) => {}
            Op::Gather(op) => self.gather(op, result)?,
            Op::Select(op) => self.select(op, result),
            Op::Slice(op) => self.slice(op, result),
            Op::Concat(op) => self.concat(op, result),
            Op::Unfold(op) => self.unfold(op, result),
            Op::Map(op) => self.map(op, result),
            Op::Norm(op) => self.norm(op, result),
            Op::Rope(op) => self.rope(op, result),
            Op::Hadamard(op) => self.hadamard(op, result),
            Op::Write(op) => self.write(op, result),
            Op::MatMul(op) => self.matmul(op, &node.results)?,
            Op::Attention(op) => self.attention(op, result),
            Op::Route(op) if op.given.is_some() => self.route_given(op, &node.results),
            Op::Route(op) => self.route(op, result, node.results[1]),
            Op::Sum(op) => self.sum(op, result),
            Op::Conv(op) => self.conv(op, result),
            Op::SsmScan(op) => self.ssm_scan(op, result),
            Op::DeltaRule(op) => self.delta_rule(op, result),
            Op::NgramLookup(op) => self.ngram_lookup(op, result)?,
            Op::Mix(op) => self.mix(op, result),
            Op::Sinkhorn(op) => self.sinkhorn(op, result),
            Op::Mean(op) => self.mean(op, result),
            Op::Pool(op) => self.pool(op, result),
            Op::Indexer(op) => self.indexer(op, result),
            Op::SparseAttention(op) => self.sparse_attention(op, result),
        }
        Ok(())
    }

    /// The shape of a value that is rows, or of what is written to a cache.
    fn shape(&self, value: Value) -> Rows {
        let ty = self.graph[value];
        ty.rows().unwrap_or(Rows {
            dtype: kiln_ir::Dtype::F32,
            count: kiln_ir::Dim::TOKENS,
            width: ty.width(),
        })
    }

    /// Returns where a value's rows are: in a buffer of the allocation, or in the step's records.
    fn view(&mut self, value: Value) -> View {
        let shape = self.shape(value);
        match self.program.allocation.buffer(value) {
            Some(index) => self.scratch(ScratchKind::Allocated(index), shape),
            None => {
                let start = self
                    .records
                    .start(value)
                    .expect("rows are computed or an input");
                self.input(start, shape.width)
            }
        }
    }

    fn input(&self, start: usize, width: usize) -> View {
        let (buffer, stride) = (BufferId::INPUTS, self.records.stride);
        View {
            buffer,
            start,
            stride,
            width,
        }
    }

    fn scratch(&mut self, scratch: ScratchKind, shape: Rows) -> View {
        View::dense(
            self.buffers.rows(scratch, shape.count, shape.width),
            shape.width,
        )
    }

    /// How many experts the router that gives `choices` chooses among.
    fn expert_count(&self, choices: Value) -> usize {
        match self.graph.op_of(choices) {
            Op::Route(route) => self.graph[route.logits].width(),
            _ => unreachable!("the typing rules let only a router choose experts"),
        }
    }

    fn vector(&self, value: Value) -> Vector {
        Vector(value, self.graph[value].width())
    }

    fn matrix(&self, value: Value, order: RowOrder) -> Result<GpuMatrix> {
        match self.graph.op_of(value) {
            Op::Weight(weight) => GpuMatrix::new(weight, order),
            _ => Err(Error::Corrupt("a matrix is not a weight".into())),
        }
    }
}
