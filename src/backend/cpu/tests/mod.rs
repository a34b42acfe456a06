mod models;
mod state;

use super::{Cpu, Options, Tier};
use crate::backend::trial::{Tolerance, Trial, cases};
use crate::backend::{Backend, Capacity, Program, Weights};

/// Float products add in another order; quantised ones also round their input to bytes.
const TOLERANCE: Tolerance = Tolerance {
    float: 2e-3,
    quantised: 6e-2,
};

fn on(tier: Tier, threads: usize) -> impl Fn(&Program, &Weights, &Capacity) -> Box<dyn Backend> {
    move |program, weights, capacity| {
        let options = Options {
            tier,
            ..Options::with_threads(threads)
        };
        Box::new(Cpu::load(options, program, weights, capacity).unwrap())
    }
}

#[test]
fn every_kernel_matches_the_interpreter_on_every_instruction_set() {
    for trial in cases().into_iter().map(Trial::new) {
        let expected = trial.expected();
        for tier in Tier::available() {
            trial.check(&expected, &TOLERANCE, &on(tier, 2));
        }
    }
}

#[test]
fn results_are_bit_identical_across_chunks_companions_and_threads() {
    for trial in cases().into_iter().map(Trial::new) {
        assert_invariant(&trial);
    }
}

fn assert_invariant(trial: &Trial) {
    let steps = trial.case.steps;
    let [first, second] = [0, 1].map(|s| steps.iter().map(|step| step[s]).sum::<usize>());
    let mut one_by_one = [vec![[1, 0]; first], vec![[0, 1]; second]].concat();
    if trial.case.text.contains("bidirectional") {
        one_by_one = vec![[first, 0], [0, second]];
    }
    let results =
        [(1, steps), (3, &one_by_one), (2, &[[first, second]])].map(|(threads, steps)| {
            let mut cpu = trial.load(true, &on(Tier::available()[0], threads));
            trial.feed(steps, |step| cpu.run(step).unwrap().to_vec())
        });
    assert!(
        results[0] == results[1] && results[0] == results[2],
        "{}",
        trial.case.name
    );
}
