//! Turns a program into a [`Blueprint`] for a target. It needs no device and no weight data.

mod attention;
mod buffers;
mod cache;
mod epilogue;
mod experts;
mod kernel;
mod product;
mod recurrent;
mod rows;

use std::collections::HashMap;

use kiln_ir::{Graph, Node, Op, Rows, Value};

use super::blueprint::{Blueprint, BufferId, Dispatch, Extent, Launch, Module, Size};
use super::matrix::{Matrix, RowOrder};
use super::records::RecordLayout;
use super::schedule::SPLIT_ROWS;
use super::target::Target;
use super::wgsl::{Source, template};
use crate::backend::{Capacity, Program};
use crate::error::{Error, Result};
use buffers::{Buffers, Scratch};
use cache::Pools;
use kernel::{Binding, Kernel, Vector, View};

pub fn lower(program: &Program, capacity: &Capacity, target: &Target) -> Result<Blueprint> {
    let graph = &program.graph;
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
        records,
        pools: Pools::new(graph, capacity, target)?,
        buffers: Buffers::new(inputs),
        modules: Vec::new(),
        module_of: HashMap::new(),
        dispatches: Vec::new(),
        grouped: None,
        split_rows: SPLIT_ROWS,
    };
    for node in graph.nodes() {
        lowering.node(node)?;
    }
    let result = lowering.view(graph.result()).buffer;
    let (buffers, bounds) = (lowering.buffers).finish(capacity.step, target.binding_bytes)?;
    Ok(Blueprint {
        bounds,
        buffers,
        modules: lowering.modules,
        dispatches: lowering.dispatches,
        result,
        split_rows: lowering.split_rows,
    })
}

struct Lowering<'a> {
    program: &'a Program,
    graph: &'a Graph,
    capacity: &'a Capacity,
    target: &'a Target,
    records: RecordLayout,
    pools: Pools,
    buffers: Buffers,
    modules: Vec<Module>,
    module_of: HashMap<Source, usize>,
    dispatches: Vec<Dispatch>,
    /// The choice of experts that [`Scratch::Grouped`] is sorted by.
    grouped: Option<Value>,
    split_rows: usize,
}

impl Lowering<'_> {
    fn node(&mut self, node: &Node) -> Result<()> {
        let result = node.results[0];
        match &node.op {
            Op::Input(_) | Op::Angles(_) | Op::Weight(_) | Op::Param(_) => {}
            Op::Cache(_) | Op::Slot(_) => {}
            Op::Gather(op) => self.gather(op, result)?,
            Op::Select(op) => self.select(op, result),
            Op::Slice(op) => self.slice(op, result),
            Op::Concat(op) => self.concat(op, result),
            Op::Map(op) => self.map(op, result),
            Op::Norm(op) => self.norm(op, result),
            Op::Rope(op) => self.rope(op, result),
            Op::Write(op) => self.write(op, result),
            Op::MatMul(op) => self.matmul(op, &node.results)?,
            Op::Attention(op) => self.attention(op, result),
            Op::Route(op) => self.route(op, result, node.results[1]),
            Op::Sum(op) => self.sum(op, result),
            Op::Conv(op) => self.conv(op, result),
            Op::SsmScan(op) => self.ssm_scan(op, result),
            Op::DeltaRule(op) => self.delta_rule(op, result),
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

    /// Where a value that is rows lies.
    fn view(&mut self, value: Value) -> View {
        let shape = self.shape(value);
        match self.program.allocation.buffer(value) {
            Some(index) => self.scratch(Scratch::Allocated(index), shape),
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

    fn scratch(&mut self, scratch: Scratch, shape: Rows) -> View {
        View::dense(
            self.buffers.rows(scratch, shape.count, shape.width),
            shape.width,
        )
    }

    fn vector(&self, value: Value) -> Vector {
        Vector(value, self.graph[value].width())
    }

    fn matrix(&self, value: Value, order: RowOrder) -> Result<Matrix> {
        match self.graph.op_of(value) {
            Op::Weight(weight) => Matrix::new(weight, order),
            _ => Err(Error::Corrupt("a matrix is not a weight".into())),
        }
    }

    /// Appends a dispatch of `kernel`, on the grid that `grid` gives for each step.
    fn dispatch(&mut self, mut kernel: Kernel, grid: impl Fn(&Extent) -> Launch + Send + 'static) {
        if !kernel.io.vectors.is_empty() {
            kernel.io.buffers.push(Binding {
                buffer: self.buffers.vectors(&kernel.io.vectors),
                name: "params".into(),
                element: "vec4f",
                is_written: false,
            });
        }
        let (bindings, mut source) = (kernel.io.buffers, kernel.source);
        for (
            slot,
            Binding {
                name,
                element,
                is_written,
                ..
            },
        ) in (1..).zip(&bindings)
        {
            let access = if *is_written { "read_write" } else { "read" };
            source.code(format!(
                "@group(0) @binding({slot}) var<storage, {access}> {name}: array<{element}>;"
            ));
        }
        source
            .flag(
                "SUBGROUPS",
                kernel.has_teams && self.target.subgroups.is_some(),
            )
            .int("THREADS", kernel.threads)
            .include(template!("entry"));

        let module = *self.module_of.entry(source).or_insert_with_key(|source| {
            self.modules.push(Module {
                name: format!("{:02}-{}", self.modules.len(), kernel.name),
                source: source.clone(),
                writes: bindings.iter().map(|binding| binding.is_written).collect(),
            });
            self.modules.len() - 1
        });
        self.dispatches.push(Dispatch {
            module,
            buffers: bindings.iter().map(|binding| binding.buffer).collect(),
            grid: Box::new(grid),
        });
    }
}
