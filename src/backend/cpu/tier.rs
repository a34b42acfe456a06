//! The instruction sets that the kernels are compiled for.

use std::str::FromStr;

use super::pool::Pool;
use super::{Cpu, simd};
use crate::backend::{Capacity, Program, Weights};
use crate::error::Result;

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Tier {
    name: &'static str,
    pub(super) load: fn(Pool, &Program, &Weights, &Capacity) -> Result<Cpu>,
}

macro_rules! tier {
    ($name:literal, $proof:expr) => {
        $proof.map(|_| Tier {
            name: $name,
            load: |pool, program, weights, capacity| {
                Cpu::load_for(
                    $proof.expect("found before"),
                    pool,
                    program,
                    weights,
                    capacity,
                )
            },
        })
    };
}

impl Tier {
    /// The fastest first. There is always one.
    pub fn available() -> Vec<Self> {
        let tiers = [
            #[cfg(target_arch = "x86_64")]
            tier!("avx512-vnni", simd::Avx512::detect()),
            #[cfg(target_arch = "x86_64")]
            tier!("avx-vnni", simd::Avx2::<true>::detect()),
            #[cfg(target_arch = "x86_64")]
            tier!("avx2", simd::Avx2::<false>::detect()),
            #[cfg(target_arch = "aarch64")]
            tier!("neon-i8mm", simd::Neon::<true, true>::detect()),
            #[cfg(target_arch = "aarch64")]
            tier!("neon-dotprod", simd::Neon::<true, false>::detect()),
            #[cfg(target_arch = "aarch64")]
            tier!("neon", simd::Neon::<false, false>::detect()),
            tier!("portable", simd::Portable::detect()),
        ];
        tiers.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        self.name
    }
}

impl FromStr for Tier {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let tiers = Self::available();
        let names: Vec<_> = tiers.iter().map(|tier| tier.name).collect();
        let found = tiers.into_iter().find(|tier| tier.name == name);
        found.ok_or_else(|| format!("this processor has {}", names.join(", ")))
    }
}
