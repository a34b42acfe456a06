//! What the backends' tests share.

use kiln_ir::{Graph, Interpreter};

use super::{Tolerance, Trial, cases};
use crate::backend::{Backend, Capacity, Program, Weights};

pub type Load<'a> = dyn Fn(&Program, &Weights, &Capacity) -> Box<dyn Backend> + 'a;

impl Trial {
    pub fn load(&self, fuse: bool, load: &Load) -> Box<dyn Backend> {
        let program = self.program(fuse);
        load(&program, &self.weights(&program), &self.capacity)
    }

    /// Checks the backend, with and without fusion, and again once its state is stale.
    pub fn check(&self, expected: &[Vec<f32>; 2], tolerance: &Tolerance, load: &Load) {
        for (fuse, rounds) in [(false, 1), (true, 2)] {
            let mut backend = self.load(fuse, load);
            for _ in 0..rounds {
                if let Err(fault) = self.compare(expected, tolerance, &mut *backend) {
                    panic!("{} (fused: {fuse}): {fault}", self.case.name);
                }
            }
        }
    }
}

#[test]
fn fusion_and_chunking_keep_the_meaning_of_every_case() {
    for trial in cases().into_iter().map(Trial::new) {
        let fused = trial.program(true).graph;
        assert_eq!(fused.to_string().parse::<Graph>().unwrap(), fused);
        let tensor = |name: &str| trial.tensors.decoded(name);
        let mut interpreter = Interpreter::new(&fused, trial.capacity.context, tensor);
        let actual = trial.feed(trial.case.steps, |step| interpreter.run(step));
        assert!(actual == trial.expected(), "{}", trial.case.name);
    }
}
