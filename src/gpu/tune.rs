//! Autotuning: finds the fastest schedule of each kernel on an adapter.
//!
//! The model is loaded once, with every candidate of every kernel. Each candidate's result is
//! compared with that of the plain f32 kernel on the same input. Then all are timed in real steps,
//! so that weights come from memory and not from a cache, as they will in use.

use kiln_backend::{
    Backend, Capacity, CheckedStep, Footprint, Inbound, Program, Segment, Tuning, Weights,
};
use kiln_base::Result;
use kiln_base::progress::Progress;
use kiln_base::time::{Duration, Instant};
use kiln_ir::{Bounds, Graph, Op, PAGE, Step, Symbol, Value};

use super::adapter::Adapter;
use super::backend::Gpu;
use super::load::GpuLoadOptions;
use super::schedule::GemvSchedule;

/// The usual step of a prefill.
const PREFILL_TOKENS: usize = 512;
/// The tokens that are taken to be in the cache when a step is timed. With none, attention would be
/// tuned for the one case in which its time does not matter.
const DEPTH: usize = 2048;
/// The largest error allowed, as a fraction of a result's RMS. Quantising activations to int8 costs
/// a few tenths of this.
const MAX_ERROR: f32 = 0.05;
/// A default stays unless another is faster by more than the noise.
const MIN_GAIN: f64 = 1.03;
/// A round is repeated until it has run this many times, or for this long.
const REPEATS: (usize, Duration) = (5, Duration::from_millis(500));

/// What tuning found for one kernel.
pub struct TuningResult {
    pub kernel: String,
    pub winner: String,
    /// The default's time over the winner's.
    pub gain: f64,
    /// The candidates that gave wrong results.
    pub wrong: Vec<String>,
}

pub struct TuningSubject<'a> {
    pub program: &'a Program,
    pub weights: &'a Weights,
    pub vocabulary: usize,
    /// The longest context that the model allows.
    pub positions: usize,
}

/// Tunes a program. The winners are also stored in the adapter's cache, if it has one, for later
/// runs.
pub fn tune(
    adapter: &Adapter,
    subject: TuningSubject,
    progress: &dyn Progress,
) -> Result<(Tuning, Vec<TuningResult>)> {
    let tokens = PREFILL_TOKENS.min(subject.positions);
    let depth = DEPTH.min(subject.positions - tokens);
    let groups = subject.program.graph.cache_groups().len();
    let capacity = Capacity {
        step: Bounds {
            tokens,
            outputs: GemvSchedule::BATCH.min(tokens),
        },
        sequences: 1,
        context: depth + tokens,
        pages: vec![(depth + tokens).div_ceil(PAGE); groups],
        cache_types: Default::default(),
    };
    let program = part_that_fits(adapter, subject.program, &capacity);
    let segments: Vec<_> = (program.nodes())
        .flat_map(|(index, _)| checked_values(&program, index))
        .map(|value| exporting(&program.graph, value))
        .collect();
    let options = GpuLoadOptions {
        segments: &segments,
        has_every_candidate: true,
        progress,
        ..GpuLoadOptions::default()
    };
    let mut gpu = Gpu::load(adapter, &program, subject.weights, &capacity, options)?;
    gpu.start_timing(Instant::now())?;

    let (mut results, bounds) = (Vec::new(), gpu.limits().bounds);
    let mut is_untuned: Vec<_> = gpu
        .tuning_keys
        .iter()
        .map(|key| key.candidates.len() > 1)
        .collect();
    for (tokens, outputs) in [
        (1, 1),
        (GemvSchedule::BATCH, GemvSchedule::BATCH),
        (PREFILL_TOKENS, 1),
    ] {
        let tokens = tokens.min(bounds.tokens);
        let outputs = outputs.min(bounds.outputs).min(tokens);
        let mut rng = fastrand::Rng::with_seed(0);
        let random = (0..tokens).map(|_| rng.usize(..subject.vocabulary) as u32);
        let first = Step::first(random.collect(), outputs, groups);
        let mut later = first.clone();
        later.sequences[0].position = depth;
        let table = 0..(depth + tokens).div_ceil(PAGE) as u32;
        later.pages = std::iter::repeat_n(table, groups).flatten().collect();
        let mut tuner = Tuner {
            step: gpu.limits().check(first)?,
            timed_step: gpu.limits().check(later)?,
            gpu: &mut gpu,
            program: &program,
        };
        let mut tuning_keys = tuner.tuning_keys()?;
        tuning_keys.retain(|&key| std::mem::take(&mut is_untuned[key]));
        let (count, each) = (
            tuning_keys.len(),
            if tokens == 1 { "token" } else { "tokens" },
        );
        progress.notice(&format!("Tuning {count} kernels for {tokens} {each}"));
        results.extend(tuner.pick_winners(&tuning_keys)?);
    }

    let winners = results.iter().map(|v| (v.kernel.clone(), v.winner.clone()));
    let tuning = Tuning {
        adapter: adapter.key(),
        schedules: winners.collect(),
    };
    if let Some(Err(error)) =
        (adapter.cache.as_ref()).map(|cache| cache.add_schedules(&tuning.schedules))
    {
        progress.notice(&format!("warning: only the plan keeps the tuning: {error}"));
    }
    Ok((tuning, results))
}

