//! Log-mel spectrograms, as transformers' feature extractors define them.

use std::f64::consts::TAU;

use crate::SAMPLE_RATE;
use crate::fft::Fft;

/// The samples from one frame to the next, which is 10 ms.
const HOP: usize = 160;

#[derive(Clone, Debug, PartialEq)]
pub struct Spectrogram {
    pub bins: usize,
    /// Frame by frame, `bins` values each.
    pub frames: Vec<f32>,
}

impl Spectrogram {
    /// `WhisperFeatureExtractor` without its padding to 30 seconds: `samples.len() / 160` frames.
    pub fn whisper(samples: &[f32], bins: usize) -> Self {
        let analysis = Analysis {
            window: 400,
            fft: 400,
            scale: MelScale::Slaney,
            magnitude: false,
            log: |mel| mel.max(1e-10).log10(),
        };
        let mut spectrogram = analysis.run(bins, samples.len() / HOP, |index| {
            let reflected = || {
                let period = 2 * (samples.len() - 1);
                let phase = index.unsigned_abs() % period;
                samples[phase.min(period - phase)]
            };
            sample(samples, index).unwrap_or_else(reflected)
        });
        let floor = spectrogram.frames.iter().copied().fold(f32::MIN, f32::max) - 8.0;
        for value in &mut spectrogram.frames {
            *value = (value.max(floor) + 4.0) / 4.0;
        }
        spectrogram
    }

    /// The frames that `Gemma4AudioFeatureExtractor` marks as valid, without its cut at 30 seconds:
    /// `(samples.len() - 1) / 160` of them.
    pub fn gemma4(samples: &[f32], bins: usize) -> Self {
        let analysis = Analysis {
            window: 320,
            fft: 512,
            scale: MelScale::Htk,
            magnitude: true,
            log: |mel| (mel + 0.001).ln(),
        };
        // A frame is valid if the clip also has the sample after its window.
        let count = samples.len().saturating_sub(1) / HOP;
        analysis.run(bins, count, |index| sample(samples, index).unwrap_or(0.0))
    }
}

fn sample(samples: &[f32], index: isize) -> Option<f32> {
    samples.get(usize::try_from(index).ok()?).copied()
}

struct Analysis {
    /// The length of the periodic Hann window, which is centred on the frame's first sample.
    window: usize,
    fft: usize,
    scale: MelScale,
    /// Whether the filters sum magnitudes, and not their squares.
    magnitude: bool,
    log: fn(f64) -> f64,
}

impl Analysis {
    fn run(&self, bins: usize, count: usize, sample: impl Fn(isize) -> f32) -> Spectrogram {
        let hann: Vec<f64> = (0..self.window)
            .map(|index| 0.5 - 0.5 * (TAU * index as f64 / self.window as f64).cos())
            .collect();
        let filters = self.filters(bins);
        let mut fft = Fft::new(self.fft);
        let mut windowed = vec![0.0; self.window];
        let mut spectrum = vec![0.0; self.fft / 2 + 1];
        let mut frames = Vec::with_capacity(count * bins);
        for frame in 0..count {
            let start = (frame * HOP) as isize - (self.window / 2) as isize;
            for ((value, weight), index) in windowed.iter_mut().zip(&hann).zip(start..) {
                *value = weight * f64::from(sample(index));
            }
            for (value, power) in spectrum.iter_mut().zip(fft.power(&windowed)) {
                *value = if self.magnitude { power.sqrt() } else { power };
            }
            frames.extend(filters.iter().map(|filter| {
                let terms = filter.iter().map(|&(bin, weight)| spectrum[bin] * weight);
                (self.log)(terms.sum()) as f32
            }));
        }
        Spectrogram { bins, frames }
    }

    /// Triangles whose corners are evenly spaced in mels, as the FFT's bins with their weights.
    fn filters(&self, bins: usize) -> Vec<Vec<(usize, f64)>> {
        let step = self.scale.mels(SAMPLE_RATE as f64 / 2.0) / (bins + 1) as f64;
        let triangle = |index: usize| {
            let [low, peak, high] = [0, 1, 2].map(|n| self.scale.hertz((index + n) as f64 * step));
            let height = match self.scale {
                // Slaney gives each triangle the same area.
                MelScale::Slaney => 2.0 / (high - low),
                MelScale::Htk => 1.0,
            };
            let weight = |bin: usize| {
                let hertz = (bin * SAMPLE_RATE) as f64 / self.fft as f64;
                let side = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
                (side > 0.0).then_some((bin, side * height))
            };
            (0..=self.fft / 2).filter_map(weight).collect()
        };
        (0..bins).map(triangle).collect()
    }
}

#[derive(Clone, Copy)]
enum MelScale {
    /// Linear up to 15 mels at 1 kHz, and then 27 mels for each factor of 6.4.
    Slaney,
    Htk,
}

impl MelScale {
    fn mels(self, hertz: f64) -> f64 {
        match self {
            Self::Slaney if hertz < 1000.0 => hertz * 15.0 / 1000.0,
            Self::Slaney => 15.0 + 27.0 * (hertz / 1000.0).log(6.4),
            Self::Htk => 2595.0 * (1.0 + hertz / 700.0).log10(),
        }
    }

    fn hertz(self, mels: f64) -> f64 {
        match self {
            Self::Slaney if mels < 15.0 => mels * 1000.0 / 15.0,
            Self::Slaney => 1000.0 * 6.4f64.powf((mels - 15.0) / 27.0),
            Self::Htk => 700.0 * (10f64.powf(mels / 2595.0) - 1.0),
        }
    }
}
