//! Conformance cases, which compare a backend with the interpreter on small graphs with random
//! weights.

mod cases;
mod check;
mod probe;
mod random;
mod sparse_cases;

use std::ops::Range;
use std::sync::Arc;

use kiln_base::{Error, Result};
use kiln_formats::quant::{Encoding, Format};
use kiln_ir::{
    Bounds, FloatRows, Graph, Input, Interpreter, Mark, Node, Op, PAGE, Sequence, Step, Value,
    passes,
};

use crate::{Backend, Capacity, Program, Readback, TopEntry, Weights};
use random::RandomTensors;

pub use cases::{CaseSpec, all as cases, case, two_outputs};
pub use check::Load;
pub use probe::Probe;

/// The number of rows in the embedding table that each case draws its input from.
const VOCABULARY: u32 = 101;

/// The tokens that each of two sequences adds in each step: one token, a few, and ragged batches
/// that start and end inside pages.
pub const SHORT: &[[usize; 2]] = &[[1, 0], [2, 1], [0, 5], [37, 34], [1, 1], [4, 3]];
pub const LONG: &[[usize; 2]] = &[[70, 3], [1, 1], [200, 61], [290, 2], [0, 1], [1, 0], [3, 2]];

/// The spans of each sequence, for a case that has any: within a page, across two, and side by side.
const SPANS: [Range<usize>; 4] = [2..7, 20..90, 90..93, 101..140];
/// Steps that cut none of them.
const AROUND_SPANS: &[[usize; 2]] = &[[1, 2], [8, 5], [84, 0], [1, 83], [56, 3], [1, 1]];

/// Runs a step from start to end, for checks that have nothing to do meanwhile.
pub trait RunStep {
    /// Returns the whole rows of the wanted outputs, one output after another.
    fn run(&mut self, step: &Step) -> Result<Vec<f32>>;
    /// Returns the top `k` of each row of the first output, or `None` if the backend gives whole
    /// rows.
    fn run_top_k(&mut self, step: &Step, k: usize) -> Result<Option<Vec<TopEntry>>>;
}

impl<B: Backend + ?Sized> RunStep for B {
    fn run(&mut self, step: &Step) -> Result<Vec<f32>> {
        self.submit(&self.limits().check(step.clone())?)?;
        let outputs = self.wait()?.0.into_iter();
        Ok(outputs
            .flat_map(|(_, readback)| readback.rows())
            .copied()
            .collect())
    }

    fn run_top_k(&mut self, step: &Step, k: usize) -> Result<Option<Vec<TopEntry>>> {
        let step = Step {
            top_k: Some(k),
            ..step.clone()
        };
        self.submit(&self.limits().check(step)?)?;
        Ok(match self.wait()?.first() {
            Readback::TopK(entries) => Some(entries.to_vec()),
            Readback::Rows(_) => None,
        })
    }
}

/// The largest error allowed, as a fraction of the root mean square of the expected result.
pub struct Tolerance {
    pub float: f32,
    /// Applies where quantised weights multiply an input that quantising to int8 would change.
    pub quantised: f32,
}

/// A case, with its weights and the steps to run.
pub struct ConformanceCase {
    pub spec: CaseSpec,
    graph: Graph,
    tensors: Arc<RandomTensors>,
    /// Each sequence's tokens.
    texts: [Vec<u32>; 2],
    pub capacity: Capacity,
}

impl ConformanceCase {
    pub fn new(spec: CaseSpec) -> Self {
        let graph: Graph = (spec.text.parse()).unwrap_or_else(|e| panic!("{}: {e}", spec.name));
        let mut rng = fastrand::Rng::with_seed(7);
        let lengths = [0, 1].map(|s| spec.steps.iter().map(|step| step[s]).sum::<usize>());
        let context = lengths[0].max(lengths[1]);
        let tokens = lengths[0] + lengths[1];
        Self {
            tensors: Arc::new(RandomTensors::new(&graph, &mut rng)),
            texts: lengths.map(|len| (0..len).map(|_| rng.u32(..VOCABULARY)).collect()),
            capacity: Capacity {
                step: Bounds {
                    tokens,
                    outputs: tokens,
                },
                sequences: 3,
                cache_types: Default::default(),
                context,
                pages: vec![2 * context.div_ceil(PAGE); graph.cache_groups().len()],
            },
            spec,
            graph,
        }
    }

