//! Holds the backend to the interpreter, on the best adapter and with wgpu's runtime checks on.

mod models;
mod modules;
mod steps;

use std::sync::Mutex;

use kiln_backend::conformance::ConformanceCase;
use kiln_base::progress::Silent;
use kiln_formats::quant::{Encoding, Format};

use super::check::{self, Check, CheckKind};
use super::lower::ScheduleChoice;
use super::offline::kernels_for;
use super::tiers::{Grade, Tier, TierChoice, Tiers};
use super::{Adapter, adapters};

fn is_switched_off(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| value == "1")
}

/// `None` only if the environment asks for the tests that need one to be skipped.
pub fn adapter() -> Option<Adapter> {
    if is_switched_off("KILN_SKIP_GPU_TESTS") {
        return None;
    }
    let best = adapters().into_iter().next();
    let best = best.expect("no GPU: run scripts/test, or set KILN_SKIP_GPU_TESTS=1");
    // The other tiers change only products, and have tests of their own.
    let best = best.switched("no-f16,no-int8".parse().unwrap()).unwrap();
    Some(Adapter {
        is_checked: true,
        ..best
    })
}

/// With no optional tier, and no more than core WebGPU promises.
fn core(adapter: &Adapter) -> Adapter {
    let limits = wgpu::Limits {
        // Far less than is promised, so that small cases need grids of two dimensions.
        max_compute_workgroups_per_dimension: 50,
        ..wgpu::Limits::default()
    };
    Adapter {
        limits,
        tiers: Tiers::default(),
        ..adapter.clone()
    }
}

fn binding_at_most(adapter: &Adapter, bytes: u64) -> Adapter {
    let mut adapter = adapter.clone();
    adapter.limits.max_storage_buffer_binding_size = bytes;
    adapter
}

/// Runs the adapter's checks that are `wanted`. Those without a tier get core WebGPU's limits too.
fn run(wanted: impl Fn(&Check) -> bool) {
    let Some(adapter) = adapter() else { return };
    let mut checks = Check::all(&adapter.clone().switched(TierChoice::All).unwrap());
    checks.retain(wanted);
    for check in checks
        .iter_mut()
        .filter(|check| check.adapter.tiers == Tiers::default())
    {
        check.adapter = core(&adapter);
    }
    assert_right(checks);
}

fn assert_right(checks: Vec<Check>) {
    assert!(!checks.is_empty());
    let faults = Mutex::new(Vec::new());
    Check::run_all(checks, |check, outcome| {
        let fault = outcome
            .err()
            .map(|e| format!("{} ({}): {e}", check.name(), check.tiers()));
        faults.lock().unwrap().extend(fault);
    });
    let faults = faults.into_inner().unwrap();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// A format is decoded by the same code in every tier but int8, so a few stand for the rest.
fn repeats_a_decoder(check: &Check) -> bool {
    Format::from_name(check.name()).is_some() && !["f16", "q6_k", "iq4_nl"].contains(&check.name())
}

#[test]
fn every_case_matches_the_interpreter_as_core_webgpu() {
    run(|check| {
        let is_core = !check.adapter.tiers.has(Tier::Subgroups);
        check.kind == CheckKind::Whole && is_core && !repeats_a_decoder(check)
    });
}

#[test]
fn every_case_matches_the_interpreter_with_subgroups() {
    run(|check| check.kind == CheckKind::Whole && check.adapter.tiers.has(Tier::Subgroups));
}

/// Whether a check of products shows something that no other does.
fn is_new_product(check: &Check) -> bool {
    let is_new = match Format::from_name(check.name()).map(|f| f.encoding) {
        Some(Encoding::Coded(scheme)) if check.adapter.tiers.has(Tier::Int8) => {
            scheme.bits == 1 || scheme.table.is_none()
        }
        Some(_) => !repeats_a_decoder(check),
        // The cases of attention differ in attention, and not in their products.
        None => !check.case.text.contains("cache(") || check.name() == "grouped",
    };
    check.kind == CheckKind::Products && is_new
}

#[test]
fn products_match_the_interpreter_in_f16_and_in_bytes() {
    run(|check| is_new_product(check) && !check.adapter.tiers.has(Tier::Matrices));
}

#[test]
fn products_match_the_interpreter_on_matrix_units() {
    if is_switched_off("KILN_SKIP_GPU_TESTS") || is_switched_off("KILN_SKIP_MATRIX_TESTS") {
        return;
    }
    let found = adapters()
        .into_iter()
        .find(|it| it.possible_tiers().has(Tier::Matrices));
    let found =
        found.expect("no GPU has matrix units: run scripts/test, or set KILN_SKIP_MATRIX_TESTS=1");
    let adapter = Adapter {
        is_checked: true,
        ..found.switched(TierChoice::All).unwrap()
    };

    let case = ConformanceCase::new(check::tiles());
    let program = case.program(true);
    let defaults = ScheduleChoice::Tuned(&Default::default());
    let (shaders, _) = kernels_for(&program, &case.capacity, &adapter.target(), defaults).unwrap();
    assert!(
        shaders
            .iter()
            .any(|it| it.source.contains("coopMultiplyAdd"))
    );

    let mut checks = Check::all(&adapter);
    checks.retain(|check| is_new_product(check) && check.adapter.tiers.has(Tier::Matrices));
    assert_right(checks);
}

#[test]
fn every_candidate_for_tuning_matches_the_interpreter() {
    run(|check| check.kind == CheckKind::Candidates);
}

#[test]
fn quantised_caches_keep_numbers_that_they_can_hold() {
    run(|check| matches!(check.kind, CheckKind::Cache(_)));
}

#[test]
fn the_top_k_of_a_row_are_those_that_the_host_finds() {
    run(|check| check.kind == CheckKind::TopK);
}

#[test]
fn weights_experts_and_caches_over_the_binding_limit_are_sharded() {
    let Some(adapter) = adapter() else { return };
    let checks = check::oversized().into_iter().map(|(case, limit)| Check {
        adapter: binding_at_most(&adapter, limit),
        case,
        kind: CheckKind::Whole,
    });
    assert_right(checks.collect());
}

#[test]
fn a_tier_that_was_found_wrong_stays_off_and_one_that_is_slow_comes_back_by_name() {
    let Some(adapter) = adapter() else { return };
    let folder = tempfile::tempdir().unwrap();
    let adapter = adapter
        .switched(TierChoice::All)
        .unwrap()
        .with_cache(Some(folder.path()));
    let has_f16 = |switches: &str| {
        let vetted = adapter
            .clone()
            .vetted(switches.parse().unwrap(), Some(&Silent));
        vetted.unwrap().tiers.has(Tier::F16)
    };
    let cache = adapter.cache.as_ref().unwrap();
    assert!(has_f16("f16"));
    assert!(matches!(
        cache.grade(Tier::F16),
        Some(Grade::Good | Grade::Slow)
    ));
    for (grade, expected) in [
        (Grade::Good, [true, true]),
        (Grade::Slow, [false, true]),
        (Grade::Wrong, [false, false]),
    ] {
        cache.set_grade(Tier::F16, grade);
        assert_eq!(["no-matrices", "f16"].map(has_f16), expected);
    }
}
