//! The interface of the GPU backend, which finds no adapter until the backend replaces this file.

use kiln_ir::{Bounds, Step};

use super::{Backend, Capacity, Program, Weights};
use crate::error::{Error, Result};

pub enum Adapter {}

pub enum Gpu {}

#[derive(serde::Serialize)]
pub struct AdapterInfo {
    pub name: String,
    pub api: String,
    pub kind: String,
    pub is_software: bool,
    pub features: Vec<&'static str>,
}

pub struct Kernel {
    pub name: String,
    pub source: String,
}

pub fn adapters() -> Vec<Adapter> {
    Vec::new()
}

pub fn kernels(_: &Program, _: &Capacity) -> Result<Vec<Kernel>> {
    Err(Error::Device("this build has no GPU backend".into()))
}

impl Adapter {
    pub fn info(&self) -> AdapterInfo {
        match *self {}
    }
}

impl Gpu {
    pub fn load(adapter: &Adapter, _: &Program, _: &Weights, _: &Capacity) -> Result<Self> {
        match *adapter {}
    }
}

impl Backend for Gpu {
    fn bounds(&self) -> Bounds {
        match *self {}
    }

    fn run(&mut self, _: &Step) -> Result<&[f32]> {
        match *self {}
    }
}
