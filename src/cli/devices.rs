//! `kiln devices`

use kiln_cpu::{CpuOptions, InstructionSet};
use serde_json::json;

use super::{Outcome, output};

#[derive(clap::Args)]
pub struct DevicesCommand {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[cfg(feature = "gpu")]
    #[command(flatten)]
    gpus: super::gpu::CheckArgs,
}

impl DevicesCommand {
    pub fn run(self) -> Outcome {
        #[cfg(feature = "gpu")]
        if self.gpus.check {
            return self.gpus.run(self.json);
        }
        #[cfg(feature = "gpu")]
        let gpus = self.gpus.list()?;
        #[cfg(not(feature = "gpu"))]
        let gpus = Vec::<kiln_backend::AdapterInfo>::new();
        let features: Vec<_> = InstructionSet::available()
            .into_iter()
            .map(InstructionSet::name)
            .collect();
        let (architecture, threads) = (std::env::consts::ARCH, CpuOptions::default_threads());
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
}
