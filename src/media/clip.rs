//! Gathers decoded samples into one channel at the models' rate, within the limits.

use std::ops::RangeInclusive;

use kiln_base::{Error, Result};

use crate::resample::Resampler;

/// From half the rate of a telephone to the highest that converters offer.
const RATES: RangeInclusive<u32> = 4_000..=768_000;

/// Float files may pass 1, and some use the range of integers, but nothing real comes near this.
const MAX_AMPLITUDE: f32 = 1e12;

/// Lengths are in frames at the file's own rate.
pub struct Clip {
    rate: u32,
    max_seconds: usize,
    frames: u64,
    resampler: Resampler,
}

impl Clip {
    pub fn new(rate: u32, max_seconds: usize) -> Result<Self> {
        if !RATES.contains(&rate) {
            return Err(Error::Input(format!(
                "the clip has a sample rate of {rate} Hz; resample it to between {} and {} Hz",
                RATES.start(),
                RATES.end()
            )));
        }
        Ok(Self {
            rate,
            max_seconds,
            frames: 0,
            resampler: Resampler::new(rate as usize),
        })
    }

    pub fn check_room(&self, frames: u64) -> Result<()> {
        if frames > self.max_seconds as u64 * u64::from(self.rate) - self.frames {
            return Err(Error::Input(format!(
                "the clip is longer than the limit of {} seconds; cut it into shorter clips",
                self.max_seconds
            )));
        }
        Ok(())
    }

    pub fn push(&mut self, mono: &[f32], rate: u32) -> Result<()> {
        if rate != self.rate {
            return Err(Error::Input(
                "the clip changes its sample rate midway; convert it to one rate".into(),
            ));
        }
        if !mono.iter().all(|sample| sample.abs() < MAX_AMPLITUDE) {
            return Err(Error::Input(
                "the clip has samples that are huge, infinite or not numbers; export it again"
                    .into(),
            ));
        }
        self.check_room(mono.len() as u64)?;
        self.frames += mono.len() as u64;
        self.resampler.push(mono);
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<f32>> {
        if self.frames == 0 {
            return Err(Error::Input(
                "the clip has no samples; record or export it again".into(),
            ));
        }
        Ok(self.resampler.finish(self.frames))
    }
}
