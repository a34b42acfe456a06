//! Cuts a graph into runs of nodes that are on one device, and finds what has to cross between them.

use std::collections::HashSet;
use std::ops::Range;

use kiln_ir::{Graph, Node, Op, Stack, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Seat {
    Cpu,
    /// Its index among those in use.
    Gpu(usize),
}

/// Where each node runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// That of a leaf means nothing: it is wherever it is read.
    pub seats: Vec<Seat>,
    /// The nodes on the CPU that the `host` takes over in a long step, weights and all.
    pub guests: Vec<bool>,
    pub host: Seat,
    /// The fewest tokens of such a step.
    pub long_step: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub seat: Seat,
    pub nodes: Range<usize>,
    /// Whether its first node is a guest that has weights.
    pub has_guest: bool,
    /// The experts that this guest uses, which an earlier segment exports.
    pub chosen: Option<Value>,
    pub imports: Vec<Value>,
    pub exports: Vec<Value>,
}

impl Segment {
    fn new(seat: Seat, node: usize) -> Self {
        Self {
            seat,
            nodes: node..node + 1,
            has_guest: false,
            chosen: None,
            imports: Vec::new(),
            exports: Vec::new(),
        }
    }

    /// All that leads up to `value`, on one GPU.
    pub fn exporting(graph: &Graph, value: Value) -> Self {
        Self {
            nodes: 0..graph.producer(value) + 1,
            exports: vec![value],
            ..Self::new(Seat::Gpu(0), 0)
        }
    }
}

impl Placement {
    /// Whether `seat` ever runs a node.
    pub fn is_on(&self, seat: Seat, node: usize) -> bool {
        self.seats[node] == seat || (self.guests[node] && seat == self.host)
    }

    pub fn segments(&self, graph: &Graph, is_long: bool) -> Vec<Segment> {
        let (mut segments, mut imported) = (Vec::<Segment>::new(), HashSet::new());
        let kernels = graph.nodes().iter().enumerate();
        for (index, node) in kernels.filter(|(_, node)| !node.op.is_leaf()) {
            let is_guest = is_long && self.guests[index];
            let seat = if is_guest {
                self.host
            } else {
                self.seats[index]
            };
            // Guests share their buffers, so each has to wait for the last to finish.
            let is_weight = |value: &Value| matches!(graph.op_of(*value), Op::Weight(_));
            let has_guest = is_guest && node.operands.iter().any(is_weight);
            match segments.last_mut() {
                Some(last) if last.seat == seat && !has_guest => last.nodes.end = index + 1,
                _ => segments.push(Segment {
                    has_guest,
                    chosen: experts_of(node).filter(|_| has_guest),
                    ..Segment::new(seat, index)
                }),
            }

            let own = segments.len() - 1;
            let is_computed =
                |value: &&Value| graph[**value].rows().is_some() && !graph.op_of(**value).is_leaf();
            for &value in node.operands.iter().filter(is_computed) {
                let source = segments.partition_point(|s| s.nodes.end <= graph.producer(value));
                let crosses = segments[source].seat != seat;
                if crosses && imported.insert((seat, value)) {
                    segments[own].imports.push(value);
                }
                let is_wanted = crosses || segments[own].chosen == Some(value);
                if is_wanted && !segments[source].exports.contains(&value) {
                    segments[source].exports.push(value);
                }
            }
        }
        segments
    }
}

fn experts_of(node: &Node) -> Option<Value> {
    match &node.op {
        Op::MatMul(op) => match op.stack {
            Stack::Experts(experts) => Some(experts),
            Stack::Single | Stack::Heads => None,
        },
        _ => None,
    }
}
