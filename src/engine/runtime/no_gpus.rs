//! Stands in for `gpus.rs` in a build for the CPU alone.

use kiln_backend::{Backend, Capacity, Program, Weights};
use kiln_base::{Error, Result};

use super::{Device, DeviceChoice};

pub struct Gpus;

impl Gpus {
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        match choice {
            DeviceChoice::Auto | DeviceChoice::Cpu => Ok(Self),
            DeviceChoice::Gpus(_) => Err(Error::Device(
                "this build cannot use a GPU; build with the `gpu` feature, or use the CPU".into(),
            )),
        }
    }

    pub fn names(&self) -> Vec<String> {
        Vec::new()
    }
}

impl Device {
    pub(super) fn has_room(&self, _: &Program, _: &Capacity) -> bool {
        true
    }

    pub(super) fn load_on_gpus(
        &self,
        _: &Program,
        _: &Weights,
        _: &Capacity,
    ) -> Option<Result<Box<dyn Backend>>> {
        None
    }
}
