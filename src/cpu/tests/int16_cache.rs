//! The f16 caches that x86 keeps as int16, at the limits of their range and in saved states.

use kiln_backend::conformance::{ConformanceCase, RunStep, case};
use kiln_backend::{Backend, Place};
use kiln_cpu::InstructionSet;
use kiln_ir::PAGE;

use super::{assert_invariant, on, tolerance};

const STEPS: &[[usize; 2]] = &[[1, 0], [2, 1], [70, 5], [60, 1], [1, 1]];

/// Attention of one head, whose queries, keys and values are expressions in `%x`.
fn attention(dim: usize, [q, k, v]: [&str; 3], scale: f32) -> ConformanceCase {
    let body = format!(
        "%q = map({q}) %k = map({k}) %v = map({v})
        %k0 = cache(heads=1, dim={dim}) %k1 = write(%k, to=%k0)
        %v0 = cache(heads=1, dim={dim}) %v1 = write(%v, to=%v0)
        %y = attention(%q, %k1, %v1, value_dim={dim}, scale={scale:e})"
    );
    ConformanceCase::new(case(&format!("{dim} {q} {k} {v}"), dim, STEPS, &body))
}

fn extremes() -> Vec<ConformanceCase> {
    // The largest f16 under a power of two has the largest code.
    let (full, negative) = ("add(mul(%x, 0.0), 1.9990234)", "sub(mul(%x, 0.0), 65504.0)");
    vec![
        // Each query has itself as a key, which is the largest score.
        attention(64, ["%x", "%x", "%x"], 0.1),
        attention(1024, ["%x", "%x", "%x"], 0.002),
        // Equal probabilities of equal values are the largest weighted sum.
        attention(128, [full, full, full], 1.0),
        attention(576, [full, negative, negative], 1e-9),
        attention(18, ["mul(%x, 1e6)", "mul(%x, 1e-6)", "%x"], 0.2),
        attention(18, ["mul(%x, 0.0)", "mul(%x, 0.0)", "%x"], 0.2),
    ]
}

fn assert_right(case: &ConformanceCase) {
    let expected = case.expected();
    for tier in InstructionSet::available() {
        case.check(&expected, &tolerance(case), &on(tier, 2));
    }
    assert_invariant(case);
}

#[test]
fn no_sum_overflows_and_no_scale_vanishes() {
    extremes().iter().for_each(assert_right);
}

#[test]
fn attention_may_read_the_start_of_each_value() {
    let body = "%k0 = cache(heads=1, dim=64) %k1 = write(%x, to=%k0)
        %v0 = cache(heads=1, dim=64) %v1 = write(%x, to=%v0)
        %y = attention(%x, %k1, %v1, value_dim=20, scale=0.1)";
    assert_right(&ConformanceCase::new(case("start", 64, STEPS, body)));
}

fn pages(case: &ConformanceCase) -> impl Iterator<Item = Place> {
    (0..case.capacity.pages[0] as u32).map(|page| Place::Page { group: 0, page })
}

fn save(case: &ConformanceCase, cpu: &mut dyn Backend) -> Vec<u8> {
    let mut bytes = Vec::new();
    pages(case).for_each(|page| cpu.save(page, &mut bytes).unwrap());
    bytes
}

fn restored(case: &ConformanceCase, tier: InstructionSet, mut bytes: &[u8]) -> Box<dyn Backend> {
    let mut cpu = case.load(true, &on(tier, 2));
    pages(case).for_each(|page| cpu.restore(page, &mut bytes).unwrap());
    cpu
}

#[test]
fn a_saved_state_is_plain_f16_and_restores_to_the_bit() {
    let (best, plain) = (InstructionSet::available()[0], "portable".parse().unwrap());
    for case in extremes() {
        let mut cpu = case.load(true, &on(best, 2));
        let expected = case.feed(STEPS, |step| cpu.run(step).unwrap());
        let moving = |tiers: [InstructionSet; 2]| {
            let (mut cpu, mut tiers) = (case.load(true, &on(tiers[0], 2)), tiers.iter().cycle());
            case.feed(STEPS, |step| {
                let layout = cpu.state_layout();
                cpu = restored(&case, *tiers.next().unwrap(), &save(&case, &mut *cpu));
                assert_eq!(cpu.state_layout(), layout);
                cpu.run(step).unwrap()
            })
        };
        assert!(moving([best, best]) == expected, "{}", case.spec.name);
        // The portable kernels keep f16 as it is saved.
        let (mixed, expected) = (moving([plain, best]).concat(), expected.concat());
        let largest = expected.iter().fold(0.0, |most, x| x.abs().max(most));
        assert!((mixed.iter().zip(expected)).all(|(a, b)| (a - b).abs() < 1e-3 * largest));
    }
}

#[test]
fn what_another_sequence_left_in_a_page_changes_nothing() {
    let case = attention(64, ["%x", "%x", "%x"], 0.1);
    let nans = vec![0xff; case.capacity.pages[0] * 2 * PAGE * 2 * 64];
    for tier in InstructionSet::available() {
        let mut cpus = [case.load(true, &on(tier, 2)), restored(&case, tier, &nans)];
        let [clean, used] = (cpus.each_mut()).map(|it| case.feed(STEPS, |s| it.run(s).unwrap()));
        assert!(clean == used, "{}", tier.name());
    }
}

#[test]
fn a_key_or_value_that_is_not_a_number_shows_in_the_result() {
    let nan = "sqrt(sub(mul(%x, 0.0), 1.0))";
    for inputs in [[nan, "%x", "%x"], ["%x", nan, "%x"], ["%x", "%x", nan]] {
        let case = attention(64, inputs, 0.1);
        let mut cpu = case.load(true, &on(InstructionSet::available()[0], 2));
        let results = case.feed(STEPS, |step| cpu.run(step).unwrap()).concat();
        assert!(results.iter().all(|x| x.is_nan()), "{inputs:?}");
    }
}
