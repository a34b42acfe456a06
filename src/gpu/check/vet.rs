//! A quick check, once for each adapter, of the tiers that a driver may offer and then run wrongly
//! or slowly.
//!
//! Cooperative matrices differ in shape from card to card, so a test on one card cannot vouch for
//! another. Drivers also emulate both them and f16 on hardware that has neither, without saying so.

use std::time::{Duration, Instant};

use kiln_backend::Backend;
use kiln_backend::conformance::{ConformanceCase, RunStep};
use kiln_base::progress::Progress;
use kiln_base::{Cause, Result};

use super::{Check, CheckKind, cases};
use crate::adapter::Adapter;
use crate::backend::Gpu;
use crate::load::GpuLoadOptions;
use crate::tiers::{Grade, Tier, TierChoice};

/// A tier that is slower than f32 by this factor is slow beyond the noise.
const MAX_SLOWDOWN: f64 = 1.3;
/// A shorter matmul is bound by latency, and not by arithmetic.
const MIN_DURATION: Duration = Duration::from_micros(500);
const RUNS: usize = 5;

impl Adapter {
    /// Returns the adapter with the tiers that `choice` asks for, less those that give wrong
    /// results, and less the slow ones unless they were asked for by name. Without a `progress`, no
    /// check runs and only cached results count.
    pub fn vetted(self, choice: TierChoice, progress: Option<&dyn Progress>) -> Result<Self> {
        let mut adapter = self.switched(choice)?;
        let is_named = matches!(choice, TierChoice::All | TierChoice::Only(_));
        for tier in [Tier::Matrices, Tier::F16] {
            if !adapter.tiers.has(tier) {
                continue;
            }
            let known = adapter.cache.as_ref().and_then(|cache| cache.grade(tier));
            match known.or_else(|| Some(adapter.grade(tier, progress?))) {
                Some(Grade::Good) | None => break,
                Some(Grade::Slow) if is_named => break,
                Some(Grade::Slow | Grade::Wrong) => adapter.tiers = adapter.tiers.without([tier]),
            }
            if let Some(progress) = progress.filter(|_| is_named && known.is_some()) {
                let (name, tier) = (adapter.name(), tier.name());
                progress.notice(&format!(
                    "warning: {name} gave wrong results with {tier} before, so it runs without"
                ));
            }
        }
        Ok(adapter)
    }

    fn grade(&self, tier: Tier, progress: &dyn Progress) -> Grade {
        let unwanted = [Tier::Int8, Tier::Matrices].into_iter();
        let with = Self {
            tiers: self.tiers.without(unwanted.filter(|&other| other != tier)),
            ..self.clone()
        };
        let without = Self {
            tiers: with.tiers.without([Tier::F16]),
            ..self.clone()
        };
        let check = Check {
            adapter: with.clone(),
            case: cases::tiles(),
            kind: CheckKind::Products,
        };
        let grade = match check.run() {
            Ok(()) if with.is_slower_than(&without) == Some(true) => Grade::Slow,
            Ok(()) => Grade::Good,
            // Running out of memory says nothing about the tier, so this result is not cached.
            Err(error) if error.cause().and_then(Cause::exhausted_gpu).is_some() => {
                return Grade::Wrong;
            }
            Err(error) => {
                let (name, tier) = (self.name(), tier.name());
                progress.notice(&format!("warning: {name} will run without {tier}: {error}"));
                Grade::Wrong
            }
        };
        if let Some(cache) = &self.cache {
            cache.set_grade(tier, grade);
        }
        grade
    }

    /// Compares the two on a matmul that is large enough to show a difference. Returns `None` if
    /// the adapter cannot time it.
    fn is_slower_than(&self, plain: &Self) -> Option<bool> {
        let mut case = ConformanceCase::new(cases::timed_product(1));
        let mut time = plain.gemm_time(&case)?;
        for scale in [4, 12] {
            if time < MIN_DURATION {
                case = ConformanceCase::new(cases::timed_product(scale));
                time = plain.gemm_time(&case)?;
            }
        }
        Some(self.gemm_time(&case)? > time.mul_f64(MAX_SLOWDOWN))
    }

    /// Returns the shortest time of a few runs.
    fn gemm_time(&self, case: &ConformanceCase) -> Option<Duration> {
        let program = case.program(true);
        let (weights, options) = (case.weights(&program), GpuLoadOptions::default());
        let mut gpu = Gpu::load(self, &program, &weights, &case.capacity, options).ok()?;
        gpu.start_timing(Instant::now()).ok()?;
        for _ in 0..RUNS {
            (case.try_feed(case.spec.steps, |step| gpu.run(step))).ok()?;
        }
        let timings = gpu.take_timings().into_iter();
        let products = timings.filter(|timing| timing.multiply_adds > 0);
        products.map(|timing| timing.duration).min()
    }
}
