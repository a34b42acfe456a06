//! The flags for the CPU.

use crate::backend::cpu::{Options, Tier};

#[derive(clap::Args)]
pub struct CpuArgs {
    /// CPU threads [default: the cores that this process may use]
    #[arg(short, long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i32).range(-1..=1024))]
    threads: Option<i32>,
    /// The CPU's instruction set, of those in `kiln devices` [default: the first]
    #[arg(long, value_name = "NAME")]
    cpu_features: Option<Tier>,
}

impl CpuArgs {
    pub fn options(&self) -> Options {
        // As in llama.cpp, 0 and -1 ask for the default.
        let given = self.threads.filter(|&count| count > 0);
        let threads = given.map_or_else(Options::default_threads, |count| count as usize);
        let defaults = Options::with_threads(threads);
        Options {
            tier: self.cpu_features.unwrap_or(defaults.tier),
            ..defaults
        }
    }
}
