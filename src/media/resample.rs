//! Brings one channel to [`SAMPLE_RATE`] piece by piece, so that a clip is never held at its own.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler as _, SincInterpolationParameters, SincInterpolationType,
    WindowFunction, calculate_cutoff,
};

use crate::SAMPLE_RATE;

/// The filter's length in samples of the lower rate. It passes 90% of the band untouched.
const TAPS: usize = 256;
/// The filter's phases between two samples of the lower rate.
const PHASES: usize = 256;
const WINDOW: WindowFunction = WindowFunction::BlackmanHarris2;
/// The input samples that are resampled at a time.
const CHUNK: usize = 4096;

pub struct Resampler {
    rate: usize,
    /// `None` if the rate is already right.
    sinc: Option<Async<f32>>,
    pending: Vec<f32>,
    output: Vec<f32>,
    /// The outputs that come before the clip's first sample.
    delay: usize,
}

impl Resampler {
    pub fn new(rate: usize) -> Self {
        let mut resampler = Self {
            rate,
            sinc: None,
            pending: Vec::new(),
            output: Vec::new(),
            delay: 0,
        };
        if rate == SAMPLE_RATE {
            return resampler;
        }
        let decimation = rate.div_ceil(SAMPLE_RATE);
        let taps = TAPS * decimation;
        let parameters = SincInterpolationParameters::new(taps, WINDOW)
            .f_cutoff(calculate_cutoff(TAPS, WINDOW))
            .oversampling_factor(PHASES.div_ceil(decimation))
            .interpolation(SincInterpolationType::Linear);
        let ratio = SAMPLE_RATE as f64 / rate as f64;
        let sinc = Async::new_sinc(ratio, 1.0, &parameters, CHUNK, 1, FixedAsync::Input);
        resampler.sinc = Some(sinc.expect("the rate is in range"));
        // The filter's delay of half its length is seldom a whole number of outputs. Silence in
        // front extends it to an instant at which both rates have a sample.
        let lead = (taps / 2..).find(|lead| (lead * SAMPLE_RATE).is_multiple_of(rate));
        let lead = lead.expect("both rates have a sample at every whole second");
        resampler.pending = vec![0.0; lead - taps / 2];
        // rubato takes a step before its first output.
        resampler.delay = lead * SAMPLE_RATE / rate - 1;
        resampler
    }

    pub fn push(&mut self, samples: &[f32]) {
        let Some(sinc) = &mut self.sinc else {
            return self.output.extend_from_slice(samples);
        };
        self.pending.extend_from_slice(samples);
        let (chunks, rest) = self.pending.as_chunks::<CHUNK>();
        for chunk in chunks {
            let (start, room) = (self.output.len(), sinc.output_frames_next());
            self.output.resize(start + room, 0.0);
            let input = InterleavedSlice::new(&chunk[..], 1, CHUNK).expect("the length is exact");
            let mut output = InterleavedSlice::new_mut(&mut self.output[start..], 1, room)
                .expect("the length is exact");
            let (_, written) = (sinc.process_into_buffer(&input, &mut output, None))
                .expect("the buffers have the sizes that it asked for");
            self.output.truncate(start + written);
        }
        let consumed = self.pending.len() - rest.len();
        self.pending.drain(..consumed);
    }

    /// `frames` is the number of inputs. The length is rounded up, as librosa's is.
    pub fn finish(mut self, frames: u64) -> Vec<f32> {
        let len = (frames * SAMPLE_RATE as u64).div_ceil(self.rate as u64) as usize;
        while self.output.len() < self.delay + len {
            self.push(&[0.0; CHUNK]);
        }
        self.output.truncate(self.delay + len);
        self.output.drain(..self.delay);
        self.output.shrink_to_fit();
        self.output
    }
}
