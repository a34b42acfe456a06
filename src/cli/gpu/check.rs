//! The GPUs' part of `kiln devices`: what they have, and whether it gives right results.

use std::sync::Mutex;

use indicatif::ProgressBar;
use kiln_backend::AdapterInfo;
use kiln_base::{Error, Result};
use kiln_engine::runtime::DeviceChoice;
use kiln_gpu::{Check, TierChoice};
use serde_json::json;

use super::GpuArgs;
use crate::cli::{Failure, Outcome, output};

#[derive(clap::Args)]
pub struct CheckArgs {
    /// Test every kernel and tier of a GPU against the reference interpreter
    #[arg(long)]
    pub check: bool,
    /// The GPUs to test, such as gpu:1
    #[arg(long, default_value = "gpu", requires = "check")]
    device: DeviceChoice,
    #[command(flatten)]
    gpu: GpuArgs,
}

impl CheckArgs {
    pub fn list(&self) -> Result<Vec<AdapterInfo>> {
        let describe = |adapter: kiln_gpu::Adapter| {
            let adapter = adapter.with_cache(kiln_store::gpu_folder().as_deref());
            Ok(adapter.as_graded(self.gpu.gpu_features)?.info())
        };
        kiln_gpu::adapters().into_iter().map(describe).collect()
    }

    pub fn run(self, as_json: bool) -> Outcome {
        let gpus = self.device.adapters()?;
        if gpus.is_empty() {
            return Err(Failure::Usage(
                "--check tests a GPU; name one with --device gpu:N".into(),
            ));
        }
        let choice = match self.gpu.gpu_features {
            TierChoice::Auto => TierChoice::All,
            chosen => chosen,
        };
        let (mut reports, mut text, mut failed) = (Vec::new(), String::new(), 0);
        for gpu in gpus {
            let checks = Check::all(&gpu.clone().switched(choice)?);
            let mut tiers: Vec<_> = checks.iter().map(Check::tiers).collect();
            let (bar, faults) = (
                ProgressBar::new(checks.len() as u64),
                Mutex::new(Vec::new()),
            );
            Check::run_all(checks, |check, outcome| {
                bar.inc(1);
                if let (Err(fault), Ok(mut faults)) = (outcome, faults.lock()) {
                    faults.push((check.tiers(), format!("{}: {fault}", check.name())));
                }
            });
            bar.finish_and_clear();
            let faults = faults.into_inner().unwrap_or_default();
            failed += faults.len();
            text += &format!("{}\n", gpu.name());
            tiers.sort_by_key(|tiers| (tiers.len(), tiers.clone()));
            for same in tiers.chunk_by(String::eq) {
                let own = faults.iter().filter(|(tiers, _)| *tiers == same[0]);
                let (own, count): (Vec<_>, _) = (own.map(|(_, fault)| fault).collect(), same.len());
                text += &format!("  {:32}{:4} of {count} right\n", same[0], count - own.len());
                text.extend(own.iter().map(|fault| format!("    {fault}\n")));
                reports.push(
                    json!({ "gpu": gpu.name(), "tiers": same[0], "checks": count, "faults": own }),
                );
            }
        }
        output::print(if as_json {
            format!("{:#}", json!(reports))
        } else {
            text
        })?;
        match failed {
            0 => Ok(()),
            _ => Err(Error::Device(format!(
                "{failed} checks failed; update the driver, or switch their tier off with --gpu-features"
            )).into()),
        }
    }
}
