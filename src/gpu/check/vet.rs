//! A quick check before a model first runs on an adapter, since a driver may offer a tier and then
//! run it wrongly or slowly, or miscompile even the core kernels.
//!
//! Subgroups and cooperative matrices differ in shape from card to card, so a test on one card
//! cannot vouch for another. Drivers also emulate both matrices and f16 on hardware that has
//! neither, without saying so.

use std::cell::LazyCell;

use kiln_backend::Backend;
use kiln_backend::conformance::{ConformanceCase, Probe, RunStep};
use kiln_base::progress::Progress;
use kiln_base::time::{Duration, Instant};
use kiln_base::{Cause, Result};

use super::{cases, compare_top_k};
use crate::adapter::Adapter;
use crate::adapter_cache::Verdict;
use crate::backend::Gpu;
use crate::load::GpuLoadOptions;
use crate::tiers::{Grade, Tier, TierChoice, Tiers};

/// A tier that is slower than f32 by this factor is slow beyond the noise.
const MAX_SLOWDOWN: f64 = 1.3;
/// A shorter matmul is bound by latency, and not by arithmetic.
const MIN_DURATION: Duration = Duration::from_micros(500);
const RUNS: usize = 5;

/// What the interpreter gives for a probe, and the probe with its weights.
type Reference = ([Vec<f32>; 2], ConformanceCase);

impl Adapter {
    /// Returns the adapter with the tiers that `choice` asks for, less those that are known to give
    /// wrong results, and less those known to be slow unless they were asked for by name.
    pub fn as_graded(self, choice: TierChoice) -> Result<Self> {
        let adapter = self.switched(choice)?;
        let is_out = |&tier: &Tier| match adapter.grade(tier) {
            Some(Grade::Wrong) => true,
            Some(Grade::Slow) => !choice.names_tiers(),
            Some(Grade::Good) | None => false,
        };
        let tiers = adapter.tiers.without(adapter.tiers.iter().filter(is_out));
        Ok(adapter.with(tiers))
    }

    /// Like [`Self::as_graded`], but first finds out whatever is not known yet about the kernels of
    /// `probe`. It is an error if they are wrong even without any tier.
    pub fn vetted(
        self,
        choice: TierChoice,
        probe: &Probe,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (name, asked) = (self.name(), self.clone().switched(choice)?.tiers);
        let adapter = self.as_graded(choice)?;
        for tier in asked
            .iter()
            .filter(|&tier| choice.names_tiers() && !adapter.tiers.has(tier))
        {
            let tier = tier.name();
            progress.notice(&format!(
                "warning: {name} gave wrong results with {tier} before, so it runs without"
            ));
        }
        // Speed comes first, since a slow tier need not be checked. F16 matters only where matrices
        // do not take its place.
        let plain = LazyCell::new(|| adapter.with(Tiers::default()).baseline());
        let mut tiers = adapter.tiers;
        for tier in [Tier::Matrices, Tier::F16] {
            if choice.names_tiers() || !tiers.has(tier) {
                continue;
            }
            if adapter.grade(tier).is_some() || !adapter.is_slow(tier, plain.as_ref()) {
                break;
            }
            tiers = tiers.without([tier]);
        }
        Ok(adapter.with(adapter.with(tiers).right_tiers(probe, progress)?))
    }

    fn with(&self, tiers: Tiers) -> Self {
        Self {
            tiers,
            ..self.clone()
        }
    }

    fn grade(&self, tier: Tier) -> Option<Grade> {
        self.cache.as_ref()?.grade(tier)
    }

    fn set_grade(&self, tier: Tier, grade: Grade) {
        self.cache
            .iter()
            .for_each(|cache| cache.set_grade(tier, grade));
    }

    /// Returns the tiers with which the probe is right. If it is not with all of them, they are
    /// added to core WebGPU one at a time.
    fn right_tiers(&self, probe: &Probe, progress: &dyn Progress) -> Result<Tiers> {
        let reference = LazyCell::new(|| {
            let case = probe.case(Probe::STEPS);
            (case.expected(), case)
        });
        let check = |tiers| self.with(tiers).check(probe, || &reference);
        match check(self.tiers) {
            // Loading the model will meet any such error too, and knows what to do about it.
            Ok(Ok(())) | Err(_) => return Ok(self.tiers),
            Ok(Err(_)) => {}
        }
        let (mut right, gpu) = (Tiers::default(), self.name());
        if let Ok(Err(fault)) = check(right) {
            return Err(Cause::GpuWrong { gpu, fault }.into());
        }
        for tier in self.tiers.iter() {
            let tiers: Tiers = right.iter().chain([tier]).collect();
            if !tier.with_needs().iter().all(|need| tiers.has(need)) {
                continue;
            }
            let fault = match check(tiers) {
                Ok(Ok(())) => {
                    right = tiers;
                    continue;
                }
                Ok(Err(fault)) => {
                    self.set_grade(tier, Grade::Wrong);
                    fault
                }
                Err(_) => "it could not be checked".into(),
            };
            let tier = tier.name();
            progress.notice(&format!(
                "warning: {gpu} fails with {tier} ({fault}), so it runs without"
            ));
        }
        Ok(right)
    }

