//! Finds the GPUs that the user asked for. `no_gpus.rs` stands in for this in a build without them.

use kiln_backend::conformance::Probe;
use kiln_base::progress::Progress;
use kiln_base::{Cause, Error, Result};
use kiln_gpu::{Adapter, GpuDevice};

use super::options::{DeviceChoice, DeviceOptions};

#[derive(Default)]
pub struct Gpus {
    pub devices: Vec<GpuDevice>,
    /// Whether the first alone is used, if that holds the model.
    pub prefers_one: bool,
}

impl Gpus {
    pub fn open(
        choice: DeviceChoice,
        options: &DeviceOptions,
        probe: &Probe,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let prefers_one = choice == DeviceChoice::Auto;
        let open = |adapter: Adapter| {
            let adapter = adapter.with_cache(options.gpu_cache.as_deref());
            (adapter.vetted(options.gpu_features, probe, progress)).map(GpuDevice::new)
        };
        let devices = right_ones(
            choice.adapters()?.into_iter().map(open),
            prefers_one,
            progress,
        )?;
        Ok(Self {
            devices,
            prefers_one,
        })
    }

    pub fn names(&self) -> Vec<String> {
        let gpus = self.devices.iter().map(|gpu| gpu.adapter().info());
        gpus.map(|gpu| format!("{} on {}", gpu.name, gpu.api))
            .collect()
    }
}

/// Collects the GPUs that opened. If the user asked for none in particular, those that give wrong
/// results are left out, with a notice.
fn right_ones<T>(
    opened: impl Iterator<Item = Result<T>>,
    are_optional: bool,
    progress: &dyn Progress,
) -> Result<Vec<T>> {
    let is_kept = |gpu: &Result<T>| match gpu.as_ref().err().and_then(Error::cause) {
        Some(cause @ Cause::GpuWrong { .. }) if are_optional => {
            progress.notice(&format!(
                "warning: {cause}, so it is not used; update its driver"
            ));
            false
        }
        _ => true,
    };
    opened.filter(is_kept).collect()
}

impl DeviceChoice {
    /// Returns the adapters that this choice selects, with their default tiers and not yet checked.
    pub fn adapters(self) -> Result<Vec<Adapter>> {
        Ok(match self {
            Self::Cpu => Vec::new(),
            Self::Auto => best_gpus(),
            Self::Gpus(indices) => numbered_gpus(&indices)?,
            Self::External(external) => vec![Adapter::external(external)?],
        })
    }
}

/// Returns the first hardware GPU. If that is a discrete card, the other cards follow, but only
/// those of the same API, since Windows lists each card under two.
fn best_gpus() -> Vec<Adapter> {
    let mut real = kiln_gpu::adapters();
    real.retain(|gpu| !gpu.info().is_software);
    let Some(first) = real.first().map(Adapter::info) else {
        return real;
    };
    for gpu in real.split_off(1) {
        let is_new = !real.iter().any(|other| other.shares_memory_with(&gpu));
        if is_new && gpu.is_discrete() && gpu.info().api == first.api {
            real.push(gpu);
        }
    }
    real
}

fn numbered_gpus(indices: &[usize]) -> Result<Vec<Adapter>> {
    let all = kiln_gpu::adapters();
    let find = |&index: &usize| {
        all.get(index).cloned().ok_or_else(|| match index {
            0 => Cause::NoGpu.into(),
            _ => Error::Device(format!(
                "there is no gpu:{index}; `kiln devices` lists the GPUs"
            )),
        })
    };
    indices.iter().map(find).collect()
}

#[cfg(test)]
mod tests {
    use kiln_base::progress::Silent;

    use super::*;

    #[test]
    fn a_gpu_that_is_wrong_is_left_out_unless_it_was_asked_for() {
        let wrong = || {
            Err(Cause::GpuWrong {
                gpu: "a card".into(),
                fault: "NaN".into(),
            }
            .into())
        };
        assert_eq!(
            right_ones([wrong(), Ok(1)].into_iter(), true, &Silent).unwrap(),
            [1]
        );
        assert!(right_ones([wrong(), Ok(1)].into_iter(), false, &Silent).is_err());
        assert!(
            right_ones(
                [Err::<u8, _>(Cause::NoGpu.into())].into_iter(),
                true,
                &Silent
            )
            .is_err()
        );
    }
}
