//! The instruction sets that the kernels are compiled for.

use std::str::FromStr;

use kiln_base::Result;
use kiln_ir::Node;

use super::kernels::{Kernel, KernelLoader};
use super::peak;
use super::pool::ThreadPool;
use super::simd::{self, Simd};

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct InstructionSet {
    name: &'static str,
    pub(super) lanes: usize,
    has_int16_dot: bool,
    /// Makes the kernel of a node.
    pub(super) kernel: fn(&mut KernelLoader, &Node) -> Box<dyn Kernel>,
    /// Measures the bytes that a pool can read, and the multiply-adds that it can do, in a second.
    pub(super) measure: fn(&mut ThreadPool) -> Result<(f64, f64)>,
}

macro_rules! tier {
    ($name:literal, $simd:ty) => {
        <$simd>::detect().map(|_| InstructionSet {
            name: $name,
            lanes: <$simd>::LANES,
            has_int16_dot: <$simd>::HAS_INT16_DOT,
            kernel: |loader, node| loader.kernel(<$simd>::detect().expect("found before"), node),
            measure: |pool| {
                let s = <$simd>::detect().expect("found before");
                let bytes = peak::bytes_a_second(s, pool)?;
                Ok((bytes, peak::multiply_adds_a_second(s, pool)))
            },
        })
    };
}

impl InstructionSet {
    /// Returns the instruction sets that this processor has, fastest first. There is always at
    /// least one.
    pub fn available() -> Vec<Self> {
        // A fuzzing build gets only one instruction set, with unsafe code, since each takes minutes
        // to compile with a sanitizer.
        let tiers = [
            #[cfg(all(target_arch = "x86_64", not(fuzzing)))]
            tier!("avx512-vnni", simd::Avx512),
            #[cfg(all(target_arch = "x86_64", not(fuzzing)))]
            tier!("avx-vnni", simd::Avx2::<true>),
            #[cfg(target_arch = "x86_64")]
            tier!("avx2", simd::Avx2::<false>),
            #[cfg(all(target_arch = "aarch64", not(fuzzing)))]
            tier!("neon-i8mm", simd::Neon::<true, true>),
            #[cfg(target_arch = "aarch64")]
            tier!("neon-dotprod", simd::Neon::<true, false>),
            #[cfg(all(target_arch = "aarch64", not(fuzzing)))]
            tier!("neon", simd::Neon::<false, false>),
            #[cfg(target_arch = "wasm32")]
            tier!("relaxed-simd", simd::Wasm::<true>),
            // Every browser has this one, so the portable one would only add to the download.
            #[cfg(target_arch = "wasm32")]
            tier!("simd128", simd::Wasm::<false>),
            #[cfg(not(any(fuzzing, target_arch = "wasm32")))]
            tier!("portable", simd::Portable),
        ];
        tiers.into_iter().flatten().collect()
    }

    /// The rows in a strip of the weights that it reads.
    pub fn strip_rows(self) -> usize {
        simd::R * self.lanes
    }

    pub fn has_int16_dot(self) -> bool {
        self.has_int16_dot
    }

    pub fn name(self) -> &'static str {
        self.name
    }
}

impl FromStr for InstructionSet {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let tiers = Self::available();
        let names: Vec<_> = tiers.iter().map(|tier| tier.name).collect();
        let found = tiers.into_iter().find(|tier| tier.name == name);
        found.ok_or_else(|| format!("this processor has {}", names.join(", ")))
    }
}
