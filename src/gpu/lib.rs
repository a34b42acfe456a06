//! Runs a program on a GPU through wgpu. docs/gpu-backend.md has the overview.
//!
//! `lower` specialises the templates in `shaders/` for a program and a `GpuTarget`, and gives a
//! blueprint of buffers and dispatches; that needs no device. A [`GpuDevice`] then creates those
//! buffers and pipelines, and gives a [`Gpu`] that runs steps.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

mod adapter;
mod adapter_cache;
mod backend;
mod blueprint;
mod check;
mod commands;
mod device;
mod fault;
mod load;
mod lower;
mod matrix;
mod native;
#[cfg(not(target_family = "wasm"))]
mod offline;
mod pace;
mod peak;
mod records;
mod schedule;
#[cfg(not(target_family = "wasm"))]
pub mod spirv;
mod staging;
mod state;
mod target;
#[cfg(test)]
mod tests;
mod tiers;
mod timer;
mod tune;
#[cfg(any(target_os = "linux", target_os = "android", windows))]
mod unguarded;
mod upload;
#[cfg(target_family = "wasm")]
mod web;
mod wgsl;

#[cfg(not(target_family = "wasm"))]
use pollster::block_on;
#[cfg(target_family = "wasm")]
use web::block_on;

pub use adapter::{Adapter, ExternalDevice, adapters};
pub use backend::Gpu;
pub use check::Check;
pub use load::{GpuDevice, GpuLoadOptions, Lowered};
#[cfg(not(target_family = "wasm"))]
pub use offline::{Shader, kernels};
pub use target::Class;
pub use tiers::TierChoice;
pub use tune::{TuningResult, TuningSubject, tune};
