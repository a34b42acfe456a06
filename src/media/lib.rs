//! Pictures and sound, from a file's bytes to the pixels and spectrograms that a projector reads.

mod chunks;
mod clip;
mod fault;
mod fft;
mod filter;
mod id3;
mod identify;
mod orient;
mod picture;
mod resample;
mod resize;
mod sound;
mod spectrogram;
#[cfg(test)]
mod tests;
mod wav;

pub use filter::Filter;
pub use identify::{Container, Format, identify};
pub use picture::Picture;
pub use sound::Sound;
pub use spectrogram::Spectrogram;

/// The most pixels in a picture: 268 million, where the largest sensors in phones have 200.
pub const MAX_PIXELS: usize = 1 << 28;

/// The longest clip. An hour is 230 MB of samples, and at 12.5 to 25 tokens a second it takes
/// 45,000 to 90,000 tokens of context.
pub const MAX_SECONDS: usize = 3600;

/// The largest file: several times a JPEG of 200 million pixels, or 25 minutes of a CD as WAV.
pub const MAX_FILE_BYTES: usize = 256 << 20;

/// The samples in a second of a [`Sound`].
pub const SAMPLE_RATE: usize = 16_000;
