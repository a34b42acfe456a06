//! The CPU backend against the interpreter.

mod int16_cache;
mod pipeline;
mod pool;
mod state;

use kiln_backend::conformance::{
    CaseSpec, ConformanceCase, RunStep, SHORT, Tolerance, case, cases,
};
use kiln_backend::{Backend, Capacity, Program, Weights};
use kiln_cpu::{CpuDevice, CpuOptions, InstructionSet};

/// Float products add in another order, and quantised ones also round their input to bytes.
fn tolerance(case: &ConformanceCase) -> Tolerance {
    // The last bit of a key can decide how it rounds to f16.
    let has_cache = case.spec.text.contains("cache(");
    Tolerance {
        float: if has_cache { 2e-3 } else { 2e-5 },
        quantised: 6e-2,
    }
}

fn on(
    tier: InstructionSet,
    threads: usize,
) -> impl Fn(&Program, &Weights, &Capacity) -> Box<dyn Backend> {
    move |program, weights, capacity| {
        let options = CpuOptions {
            tier,
            ..CpuOptions::with_threads(threads)
        };
        Box::new(
            CpuDevice::new(options)
                .load(program, weights, capacity)
                .unwrap(),
        )
    }
}

fn assert_kernels_match_the_interpreter(tiers: &[InstructionSet]) {
    for case in cases().into_iter().map(ConformanceCase::new) {
        let expected = case.expected();
        for &tier in tiers {
            case.check(&expected, &tolerance(&case), &on(tier, 2));
        }
    }
}

#[test]
fn every_kernel_matches_the_interpreter_on_every_instruction_set() {
    assert_kernels_match_the_interpreter(InstructionSet::available().split_last().unwrap().1);
}

#[test]
fn heads_that_span_tiles_of_several_widths_match_the_interpreter() {
    let delta = |value_dim: usize, decays: usize| {
        let body = format!(
            "%qkv = slice(%x, start=0, width={})
            %g = slice(%x, start=3, width={decays})
            %b = slice(%x, start=9, width=1)
            %decay = map(mul(softplus(%g), -0.2))
            %beta = map(sigmoid(%b))
            %s0 = slot(width={})
            %y, %s1 = delta_rule(%qkv, decay=%decay, beta=%beta, slot=%s0,
                shape=(heads=1, key_heads=1, key_dim=5, value_dim={value_dim}), eps=1e-6)",
            10 + value_dim,
            5 * value_dim,
        );
        case("wide-delta-rule", 110, SHORT, &body)
    };
    let latent = "%old = cache(heads=1, dim=110)
        %kv = write(%x, to=%old)
        %y = attention(%x, %kv, %kv, value_dim=103, scale=0.02)";
    let latent = case("wide-latent", 110, SHORT, latent);
    for case in [delta(55, 1), delta(85, 5), latent].map(ConformanceCase::new) {
        let expected = case.expected();
        for tier in InstructionSet::available() {
            case.check(&expected, &tolerance(&case), &on(tier, 2));
        }
        assert_invariant(&case);
    }
}

#[test]
fn int16_products_are_as_close_as_f16_and_the_same_on_every_instruction_set() {
    // A row times itself is the largest sum that two runs can have. The last run is not whole.
    let body = r#"@w = weight("w", "f16", rows=45, cols=300)
        @b = weight("b", "bf16", rows=37, cols=300)
        %rows = gather(@w, %tokens)
        %own = matmul(%rows, by=[([@w])])
        %other = matmul(%x, by=[([@b])])
        %y = concat(%own, %other)"#;
    let case = ConformanceCase::new(case("int16", 300, SHORT, body));
    let load = |tier, allows_int16, may_copy| {
        move |program: &Program, weights: &Weights, capacity: &Capacity| -> Box<dyn Backend> {
            let options = CpuOptions {
                tier,
                allows_int16,
                may_copy,
                ..CpuOptions::with_threads(2)
            };
            Box::new(
                CpuDevice::new(options)
                    .load(program, weights, capacity)
                    .unwrap(),
            )
        }
    };
    let results = |tier, allows_int16, may_copy| {
        let mut cpu = case.load(true, &load(tier, allows_int16, may_copy));
        case.feed(SHORT, |step| cpu.run(step).unwrap())
    };
    let (expected, best) = (case.expected(), InstructionSet::available()[0]);
    let tolerance = Tolerance {
        float: 5e-4,
        quantised: 0.0,
    };
    for tier in InstructionSet::available() {
        case.check(&expected, &tolerance, &load(tier, true, true));
        let rounded = results(tier, true, false);
        assert_eq!(rounded != results(tier, false, true), tier.has_int16_dot());
        assert!(
            !tier.has_int16_dot() || rounded == results(best, true, true),
            "{}",
            tier.name()
        );
    }
}

