//! Holds the backend to the interpreter, on the best adapter.

mod emulation;
mod models;
mod modules;
mod steps;
mod vetting;

use std::sync::Mutex;

use kiln_backend::conformance::ConformanceCase;
use kiln_formats::quant::{Encoding, Format};

use super::check::{self, Check, CheckKind};
use super::lower::ScheduleChoice;
use super::offline::kernels_for;
use super::tiers::{Tier, TierChoice, Tiers};
use super::{Adapter, adapters};
pub use emulation::Emulation;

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
    Some(best.switched("no-f16,no-int8".parse().unwrap()).unwrap())
}

/// As in a browser: with no optional tier, no more than core WebGPU promises, and wgpu's runtime
/// checks. The other tests run kernels as a model does, since those checks hide a stray access.
fn core(adapter: &Adapter) -> Adapter {
    let limits = wgpu::Limits {
        // Far less than is promised, so that small cases need grids of two dimensions.
        max_compute_workgroups_per_dimension: 50,
        ..wgpu::Limits::default()
    };
    Adapter {
        limits,
        tiers: Tiers::default(),
        is_checked: true,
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
        // Matrices load one row at a time, from each kind of word and scale.
        Some(_) if check.adapter.tiers.has(Tier::Matrices) => {
            let kinds = [
                "f16", "q8_0", "q5_k", "q6_k", "q3_k", "q2_k", "iq4_xs", "iq2_xxs", "iq3_s",
                "iq1_m", "nvfp4", "f8_e4m3",
            ];
            kinds.contains(&check.name())
        }
        Some(_) => !repeats_a_decoder(check),
        // Without matrices, the cases of attention differ in nothing that the tier changes.
        None => {
            check.adapter.tiers.has(Tier::Matrices)
                || !check.case.text.contains("cache(")
                || ["grouped", "projected"].contains(&check.name())
        }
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
    let adapter = found.switched(TierChoice::All).unwrap();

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

/// Runs some cases with the subgroups and the matrices of a real card.
fn emulate(subgroup: usize, widest: usize, tiers: &str, names: &[&str]) {
    let Some(adapter) = adapter() else { return };
    let TierChoice::Only(tiers) = tiers.parse().unwrap() else {
        panic!("a list of tiers")
    };
    let emulation = Some(Emulation {
        subgroup,
        widest,
        fault: None,
    });
    let adapter = Adapter {
        tiers,
        emulation,
        ..adapter
    };
    let mut checks = Check::all(&adapter);
    checks.retain(|check| names.contains(&check.name()) && check.adapter.tiers != Tiers::default());
    checks.sort_by_key(|check| check.name().to_owned());
    checks.dedup_by_key(|check| check.name().to_owned());
    assert_eq!(checks.len(), names.len());
    for check in &mut checks {
        check.adapter = adapter.clone();
        if check.kind == CheckKind::Whole {
            check.kind = CheckKind::Products;
        }
    }
    assert_right(checks);
}

#[test]
fn subgroups_of_32_and_of_64_reduce_rightly() {
    let names = [
        "mixed-ffn",
        "linked-mixture",
        "sliding",
        "tall-state",
        "faint-values",
    ];
    emulate(32, 32, "subgroups,int8", &names);
    emulate(64, 64, "subgroups", &["norms", "q6_k", "projected"]);
}

#[test]
fn matrices_of_16_multiply_rightly_in_subgroups_of_32_and_of_64() {
    emulate(32, 32, "matrices", &["split-blocks", "rising-scores"]);
    emulate(
        64,
        64,
        "matrices",
        &["many-rows", "top-3-of-7", "projected"],
    );
    // AMD's drivers may choose the narrower of their two widths.
    emulate(32, 64, "matrices", &["mixed-ffn", "odd-heads"]);
}