/// Returns the part of the program to tune on: as many of the first layers as half the free memory
/// holds, and all that follows the last attention. Later layers have the same kernels.
fn part_that_fits(adapter: &Adapter, program: &Program, capacity: &Capacity) -> Program {
    let (graph, room) = (
        &program.graph,
        adapter.free_bytes().unwrap_or(usize::MAX) / 2,
    );
    let is_tail = |index: usize| {
        let rows = graph[graph.nodes()[index].results[0]].rows();
        rows.is_some_and(|rows| rows.count.symbol == Symbol::Outputs)
    };
    let mut end = graph.nodes().len();
    loop {
        let part = program.share(|index| index < end || is_tail(index));
        if end == 0 || Footprint::at(&part, capacity).total() <= room {
            return part;
        }
        end = end * 3 / 4;
    }
}

/// Returns the values that show whether a node was right: its own rows, or what is made of them
/// where they cannot be read.
fn checked_values(program: &Program, node: usize) -> Vec<Value> {
    let (graph, mut values) = (&program.graph, Vec::new());
    if !matches!(graph.nodes()[node].op, Op::MatMul(_) | Op::Attention(_)) {
        return values;
    }
    for &result in &graph.nodes()[node].results {
        let mut later = program.nodes().skip_while(|&(index, _)| index <= node);
        let reader = later.find(|(_, reader)| reader.operands.contains(&result));
        let observed = match reader.map(|(_, reader)| reader) {
            // The rows of a sum may never reach memory.
            Some(reader) if matches!(reader.op, Op::Sum(_)) => Some(reader.results[0]),
            reader if graph[result].is_state() => reader.map(|reader| reader.results[0]),
            _ => Some(result),
        };
        values.extend(observed.filter(|value| !values.contains(value)));
    }
    values
}

/// Returns the segment that computes and exports `value`. A router's logits are finished only by the
/// node that routes.
fn exporting(graph: &Graph, value: Value) -> Segment {
    let mut segment = Segment::exporting(graph, value);
    let mut later = graph.nodes().iter().enumerate().skip(segment.nodes.end);
    if let Some((index, node)) = later.find(|(_, node)| !node.op.is_leaf())
        && matches!(node.op, Op::Route(_))
    {
        segment.nodes.end = index + 1;
    }
    segment
}

/// Tunes the kernels that run in one size of step.
struct Tuner<'a> {
    gpu: &'a mut Gpu,
    program: &'a Program,
    /// It starts a sequence, so that it gives the same results each time that it runs.
    step: CheckedStep,
    timed_step: CheckedStep,
}