#[test]
fn every_portable_kernel_matches_the_interpreter() {
    assert_kernels_match_the_interpreter(&["portable".parse().unwrap()]);
}

#[test]
fn results_are_bit_identical_across_chunks_companions_and_threads() {
    for case in cases().into_iter().map(ConformanceCase::new) {
        assert_invariant(&case);
    }
}

#[test]
fn results_are_bit_identical_when_the_work_is_cut_for_many_threads() {
    let rehearsing = |program: &Program, weights: &Weights, capacity: &Capacity| {
        let options = CpuOptions {
            rehearses: true,
            ..CpuOptions::with_threads(64)
        };
        let cpu = CpuDevice::new(options).load(program, weights, capacity);
        Box::new(cpu.unwrap()) as Box<dyn Backend>
    };
    let wide = r#"@taps = param("taps", width=2800)
        %c0 = slot(width=2100)
        %qkv, %c1 = conv(%x, taps=@taps, slot=%c0)
        %g = slice(%x, start=3, width=2)
        %decay = map(mul(softplus(%g), -0.2))
        %beta = map(sigmoid(%g))
        %in = slice(%qkv, start=500, width=180)
        %s0 = slot(width=850)
        %d, %s1 = delta_rule(%in, decay=%decay, beta=%beta, slot=%s0,
            shape=(heads=2, key_heads=1, key_dim=5, value_dim=85), eps=1e-6)
        %y = concat(%qkv, %d)"#;
    let wide = case("wide", 700, SHORT, wide);
    let widest = ConformanceCase::new(wide.clone());
    widest.check(&widest.expected(), &tolerance(&widest), &rehearsing);
    for case in cases().into_iter().chain([wide]).map(ConformanceCase::new) {
        let mut alone = case.load(true, &on(InstructionSet::available()[0], 1));
        let [alone, many] = [&mut alone, &mut case.load(true, &rehearsing)]
            .map(|cpu| case.feed(case.spec.steps, |step| cpu.run(step).unwrap()));
        assert!(alone == many, "{}", case.spec.name);
    }
}

#[test]
fn attention_is_right_past_its_short_segments() {
    let body = "%k0 = cache(heads=1, dim=4) %k = write(%x, to=%k0)
        %v0 = cache(heads=1, dim=4) %v = write(%x, to=%v0)
        %y = attention(%x, %k, %v, value_dim=4, scale=0.5)";
    let steps = &[[2047, 1], [1, 0], [1, 0], [511, 0], [1, 0], [70, 0]];
    let case = ConformanceCase::new(case("deep", 4, steps, body));
    let load = on(InstructionSet::available()[0], 2);
    case.check(&case.expected(), &tolerance(&case), &load);
    assert_invariant(&case);
}

fn assert_invariant(case: &ConformanceCase) {
    let steps = case.spec.steps;
    let [first, second] = [0, 1].map(|s| steps.iter().map(|step| step[s]).sum::<usize>());
    let mut one_by_one = [vec![[1, 0]; first], vec![[0, 1]; second]].concat();
    if !case.can_be_cut() {
        one_by_one = vec![[first, 0], [0, second]];
    }
    let results =
        [(1, steps), (3, &one_by_one), (2, &[[first, second]])].map(|(threads, steps)| {
            let mut cpu = case.load(true, &on(InstructionSet::available()[0], threads));
            case.feed(steps, |step| cpu.run(step).unwrap())
        });
    assert!(
        results[0] == results[1] && results[0] == results[2],
        "{}",
        case.spec.name
    );
}

#[test]
fn the_input_of_a_product_gets_its_memory_at_load_where_a_lack_is_an_error() {
    let has_stack =
        |case: &CaseSpec| case.text.contains("stack=") && !case.text.contains("attention");
    let cases_with = Vec::from_iter(
        cases()
            .into_iter()
            .filter(has_stack)
            .map(ConformanceCase::new),
    );
    assert!(cases_with.len() > 1);
    for case in cases_with {
        let (program, options) = (case.program(true), CpuOptions::with_threads(1));
        let mut cpu = CpuDevice::new(options)
            .load(&program, &case.weights(&program), &case.capacity)
            .unwrap();
        let all = [0, 1].map(|s| case.spec.steps.iter().map(|step| step[s]).sum());
        let room = cpu.staging_bytes();
        case.feed(&[all], |step| cpu.run(step).unwrap());
        assert_eq!(cpu.staging_bytes(), room, "{}", case.spec.name);
    }
    let error = kiln_cpu::Scratch::with_room(usize::MAX / 4).err().unwrap();
    assert!(matches!(
        error.cause(),
        Some(kiln_base::Cause::OutOfMemory { .. })
    ));
}