    pub fn program(&self, fuse: bool) -> Program {
        let fusion = if fuse { passes::FUSE } else { &[] };
        Program::new(passes::run(fusion, self.graph.clone()).unwrap())
    }

    pub fn weights(&self, program: &Program) -> Weights {
        Weights::new(self.tensors.clone(), &program.graph).unwrap()
    }

    /// Feeds the two sequences in the given steps, on shuffled pages, and returns each one's rows.
    pub fn feed(
        &self,
        steps: &[[usize; 2]],
        mut run: impl FnMut(&Step) -> Vec<f32>,
    ) -> [Vec<f32>; 2] {
        (self.try_feed(steps, |step| Ok(run(step)))).expect("no step fails")
    }

    pub fn try_feed(
        &self,
        steps: &[[usize; 2]],
        mut run: impl FnMut(&Step) -> Result<Vec<f32>>,
    ) -> Result<[Vec<f32>; 2]> {
        let mut rng = fastrand::Rng::with_seed(steps.len() as u64);
        let shuffled = |&count: &usize| {
            let mut pages: Vec<_> = (0..count as u32).collect();
            rng.shuffle(&mut pages);
            pages
        };
        let pools: Vec<_> = self.capacity.pages.iter().map(shuffled).collect();
        let (mut done, mut results) = ([0; 2], [Vec::new(), Vec::new()]);
        for counts in steps.iter().filter(|counts| **counts != [0, 0]) {
            let mut step = Step::default();
            for s in (0..2).filter(|&s| counts[s] > 0) {
                let sequence = Sequence {
                    rows: step.tokens.len()..step.tokens.len() + counts[s],
                    position: done[s],
                    slot: 2 - 2 * s,
                    tables: step.pages.len(),
                };
                step.tokens.extend(&self.texts[s][done[s]..sequence.end()]);
                done[s] = sequence.end();
                for pool in &pools {
                    step.pages
                        .extend(&pool[s * pool.len() / 2..][..done[s].div_ceil(PAGE)]);
                }
                step.sequences.push(sequence);
            }
            step.outputs = (0..step.tokens.len() as u32).collect();
            self.add_inputs(&mut step);
            let rows = run(&step)?;
            let (first, second) = rows.split_at(rows.len() / step.tokens.len() * counts[0]);
            results[0].extend(first);
            results[1].extend(second);
        }
        Ok(results)
    }

    fn has_spans(&self) -> bool {
        (self.graph.nodes().iter()).any(|node| node.op == Op::Input(Input::Spans))
    }

    /// Whether a step may end anywhere in a sequence without changing the results.
    pub fn can_be_cut(&self) -> bool {
        let looks_ahead = |node: &Node| match &node.op {
            Op::Attention(op) => op.bidirectional,
            op => matches!(op, Op::Unfold(_)),
        };
        !self.has_spans() && !self.graph.nodes().iter().any(looks_ahead)
    }

    /// Gives rows to every other token, and three positions to each if the graph can tell them
    /// apart. Both follow from the token and its index alone, so they are the same however steps
    /// are cut. So do [`SPANS`], as long as no step cuts one.
    fn add_inputs(&self, step: &mut Step) {
        if self.has_spans() {
            for sequence in &step.sequences {
                let row = |index: usize| index + sequence.rows.start - sequence.position;
                let is_here = |span: &&Range<usize>| {
                    (sequence.position..sequence.end()).contains(&span.start)
                };
                let here = SPANS.iter().filter(is_here);
                let rows = here.map(|span| row(span.start)..row(span.end.min(sequence.end())));
                step.spans.extend(rows);
            }
        }
        let indices: Vec<_> = step.each_position().map(|position| position[0]).collect();
        for input in self.graph.float_inputs() {
            for (row, index) in indices
                .iter()
                .enumerate()
                .filter(|(_, index)| *index % 2 == 0)
            {
                let mut rng =
                    fastrand::Rng::with_seed((index * VOCABULARY + step.tokens[row]).into());
                step.floats.push(FloatRows {
                    input: input.name.clone(),
                    tokens: row..row + 1,
                    numbers: (0..input.width).map(|_| 2.0 * rng.f32() - 1.0).collect(),
                });
            }
        }
        if self
            .graph
            .nodes()
            .iter()
            .any(|node| matches!(&node.op, Op::Angles(op) if !op.axes.is_empty()))
        {
            step.positions = indices
                .iter()
                .map(|index| [index / 6, 3 + index / 3, index % 3])
                .collect();
        }
    }