impl Tuner<'_> {
    /// Runs the nodes before `end`, and returns the time of each tuning key.
    fn time(&mut self, end: usize) -> Result<Vec<Option<Duration>>> {
        self.gpu.take_timings();
        self.gpu
            .submit_segment(&self.timed_step, &Segment::of(0..end), Inbound::default())?;
        self.gpu.wait()?;
        let mut times = vec![None; self.gpu.tuning_keys.len()];
        for (timing, candidate) in self.gpu.timer.iter().flat_map(|timer| &timer.timings) {
            if let Some(candidate) = candidate {
                *times[candidate.key].get_or_insert_default() += timing.duration;
            }
        }
        Ok(times)
    }

    /// The tuning keys of the kernels that run in this step.
    fn tuning_keys(&mut self) -> Result<Vec<usize>> {
        self.gpu.begin(&self.step)?;
        Ok(self.gpu.running_keys())
    }

    fn read_results(&mut self, key: usize) -> Result<Vec<Vec<f32>>> {
        let values = checked_values(self.program, self.gpu.tuning_keys[key].node);
        let read = |value| {
            let segment = exporting(&self.program.graph, value);
            self.gpu
                .submit_segment(&self.step, &segment, Inbound::default())?;
            Ok(self
                .gpu
                .wait()?
                .get(value)
                .expect("it is exported")
                .rows()
                .to_vec())
        };
        values.into_iter().map(read).collect()
    }

    /// Whether each candidate of a tuning key agrees with the plain one.
    fn check(&mut self, key: usize) -> Result<Vec<bool>> {
        let own = &self.gpu.tuning_keys[key];
        let (plain, mut are_right) = (own.plain(), vec![true; own.candidates.len()]);
        self.gpu.table.chosen[key] = plain;
        let expected = self.read_results(key)?;
        for (candidate, is_right) in are_right.iter_mut().enumerate().filter(|it| it.0 != plain) {
            self.gpu.table.chosen[key] = candidate;
            *is_right = (self.read_results(key)?.iter().zip(&expected)).all(|(a, b)| agrees(a, b));
        }
        // The plain candidate is restored, so that later kernels get a correct input.
        self.gpu.table.chosen[key] = plain;
        Ok(are_right)
    }

    fn pick_winners(&mut self, tuning_keys: &[usize]) -> Result<Vec<TuningResult>> {
        let are_right = tuning_keys.iter().map(|&key| self.check(key));
        let are_right = are_right.collect::<Result<Vec<_>>>()?;
        // A GEMM is not bound by memory, so one layer tells as much as all.
        let end = match tuning_keys
            .iter()
            .map(|&key| self.gpu.tuning_keys[key].node)
            .max()
        {
            Some(last) if self.step.tokens.len() > GemvSchedule::BATCH => last + 1,
            _ => usize::MAX,
        };
        // In each round, every kernel tries its next candidate.
        let mut times: Vec<_> =
            (are_right.iter().map(|all| vec![f64::INFINITY; all.len()])).collect();
        for round in 0..are_right.iter().map(Vec::len).max().unwrap_or(0) {
            for (&key, are_right) in tuning_keys.iter().zip(&are_right) {
                let is_in = are_right.get(round) == Some(&true);
                self.gpu.table.chosen[key] = if is_in {
                    round
                } else {
                    self.gpu.tuning_keys[key].plain()
                };
            }
            let started = Instant::now();
            for _ in (0..REPEATS.0).take_while(|&turn| turn < 2 || started.elapsed() < REPEATS.1) {
                let measured = self.time(end)?;
                for (&key, times) in tuning_keys.iter().zip(&mut times) {
                    let best = &mut times[self.gpu.table.chosen[key]];
                    *best = measured[key].map_or(*best, |time| best.min(time.as_secs_f64()));
                }
            }
        }

        let result = |((&key, are_right), times): ((&usize, &Vec<bool>), &Vec<f64>)| {
            let key = &self.gpu.tuning_keys[key];
            let candidates = || (0..times.len()).filter(|&index| are_right[index]);
            let default = candidates().next().unwrap_or(0);
            let fastest = candidates().min_by(|&a, &b| times[a].total_cmp(&times[b]));
            let winner = fastest.filter(|&index| times[default] > MIN_GAIN * times[index]);
            let wrong = key
                .candidates
                .iter()
                .zip(are_right)
                .filter(|(_, is_right)| !**is_right);
            TuningResult {
                kernel: key.name.clone(),
                winner: key.candidates[winner.unwrap_or(default)].clone(),
                gain: winner.map_or(1.0, |winner| times[default] / times[winner]),
                wrong: wrong.map(|(name, _)| name.clone()).collect(),
            }
        };
        Ok(tuning_keys
            .iter()
            .zip(&are_right)
            .zip(&times)
            .map(result)
            .collect())
    }
}

/// Whether the results agree in their RMS error, with no single number far off. A NaN agrees with
/// nothing.
fn agrees(actual: &[f32], expected: &[f32]) -> bool {
    let rms = |numbers: &mut dyn Iterator<Item = f32>| {
        let squares: f64 = numbers.map(|x| f64::from(x).powi(2)).sum();
        (squares / expected.len().max(1) as f64).sqrt() as f32
    };
    let size = rms(&mut expected.iter().copied());
    let pairs = || actual.iter().zip(expected);
    rms(&mut pairs().map(|(a, b)| a - b)) <= MAX_ERROR * size
        && pairs().all(|(a, b)| (a - b).abs() <= 10.0 * MAX_ERROR * size.max(b.abs()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn rounding_agrees_and_one_lost_number_or_a_nan_does_not() {
        let expected: Vec<f32> = (0..4000).map(|i| (i as f32).sin()).collect();
        let mut actual: Vec<_> = expected.iter().map(|x| (x * 64.0).round() / 64.0).collect();
        assert!(super::agrees(&actual, &expected));
        for wrong in [0.0, f32::NAN] {
            actual[8] = wrong;
            assert!(!super::agrees(&actual, &expected));
        }
    }
}
