//! Compares an adapter's kernels with the interpreter: for `kiln devices --check`, for the tests,
//! and before a tier is first used.

mod cases;
mod vet;

use kiln_backend::conformance::{CaseSpec, ConformanceCase, RunStep, Tolerance};
use kiln_backend::{Backend, CacheType, CacheTypes, TopEntry};
use kiln_base::{Error, Result, parallel};

use super::adapter::Adapter;
use super::backend::Gpu;
use super::load::GpuLoadOptions;
use super::tiers::{Tier, Tiers};

#[cfg(test)]
pub use cases::{all as all_cases, case, oversized, schedules, tiles};

/// One small graph on an adapter with some of its tiers.
pub struct Check {
    pub(super) adapter: Adapter,
    pub(super) case: CaseSpec,
    pub(super) kind: CheckKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CheckKind {
    /// Runs the case with and without fusion.
    Whole,
    /// Runs it fused only, for a tier that changes nothing but matmuls and attention.
    Products,
    /// Runs it under every schedule that tuning may choose.
    Candidates,
    Cache(CacheTypes),
    /// Checks the top k of each row.
    TopK,
}

impl Check {
    /// Returns the checks for core WebGPU, and for each tier that `adapter` uses.
    pub fn all(adapter: &Adapter) -> Vec<Self> {
        let mut checks = Vec::new();
        let mut add = |tiers: Tiers, kind, cases: Vec<CaseSpec>| {
            let adapter = Adapter {
                tiers,
                ..adapter.clone()
            };
            checks.extend(cases.into_iter().map(|case| Self {
                adapter: adapter.clone(),
                case,
                kind,
            }));
        };
        let subgroups = adapter.tiers.iter().filter(|&tier| tier == Tier::Subgroups);
        for tiers in [Tiers::default()]
            .into_iter()
            .chain(subgroups.clone().map(Tier::with_needs))
        {
            add(tiers, CheckKind::Whole, cases::all());
            add(tiers, CheckKind::TopK, cases::scores());
            let types = CacheTypes {
                keys: CacheType::Q8_0,
                values: CacheType::Q8_0,
            };
            add(tiers, CheckKind::Cache(types), vec![cases::faint_values()]);
            for [keys, values] in [
                [CacheType::Q8_0, CacheType::Q4_0],
                [CacheType::Q4_0, CacheType::Q8_0],
            ] {
                let types = CacheTypes { keys, values };
                add(
                    tiers,
                    CheckKind::Cache(types),
                    vec![cases::quantized_cache(types)],
                );
            }
        }
        for tier in adapter.tiers.iter().filter(|&tier| tier != Tier::Subgroups) {
            let tiers = tier.with_needs().iter().chain(subgroups.clone()).collect();
            add(tiers, CheckKind::Products, cases::products());
            if tier == Tier::Matrices {
                add(tiers, CheckKind::Products, cases::attention());
                let types = CacheTypes {
                    keys: CacheType::Q8_0,
                    values: CacheType::Q4_0,
                };
                add(
                    tiers,
                    CheckKind::Cache(types),
                    vec![cases::quantized_cache(types)],
                );
            }
        }
        add(adapter.tiers, CheckKind::Candidates, cases::schedules());
        checks
    }

    /// Runs the checks on all cores, since compiling takes most of the time. `report` gets each as
    /// it ends.
    pub fn run_all(checks: Vec<Self>, report: impl Fn(&Self, Result<()>) + Sync) {
        parallel::collect(checks.iter(), |check| report(check, check.run()));
    }

    pub fn tiers(&self) -> String {
        self.adapter.tiers.to_string()
    }

    pub fn name(&self) -> &str {
        &self.case.name
    }

    fn tolerance(&self) -> Tolerance {
        let tiers = self.adapter.tiers;
        // The last bit of a key can decide how it rounds to f16.
        let has_cache = self.case.text.contains("cache(");
        let float = match (has_cache, tiers.has(Tier::F16)) {
            (false, false) => 2e-5,
            (true, false) => 2e-3,
            // Both factors are rounded by up to 2⁻¹¹. A case's products can be four times its RMS,
            // and the worst of thousands then comes to 5e-3.
            (_, true) => 1e-2,
        };
        Tolerance {
            float,
            // Activations are quantised to int8 exactly as on the CPU, so the CPU's tolerance
            // applies.
            quantised: if tiers.has(Tier::Int8) { 6e-2 } else { float },
        }
    }

    pub fn run(&self) -> Result<()> {
        let mut case = ConformanceCase::new(self.case.clone());
        if let CheckKind::Cache(types) = self.kind {
            case.capacity.cache_types = types;
        }
        let (expected, tolerance) = (case.expected(), self.tolerance());
        let load = |fuse| {
            let (program, has_every_candidate) =
                (case.program(fuse), self.kind == CheckKind::Candidates);
            let options = GpuLoadOptions {
                has_every_candidate,
                ..GpuLoadOptions::default()
            };
            Gpu::load(
                &self.adapter,
                &program,
                &case.weights(&program),
                &case.capacity,
                options,
            )
        };
        if self.kind == CheckKind::Whole {
            case.compare(&expected, &tolerance, &mut load(false)?)?;
        }
        let mut gpu = load(true)?;
        if self.kind == CheckKind::TopK {
            return compare_top_k(&case, case.spec.steps, &mut gpu);
        }
        // There are at least two rounds, so that one of them starts from stale state.
        let rounds = gpu.tuning_keys.iter().map(|key| key.candidates.len());
        for round in 0..rounds.fold(2, usize::max) {
            let mut names = Vec::new();
            for (chosen, key) in gpu.table.chosen.iter_mut().zip(&gpu.tuning_keys) {
                *chosen = round.min(key.candidates.len() - 1);
                names.push(format!("; {} as {}", key.name, key.candidates[*chosen]));
            }
            let outcome = case.compare(&expected, &tolerance, &mut gpu);
            outcome.map_err(|error| Error::Device(format!("{error}{}", names.concat())))?;
        }
        Ok(())
    }
}

/// Compares the device's top k with the result of sorting the same step's whole rows on the host.
fn compare_top_k(case: &ConformanceCase, steps: &[[usize; 2]], gpu: &mut Gpu) -> Result<()> {
    let mut counts = [40, 1, 256, 7].into_iter().cycle();
    let outcome = case.try_feed(steps, |step| {
        let count = counts.next().unwrap_or(1);
        let Some(actual) = gpu.run_top_k(step, count)? else {
            return Err(Error::Device("it gave whole rows".into()));
        };
        let rows = gpu.read(gpu.graph.outputs()[0].value)?;
        let expected = rows
            .chunks(rows.len() / step.outputs.len())
            .flat_map(|row| {
                let mut all: Vec<_> = (0..)
                    .zip(row)
                    .map(|(index, &number)| TopEntry { index, number })
                    .collect();
                all.sort_by(|a, b| {
                    b.number
                        .partial_cmp(&a.number)
                        .unwrap_or(std::cmp::Ordering::Equal)
                });
                all.into_iter().take(count)
            });
        match actual.into_iter().eq(expected) {
            true => Ok(rows.to_vec()),
            false => Err(Error::Device(format!(
                "the best {count} are not the host's"
            ))),
        }
    });
    outcome.map(drop)
}
