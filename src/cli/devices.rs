//! `kiln devices`

use std::sync::Mutex;

use indicatif::ProgressBar;
use serde_json::json;

use super::device_args::GpuArgs;
use super::{Failure, Outcome, output};
use crate::backend::cpu::Options;
use crate::backend::cpu::Tier;
use crate::backend::gpu::{self, Check, Switches};
use crate::error::{Error, Result};
use crate::runtime::{Device, DeviceChoice};
use crate::store;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Test every kernel and tier of a GPU against the reference interpreter
    #[arg(long)]
    check: bool,
    /// The GPUs to test, such as gpu:1
    #[arg(long, default_value = "gpu", requires = "check")]
    device: DeviceChoice,
    #[command(flatten)]
    gpu: GpuArgs,
}

impl Args {
    pub fn run(self) -> Outcome {
        if self.check {
            return self.check();
        }
        let switched = |adapter: gpu::Adapter| {
            let adapter = adapter.remembering(store::gpu_folder().as_deref());
            adapter.vetted(self.gpu.gpu_features, None)
        };
        let gpus = gpu::adapters()
            .into_iter()
            .map(|adapter| Ok(switched(adapter)?.info()));
        let gpus = gpus.collect::<Result<Vec<_>>>()?;
        let features: Vec<_> = Tier::available().into_iter().map(Tier::name).collect();
        let (architecture, threads) = (std::env::consts::ARCH, Options::default_threads());
        let auto = gpus.iter().position(|gpu| !gpu.is_software);
        let auto = auto.map_or("cpu".into(), |index| format!("gpu:{index}"));
        if self.json {
            let cpu =
                json!({ "architecture": architecture, "threads": threads, "features": features });
            return output::print(format!(
                "{:#}",
                json!({ "cpu": cpu, "gpus": gpus, "auto": auto })
            ));
        }
        let mut text = format!(
            "cpu    {architecture}, {threads} threads: {}\n",
            features.join(", ")
        );
        for (index, gpu) in gpus.iter().enumerate() {
            let features = gpu.features.join(", ");
            text += &format!(
                "gpu:{index}  {} ({}, {}): {features}\n",
                gpu.name, gpu.api, gpu.kind
            );
            let free = gpu
                .free_bytes
                .map(|bytes| format!("{} free; ", output::size(bytes)));
            let tiers = if gpu.tiers.is_empty() {
                "none".into()
            } else {
                gpu.tiers.join(",")
            };
            text += &format!(
                "       {}; {}--gpu-features {tiers}\n",
                gpu.driver,
                free.unwrap_or_default()
            );
        }
        output::print(format!("{text}--device auto uses {auto}"))
    }

    fn check(self) -> Outcome {
        let device = Device::open(self.device, Options::with_threads(1))?;
        if device.gpus().is_empty() {
            return Err(Failure::Usage(
                "--check tests a GPU; name one with --device gpu:N".into(),
            ));
        }
        let switches = match self.gpu.gpu_features {
            Switches::Auto => Switches::All,
            chosen => chosen,
        };
        let (mut reports, mut text, mut failed) = (Vec::new(), String::new(), 0);
        for gpu in device.gpus() {
            let checks = Check::all(&gpu.clone().switched(switches)?);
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
        output::print(if self.json {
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
