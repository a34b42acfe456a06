//! Holds the backend to the interpreter, on the best adapter and with wgpu's runtime checks on.

mod cases;
mod modules;
mod steps;

use super::{Adapter, Gpu, adapters, parallel};
use crate::backend::tests::{Case, Tolerance, Trial};

/// `None` only if the environment asks for the tests that need one to be skipped.
fn adapter() -> Option<Adapter> {
    if std::env::var_os("KILN_SKIP_GPU_TESTS").is_some_and(|value| value == "1") {
        return None;
    }
    let best = adapters().into_iter().next();
    let best = best.expect("no GPU: run scripts/test, or set KILN_SKIP_GPU_TESTS=1");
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
        features: wgpu::Features::empty(),
        ..adapter.clone()
    }
}

fn binding_at_most(adapter: &Adapter, bytes: u64) -> Adapter {
    let mut adapter = adapter.clone();
    adapter.limits.max_storage_buffer_binding_size = bytes;
    adapter
}

fn check(case: Case, adapters: &[Adapter]) {
    // Kernels round nothing to bytes. But the last bit of a key can decide how it rounds to f16.
    let limit = if case.text.contains("cache(") {
        2e-3
    } else {
        2e-5
    };
    let tolerance = Tolerance {
        float: limit,
        quantised: limit,
    };
    let trial = Trial::new(case);
    let expected = trial.expected();
    for adapter in adapters {
        trial.check(&expected, &tolerance, &|program, weights, capacity| {
            Box::new(Gpu::load(adapter, program, weights, capacity).unwrap())
        });
    }
}

#[test]
fn every_case_matches_the_interpreter_with_all_tiers_and_with_none() {
    let Some(adapter) = adapter() else { return };
    let adapters = [core(&adapter), adapter];
    parallel::map(cases::all().into_iter(), |case| check(case, &adapters));
}

#[test]
fn weights_experts_and_caches_over_the_binding_limit_are_sharded() {
    let Some(adapter) = adapter() else { return };
    parallel::map(cases::oversized().into_iter(), |(case, limit)| {
        check(case, &[binding_at_most(&adapter, limit)]);
    });
}
