//! Decodes a clip to one channel at the rate of the models.

use std::io::Cursor;
use std::ops::RangeInclusive;

use kiln_base::{Error, Result};
use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as DecodeError;
use symphonia::core::formats::{FormatOptions, FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};
use symphonia::default::formats::{FlacReader, MpaReader, OggReader, WavReader};

use crate::fault::{contain_panic, damaged, unsupported};
use crate::identify::{Container, Format, skip_id3};
use crate::resample::Resampler;
use crate::{MAX_SECONDS, wav};

/// From half the rate of a telephone to the highest that converters offer.
const RATES: RangeInclusive<u32> = 4_000..=768_000;

/// Encoders of MP3 disagree on which of the first two frames they count.
const MP3_SLACK: u64 = 2 * 1152;

#[derive(Clone, Debug, PartialEq)]
pub struct Sound {
    /// The mean of the channels, at [`SAMPLE_RATE`](crate::SAMPLE_RATE).
    pub samples: Vec<f32>,
}

impl Sound {
    /// Refuses a clip that is longer than `max_seconds` or [`MAX_SECONDS`]: from its header if that
    /// states a length, and otherwise on getting there.
    pub fn decode(bytes: &[u8], max_seconds: usize) -> Result<Self> {
        let container = Container::expect(bytes, Format::Sound)?;
        contain_panic(container, || {
            let mut reader = open(container, bytes)?;
            let mut clip = Clip::new(container, &*reader, max_seconds.min(MAX_SECONDS))?;
            while clip.read_stream(&mut *reader)? {}
            clip.finish()
        })
    }
}

fn fault(container: Container, error: DecodeError) -> Error {
    match error {
        DecodeError::Unsupported(_) => unsupported(container),
        _ => damaged(container),
    }
}

fn open<'a>(container: Container, bytes: &'a [u8]) -> Result<Box<dyn FormatReader + 'a>> {
    let source: Box<dyn MediaSource + 'a> = match container {
        Container::Wav => {
            let file = wav::normalize(bytes).ok_or_else(|| damaged(container))?;
            Box::new(ReadOnlySource::new(file))
        }
        // If it could seek, the reader would guess a length from the bit rate.
        Container::Mp3 => Box::new(ReadOnlySource::new(skip_id3(bytes))),
        _ => Box::new(Cursor::new(skip_id3(bytes))),
    };
    let stream = MediaSourceStream::new(source, Default::default());
    let options = FormatOptions::default();
    let fault = |error| fault(container, error);
    Ok(match container {
        Container::Wav => Box::new(WavReader::try_new(stream, options).map_err(fault)?),
        Container::Mp3 => Box::new(MpaReader::try_new(stream, options).map_err(fault)?),
        Container::Flac => Box::new(FlacReader::try_new(stream, options).map_err(fault)?),
        _ => Box::new(OggReader::try_new(stream, options).map_err(fault)?),
    })
}

fn track(container: Container, reader: &dyn FormatReader) -> Result<&Track> {
    let track = reader.default_track(TrackType::Audio);
    track.ok_or_else(|| unsupported(container))
}

/// A clip as far as it has been decoded. Lengths are in frames at the file's own rate.
struct Clip {
    container: Container,
    rate: u32,
    max_seconds: usize,
    frames: u64,
    resampler: Resampler,
}

impl Clip {
    fn new(container: Container, reader: &dyn FormatReader, max_seconds: usize) -> Result<Self> {
        let codec = track(container, reader)?.codec_params.as_ref();
        let rate = codec.and_then(|codec| codec.audio()?.sample_rate);
        let rate = rate.ok_or_else(|| unsupported(container))?;
        if !RATES.contains(&rate) {
            return Err(Error::Input(format!(
                "the clip has a sample rate of {rate} Hz; resample it to between {} and {} Hz",
                RATES.start(),
                RATES.end()
            )));
        }
        Ok(Self {
            container,
            rate,
            max_seconds,
            frames: 0,
            resampler: Resampler::new(rate as usize),
        })
    }

