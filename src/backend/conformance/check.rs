//! The conformance checks that the tests of every backend call.

use kiln_ir::{Interpreter, OutputSet, Step};

use super::{ConformanceCase, RunStep, Tolerance};
use crate::{Backend, Capacity, Program, Weights};

pub type Load<'a> = dyn Fn(&Program, &Weights, &Capacity) -> Box<dyn Backend> + 'a;

impl ConformanceCase {
    pub fn load(&self, fuse: bool, load: &Load) -> Box<dyn Backend> {
        let program = self.program(fuse);
        load(&program, &self.weights(&program), &self.capacity)
    }

    /// Checks that a graph with two outputs gives the same numbers for each, whether a step wants
    /// it alone or together with the other.
    pub fn check_each_set_of_outputs(&self, backend: &mut dyn Backend) {
        let step = |wanted| Step {
            wanted,
            ..Step::first(vec![5, 9, 2], 2, self.capacity.pages.len())
        };
        let sets = [OutputSet::FIRST, OutputSet::NONE.with(1), OutputSet::all(2)];
        let [first, second, both] = sets.map(|wanted| backend.run(&step(wanted)).unwrap());
        assert!([first, second].concat() == both);
        let tensor = |name: &str| self.tensors.decoded(name);
        let expected =
            Interpreter::new(&self.graph, self.capacity.context, tensor).run(&step(sets[2]));
        assert_eq!(both.len(), expected.len());
        assert!(
            both.iter()
                .zip(expected)
                .all(|(a, b)| (a - b).abs() <= 2e-3 * b.abs().max(1.0))
        );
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
fn rotated_caches_give_the_same_attention() {
    use kiln_ir::CacheRole::{Keys, Values};
    let caches = "%k_rows = slice(%x, start=0, width=96)
        %v_rows = slice(%x, start=90, width=64)
        %k0 = cache(heads=1, dim=96) %k = write(%k_rows, to=%k0)
        %v0 = cache(heads=1, dim=64) %v = write(%v_rows, to=%v0)";
    let summaries = "%s0 = cache(heads=1, dim=96, stride=4) %s = write(%k_rows, to=%s0)
        %y = sparse_attention(%x, [(%k, %k), (%s, %s, block=4)], value_dim=96, scale=0.1)";
    let indexed = "%picks = indexer(%x, %k, scoring=lightning, top=4)
        %y = attention(%x, %k, %v, value_dim=64, scale=0.1)";
    let dense =
        |values, dim| format!("%y = attention(%x, %k, %{values}, value_dim={dim}, scale=0.1)");
    for (body, role, sizes) in [
        (&*dense("v", 64), Keys, &[32, 32][..]),
        (&dense("v", 64), Values, &[64, 64]),
        (&dense("k", 48), Keys, &[16, 16, 16]),
        (&dense("k", 40), Keys, &[]),
        (summaries, Keys, &[32, 32, 32]),
        (indexed, Keys, &[]),
    ] {
        let spec = super::case("rotated", 192, super::SHORT, &format!("{caches}\n{body}"));
        let mut case = ConformanceCase::new(spec);
        let expected = case.expected().concat();
        case.graph = kiln_ir::passes::rotate_caches(&case.graph, |own| own == role).unwrap();
        let transforms = case.graph.nodes().iter().filter_map(|node| match &node.op {
            kiln_ir::Op::Hadamard(op) => Some(op.size),
            _ => None,
        });
        assert_eq!(transforms.collect::<Vec<_>>(), sizes, "{body}");
        // Rounding to f16 is all that differs.
        let close = Tolerance {
            float: 1e-2,
            quantised: 0.0,
        };
        (case.compare_rows(&case.expected().concat(), &expected, &close)).unwrap();
    }
}

#[test]
fn fusion_and_chunking_keep_the_meaning_of_every_case() {
    for case in super::cases().into_iter().map(ConformanceCase::new) {
        let fused = case.program(true).graph;
        assert_eq!(fused.to_string().parse::<kiln_ir::Graph>().unwrap(), fused);
        let tensor = |name: &str| case.tensors.decoded(name);
        let mut interpreter = Interpreter::new(&fused, case.capacity.context, tensor);
        let actual = case.feed(case.spec.steps, |step| interpreter.run(step));
        assert!(actual == case.expected(), "{}", case.spec.name);
        let exact = Tolerance {
            float: 0.0,
            quantised: 0.0,
        };
        (case.compare_from_marks(&actual[0], &exact, |step| Ok(interpreter.run(step)))).unwrap();
    }
}
