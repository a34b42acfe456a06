//! `kiln devices`

use serde_json::json;

use super::{Outcome, output};
use crate::backend::cpu::Options;
use crate::backend::cpu::Tier;
use crate::backend::gpu;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Outcome {
        let gpus: Vec<_> = gpu::adapters()
            .iter()
            .map(|adapter| adapter.info())
            .collect();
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
        }
        output::print(format!("{text}--device auto uses {auto}"))
    }
}