    fn decoder(&self, track: &Track) -> Result<Box<dyn AudioDecoder>> {
        let codec = track.codec_params.as_ref().and_then(|codec| codec.audio());
        let codec = codec.ok_or_else(|| unsupported(self.container))?;
        // The decoder would drop all but the first of several MP3 files that were joined.
        let options = AudioDecoderOptions::default().gapless(self.container != Container::Mp3);
        let decoder = symphonia::default::get_codecs().make_audio_decoder(codec, &options);
        decoder.map_err(|error| fault(self.container, error))
    }

    /// Returns whether another stream follows, as it does in a chained Ogg file.
    fn read_stream(&mut self, reader: &mut dyn FormatReader) -> Result<bool> {
        let container = self.container;
        let is_mp3 = container == Container::Mp3;
        let track = track(container, reader)?.clone();
        // Zero is what an encoder leaves there when it cannot seek back.
        let stated = track.num_frames.filter(|&frames| frames > 0);
        let stated_end = self.frames.saturating_add(stated.unwrap_or(0));
        self.check_length(stated_end)?;
        let trim = |frames: Option<u32>| frames.filter(|_| is_mp3).unwrap_or(0) as usize;
        let (mut delay, padding) = (trim(track.delay), trim(track.padding) as u64);
        let mut decoder = self.decoder(&track)?;
        let mut interleaved: Vec<f32> = Vec::new();
        let mut undecodable = false;
        let chained = loop {
            let decoded = match reader.next_packet() {
                Ok(Some(packet)) if packet.track_id != track.id => continue,
                Ok(Some(packet)) => decoder.decode(&packet),
                Ok(None) => break false,
                Err(DecodeError::ResetRequired) => break true,
                Err(error @ DecodeError::IoError(_)) => return Err(fault(container, error)),
                Err(error) => Err(error),
            };
            let buffer = match decoded {
                // Tags at the end of an MP3 can look like frames. It is damage if sound follows.
                Err(_) if is_mp3 => {
                    undecodable = true;
                    continue;
                }
                Err(error) => return Err(fault(container, error)),
                Ok(_) if undecodable => return Err(damaged(container)),
                Ok(buffer) => buffer,
            };
            if buffer.spec().rate() != self.rate {
                return Err(Error::Input(
                    "the clip changes its sample rate midway; convert it to one rate".into(),
                ));
            }
            let channels = buffer.num_planes();
            let skipped = delay.min(buffer.frames());
            delay -= skipped;
            self.frames += (buffer.frames() - skipped) as u64;
            self.check_length(self.frames.saturating_sub(padding))?;
            buffer.copy_to_vec_interleaved(&mut interleaved);
            self.push(&interleaved[skipped * channels..], channels)?;
        };
        let slack = if is_mp3 { MP3_SLACK } else { 0 };
        if self.frames + slack < stated_end || (undecodable && self.frames == 0) {
            return Err(damaged(container));
        }
        if stated.is_some() && self.frames <= stated_end + padding {
            self.frames = self.frames.min(stated_end);
        }
        self.check_length(self.frames)?;
        Ok(chained)
    }

    fn push(&mut self, interleaved: &[f32], channels: usize) -> Result<()> {
        // Float files may pass 1, and some use the range of integers. Far beyond that, the power
        // of a spectrum overflows.
        if !interleaved.iter().all(|sample| sample.abs() < 1e12) {
            return Err(Error::Input(
                "the clip has samples that are infinite or not numbers; export it again".into(),
            ));
        }
        let frames = interleaved.chunks_exact(channels.max(1));
        let mean = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
        self.resampler.push(frames.map(mean));
        Ok(())
    }

    fn check_length(&self, frames: u64) -> Result<()> {
        if frames > self.max_seconds as u64 * u64::from(self.rate) {
            return Err(Error::Input(format!(
                "the clip is longer than the limit of {} seconds; cut it into shorter clips",
                self.max_seconds
            )));
        }
        Ok(())
    }

    fn finish(self) -> Result<Sound> {
        if self.frames == 0 {
            return Err(Error::Input(
                "the clip has no samples; record or export it again".into(),
            ));
        }
        let samples = self.resampler.finish(self.frames);
        Ok(Sound { samples })
    }
}
