//! The CPU backend: one kernel for each node, run in turn by a pool of threads.
//!
//! A token's result is bit-identical whatever else is in the step, however the prompt was cut into
//! steps, and with any number of threads: every kernel adds its terms in one fixed order.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

// A fuzzer gets only one instruction set.
#![cfg_attr(fuzzing, allow(dead_code, unused_imports))]

mod backend;
mod cache;
mod device;
mod instruction_set;
mod int16;
mod int16_cache;
mod kernels;
mod memory;
mod numa;
mod options;
mod packed;
mod pages;
mod peak;
mod pool;
mod read_ahead;
mod rehearsal;
mod simd;
mod spill;
mod state;
mod values;
mod watch;

pub use backend::Cpu;
pub use device::CpuDevice;
pub use instruction_set::InstructionSet;
pub use memory::Scratch;
pub use options::CpuOptions;
pub use pool::ThreadPool;
pub use watch::Watcher;
