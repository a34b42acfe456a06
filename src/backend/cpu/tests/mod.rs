mod models;
mod state;

use super::{Cpu, Options, Tier};
use crate::backend::trial::{Case, Tolerance, Trial, cases};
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

fn assert_kernels_match_the_interpreter(tiers: &[Tier]) {
    for trial in cases().into_iter().map(Trial::new) {
        let expected = trial.expected();
        for &tier in tiers {
            trial.check(&expected, &TOLERANCE, &on(tier, 2));
        }
    }
}

#[test]
fn every_kernel_matches_the_interpreter_on_every_instruction_set() {
    assert_kernels_match_the_interpreter(Tier::available().split_last().unwrap().1);
}

#[test]
fn every_portable_kernel_matches_the_interpreter() {
    assert_kernels_match_the_interpreter(&["portable".parse().unwrap()]);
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

#[test]
fn the_input_of_a_product_gets_its_memory_at_load_where_a_lack_is_an_error() {
    let has_stack = |case: &Case| case.text.contains("stack=") && !case.text.contains("attention");
    let trials = Vec::from_iter(cases().into_iter().filter(has_stack).map(Trial::new));
    assert!(trials.len() > 1);
    for trial in trials {
        let (program, options) = (trial.program(true), Options::with_threads(1));
        let mut cpu =
            Cpu::load(options, &program, &trial.weights(&program), &trial.capacity).unwrap();
        let all = [0, 1].map(|s| trial.case.steps.iter().map(|step| step[s]).sum());
        let room = cpu.staging.room();
        trial.feed(&[all], |step| cpu.run(step).unwrap().to_vec());
        assert_eq!(cpu.staging.room(), room, "{}", trial.case.name);
    }
    let error = super::Scratch::with_room(usize::MAX / 4).err().unwrap();
    assert!(error.to_string().contains("lower -c or -b"));
}
