//! What the backends' tests share.

use super::{ConformanceCase, Tolerance};
use crate::{Backend, Capacity, Program, Weights};

pub type Load<'a> = dyn Fn(&Program, &Weights, &Capacity) -> Box<dyn Backend> + 'a;

impl ConformanceCase {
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
                    panic!("{} (fused: {fuse}): {fault}", self.spec.name);
                }
            }
        }
    }
}

#[test]
fn fusion_and_chunking_keep_the_meaning_of_every_case() {
    use kiln_ir::{Graph, Interpreter};

    for case in super::cases().into_iter().map(ConformanceCase::new) {
        let fused = case.program(true).graph;
        assert_eq!(fused.to_string().parse::<Graph>().unwrap(), fused);
        let tensor = |name: &str| case.tensors.decoded(name);
        let mut interpreter = Interpreter::new(&fused, case.capacity.context, tensor);
        let actual = case.feed(case.spec.steps, |step| interpreter.run(step));
        assert!(actual == case.expected(), "{}", case.spec.name);
    }
}