    /// Returns what the interpreter gives for each sequence, run alone and in one step.
    pub fn expected(&self) -> [Vec<f32>; 2] {
        let tensor = |name: &str| self.tensors.decoded(name);
        let mut interpreter = Interpreter::new(&self.graph, self.capacity.context, tensor);
        let alone = [[self.texts[0].len(), 0], [0, self.texts[1].len()]];
        self.feed(&alone, |step| interpreter.run(step))
    }

    /// Runs the case's steps, and names the first number that is too far off.
    pub fn compare(
        &self,
        expected: &[Vec<f32>; 2],
        tolerance: &Tolerance,
        backend: &mut dyn Backend,
    ) -> Result<()> {
        let actual = self.try_feed(self.spec.steps, |step| backend.run(step))?;
        self.compare_rows(&actual.concat(), &expected.concat(), tolerance)?;
        self.compare_from_marks(&expected[0], tolerance, |step| backend.run(step))
    }

    /// Checks that a sequence goes on from each of a step's marks as if the step had ended there.
    fn compare_from_marks(
        &self,
        expected: &[f32],
        tolerance: &Tolerance,
        mut run: impl FnMut(&Step) -> Result<Vec<f32>>,
    ) -> Result<()> {
        if !(self.graph.nodes().iter()).any(|node| matches!(node.op, Op::Slot(_))) {
            return Ok(());
        }
        let (text, groups) = (&self.texts[0], self.capacity.pages.len());
        let width = expected.len() / text.len();
        let marks = vec![Mark { row: 0, slot: 2 }, Mark { row: 3, slot: 1 }];
        for (tokens, slot, marks) in [
            (0..5, 0, vec![]),
            (5..11, 0, marks),
            (9..13, 1, vec![]),
            (6..13, 2, vec![]),
        ] {
            let mut step = Step::first(text[tokens.clone()].to_vec(), tokens.len(), groups);
            (step.sequences[0].position, step.sequences[0].slot) = (tokens.start, slot);
            step.marks = marks;
            self.add_inputs(&mut step);
            let expected = &expected[tokens.start * width..tokens.end * width];
            self.compare_rows(&run(&step)?, expected, tolerance)?;
        }
        Ok(())
    }

    fn compare_rows(&self, actual: &[f32], expected: &[f32], tolerance: &Tolerance) -> Result<()> {
        let is_quantised = |weight: &Value| {
            matches!(self.graph.op_of(*weight), Op::Weight(weight)
                if matches!(Format::from_name(&weight.format).unwrap().encoding, Encoding::Coded(_)))
        };
        let may_round = |node: &Node| {
            matches!(&node.op, Op::MatMul(op)
                if !matches!(self.graph.op_of(op.x), Op::Gather(_)) && node.operands.iter().any(is_quantised))
        };
        let limit = match self.graph.nodes().iter().any(may_round) {
            true => tolerance.quantised,
            false => tolerance.float,
        };
        let rms = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
        assert!(
            rms > 1e-3 && rms < 1e6,
            "{}: a poor case, with an RMS of {rms}",
            self.spec.name
        );
        assert_eq!(actual.len(), expected.len(), "{}", self.spec.name);
        for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            let is_close = (actual - expected).abs() <= limit * rms.max(expected.abs());
            if !is_close {
                let fault = format!("number {at} is {actual}, not {expected} (RMS {rms})");
                return Err(Error::Device(fault));
            }
        }
        Ok(())
    }
}