    /// Runs the probe with this adapter's tiers, unless the cache knows the verdict. It is an
    /// error if the device did not open or had no memory, which says nothing about its kernels.
    fn check<'a>(
        &self,
        probe: &Probe,
        reference: impl FnOnce() -> &'a Reference,
    ) -> Result<Verdict> {
        let mut key = crc32fast::Hasher::new();
        key.update(format!("{}\n{}", self.tiers, probe.identity()).as_bytes());
        // A build of the same version may still have other kernels.
        kiln_shaders::ALL
            .iter()
            .for_each(|template| key.update(template.text.as_bytes()));
        let key = key.finalize();
        if let Some(known) = self.cache.as_ref().and_then(|cache| cache.verdict(key)) {
            return Ok(known);
        }
        // A kernel that the driver refuses, or that crashes the device, is as good as wrong.
        let verdict = match self.run_probe(reference()) {
            Ok(()) => Ok(()),
            Err(error) => Err(match error.cause() {
                Some(cause) if cause.exhausted_gpu().is_some() => return Err(error),
                Some(Cause::GpuRefused { reason, .. } | Cause::GpuLost { reason, .. }) => {
                    reason.clone()
                }
                Some(cause) => cause.to_string(),
                None => error.to_string(),
            }),
        };
        self.cache
            .iter()
            .for_each(|cache| cache.set_verdict(key, &verdict));
        Ok(verdict)
    }

    fn run_probe(&self, (expected, case): &Reference) -> Result<()> {
        let program = case.program(true);
        let (weights, options) = (case.weights(&program), GpuLoadOptions::default());
        let mut gpu = Gpu::load(self, &program, &weights, &case.capacity, options)?;
        case.compare(expected, &Probe::TOLERANCE, &mut gpu)?;
        compare_top_k(case, &Probe::STEPS[..1], &mut gpu)
    }

    /// Returns a matmul that is large enough to show a difference in speed, and its time. It is
    /// `None` if the adapter cannot time it.
    fn baseline(&self) -> Option<(ConformanceCase, Duration)> {
        let mut baseline = None;
        for scale in [1, 4, 12] {
            let case = ConformanceCase::new(cases::timed_product(scale));
            let time = self.gemm_time(&case, Duration::MAX)?;
            baseline = Some((case, time));
            if time >= MIN_DURATION {
                break;
            }
        }
        baseline
    }

    fn is_slow(&self, tier: Tier, baseline: Option<&(ConformanceCase, Duration)>) -> bool {
        let is_slow = baseline.is_some_and(|(case, plain)| {
            let limit = plain.mul_f64(MAX_SLOWDOWN);
            let time = self.with(tier.with_needs()).gemm_time(case, limit);
            time.is_some_and(|time| time > limit)
        });
        self.set_grade(tier, if is_slow { Grade::Slow } else { Grade::Good });
        is_slow
    }

    /// Returns the shortest time of a few runs, or of fewer if it is far over `limit`.
    fn gemm_time(&self, case: &ConformanceCase, limit: Duration) -> Option<Duration> {
        let program = case.program(true);
        let (weights, options) = (case.weights(&program), GpuLoadOptions::default());
        let mut gpu = Gpu::load(self, &program, &weights, &case.capacity, options).ok()?;
        gpu.start_timing(Instant::now()).ok()?;
        let mut shortest = Duration::MAX;
        for run in 0..RUNS {
            (case.try_feed(case.spec.steps, |step| gpu.run(step))).ok()?;
            let timings = gpu.take_timings().into_iter();
            let products = timings.filter(|timing| timing.multiply_adds > 0);
            shortest = products.map(|timing| timing.duration).min()?.min(shortest);
            tracing::debug!(tiers = %self.tiers, ?shortest, "timed a matmul");
            // The first run may include the driver's compiling.
            if run > 0 && shortest / 4 > limit {
                break;
            }
        }
        Some(shortest)
    }
}
