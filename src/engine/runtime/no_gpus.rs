//! Stands in for `gpus.rs` in a build for the CPU alone.

use kiln_backend::conformance::Probe;
use kiln_base::progress::Progress;
use kiln_base::{Error, Result};

use super::options::{DeviceChoice, DeviceOptions};

#[derive(Default)]
pub struct Gpus {}

impl Gpus {
    pub fn open(
        choice: DeviceChoice,
        _: &DeviceOptions,
        _: &Probe,
        _: &dyn Progress,
    ) -> Result<Self> {
        match choice {
            DeviceChoice::Auto | DeviceChoice::Cpu => Ok(Self {}),
            DeviceChoice::Gpus(_) => Err(Error::Device(
                "this build cannot use a GPU; build with the `gpu` feature, or use the CPU".into(),
            )),
        }
    }

    pub fn names(&self) -> Vec<String> {
        Vec::new()
    }
}
