//! Cuts a graph into runs of nodes that are on one device, and finds what has to cross between them.

use std::collections::HashSet;
use std::ops::Range;

use kiln_ir::{Graph, Node, Op, Stack, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeviceId {
    Cpu,
    /// Its index among those in use.
    Gpu(usize),
}

/// Where each node runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// That of a leaf means nothing: it is wherever it is read.
    pub devices: Vec<DeviceId>,
    /// The nodes on the CPU that the `host` takes over in a long step, weights and all.
    pub streamed: Vec<bool>,
    pub host: DeviceId,
    /// The fewest tokens of such a step.
    pub long_step: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub device: DeviceId,
    pub nodes: Range<usize>,
    /// Whether its first node is a guest that has weights.
    pub is_streamed: bool,
    /// The experts that this guest uses, which an earlier segment exports.
    pub chosen: Option<Value>,
    pub imports: Vec<Value>,
    pub exports: Vec<Value>,
}

impl Segment {
    fn new(device: DeviceId, node: usize) -> Self {
        Self {
            device,
            nodes: node..node + 1,
            is_streamed: false,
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
            ..Self::new(DeviceId::Gpu(0), 0)
        }
    }
}

impl Placement {
    /// Whether `device` ever runs a node.
    pub fn is_on(&self, device: DeviceId, node: usize) -> bool {
        self.devices[node] == device || (self.streamed[node] && device == self.host)
    }

    pub fn segments(&self, graph: &Graph, is_long: bool) -> Vec<Segment> {
        let (mut segments, mut imported) = (Vec::<Segment>::new(), HashSet::new());
        let kernels = graph.nodes().iter().enumerate();
        for (index, node) in kernels.filter(|(_, node)| !node.op.is_leaf()) {
            let is_streamed = is_long && self.streamed[index];
            let device = if is_streamed {
                self.host
            } else {
                self.devices[index]
            };
            // Guests share their buffers, so each has to wait for the last to finish.
            let is_weight = |value: &Value| matches!(graph.op_of(*value), Op::Weight(_));
            let is_streamed = is_streamed && node.operands.iter().any(is_weight);
            match segments.last_mut() {
                Some(last) if last.device == device && !is_streamed => last.nodes.end = index + 1,
                _ => segments.push(Segment {
                    is_streamed,
                    chosen: experts_of(node).filter(|_| is_streamed),
                    ..Segment::new(device, index)
                }),
            }

            let own = segments.len() - 1;
            let is_computed =
                |value: &&Value| graph[**value].rows().is_some() && !graph.op_of(**value).is_leaf();
            for &value in node.operands.iter().filter(is_computed) {
                let source = segments.partition_point(|s| s.nodes.end <= graph.producer(value));
                let crosses = segments[source].device != device;
                if crosses && imported.insert((device, value)) {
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
