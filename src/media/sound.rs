//! Decodes a sound file with Symphonia.

use std::io::Cursor;

use kiln_base::{Error, Result};
use symphonia::core::audio::Channels;
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as DecodeError;
use symphonia::core::formats::{FormatOptions, FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};
use symphonia::core::packet::Packet;
use symphonia::core::units::{Duration, Timestamp};
use symphonia::default::codecs::PcmDecoder;
use symphonia::default::formats::{FlacReader, MpaReader, OggReader};

use crate::clip::Clip;
use crate::fault::{contain_panic, damaged, unsupported};
use crate::identify::{Container, Format};
use crate::wav::Wav;
use crate::{MAX_SECONDS, id3};

/// Encoders of MP3 disagree on which of the first two frames they count.
const MP3_SLACK: u64 = 2 * 1152;

/// About how many samples of a WAV file are converted at a time.
const WAV_PACKET: usize = 8192;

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
        let max_seconds = max_seconds.min(MAX_SECONDS);
        contain_panic(container, || {
            let clip = match container {
                Container::Wav => read_wav(&Wav::parse(bytes)?, max_seconds),
                _ => read_compressed(container, bytes, max_seconds),
            };
            clip?.finish().map(|samples| Self { samples })
        })
    }
}

fn fault(container: Container, error: DecodeError) -> Error {
    match error {
        DecodeError::Unsupported(_) => unsupported(container),
        _ => damaged(container),
    }
}

fn mix(interleaved: &[f32], channels: usize) -> impl Iterator<Item = f32> {
    let frames = interleaved.chunks_exact(channels.max(1));
    frames.map(move |frame| frame.iter().sum::<f32>() / channels as f32)
}

fn read_wav(wav: &Wav, max_seconds: usize) -> Result<Clip> {
    let fault = |error| fault(Container::Wav, error);
    let mut clip = Clip::new(wav.rate, max_seconds)?;
    clip.check_room((wav.data.len() / wav.frame_bytes) as u64)?;
    // The decoder converts the samples as if they were one channel.
    let packet_frames = WAV_PACKET.div_ceil(wav.channels);
    let mut codec = AudioCodecParameters::new();
    (codec.for_codec(wav.codec).with_sample_rate(wav.rate))
        .with_channels(Channels::Discrete(1))
        .with_max_frames_per_packet((packet_frames * wav.channels) as u64);
    let mut decoder = PcmDecoder::try_new(&codec, &Default::default()).map_err(fault)?;
    let mut interleaved = Vec::new();
    for data in wav.data.chunks(packet_frames * wav.frame_bytes) {
        let samples = Duration::from((data.len() / wav.frame_bytes * wav.channels) as u64);
        let packet = Packet::new(0, Timestamp::ZERO, samples, data);
        let buffer = decoder.decode(&packet).map_err(fault)?;
        buffer.copy_to_vec_interleaved(&mut interleaved);
        let mono: Vec<f32> = mix(&interleaved, wav.channels).collect();
        clip.push(&mono, wav.rate)?;
    }
    Ok(clip)
}

fn read_compressed(container: Container, bytes: &[u8], max_seconds: usize) -> Result<Clip> {
    let bytes = id3::skip_trailer(bytes);
    // Joining MP3 files leaves tags in the middle, in which the reader would see frames.
    let (first, mut rest) = match container {
        Container::Mp3 => id3::split(bytes),
        _ => (id3::skip(bytes), &[][..]),
    };
    let mut reader = open(container, first)?;
    let rate = audio_track(container, &*reader)?.1.sample_rate;
    let mut clip = Clip::new(rate.ok_or_else(|| unsupported(container))?, max_seconds)?;
    while read_stream(container, &mut *reader, &mut clip)? {}
    while !rest.is_empty() {
        let part;
        (part, rest) = id3::split(rest);
        // What follows a tag at the end is another tag, if anything.
        if part.starts_with(b"\xff") {
            read_stream(container, &mut *open(container, part)?, &mut clip)?;
        }
    }
    Ok(clip)
}

fn open<'a>(container: Container, bytes: &'a [u8]) -> Result<Box<dyn FormatReader + 'a>> {
    let source: Box<dyn MediaSource + 'a> = match container {
        // If it could seek, the reader would guess a length from the bit rate.
        Container::Mp3 => Box::new(ReadOnlySource::new(bytes)),
        _ => Box::new(Cursor::new(bytes)),
    };
    let stream = MediaSourceStream::new(source, Default::default());
    let options = FormatOptions::default();
    let fault = |error| fault(container, error);
    Ok(match container {
        Container::Mp3 => Box::new(MpaReader::try_new(stream, options).map_err(fault)?),
        Container::Flac => Box::new(FlacReader::try_new(stream, options).map_err(fault)?),
        _ => Box::new(OggReader::try_new(stream, options).map_err(fault)?),
    })
}

fn audio_track(
    container: Container,
    reader: &dyn FormatReader,
) -> Result<(&Track, &AudioCodecParameters)> {
    (reader.default_track(TrackType::Audio))
        .and_then(|track| Some((track, track.codec_params.as_ref()?.audio()?)))
        .ok_or_else(|| unsupported(container))
}

/// Returns whether another stream follows, as it does in a chained Ogg file.
fn read_stream(
    container: Container,
    reader: &mut dyn FormatReader,
    clip: &mut Clip,
) -> Result<bool> {
    let is_mp3 = container == Container::Mp3;
    let (track, codec) = audio_track(container, reader)?;
    let (id, rate) = (track.id, codec.sample_rate.unwrap_or(0));
    let stated = track.num_frames.unwrap_or(0);
    clip.check_room(stated)?;
    // MP3 is trimmed here, because the decoder drops everything past the stated length, which is
    // only that of the first file if several were joined.
    let trim = |frames: Option<u32>| frames.filter(|_| is_mp3).unwrap_or(0) as usize;
    let (mut delay, padding) = (trim(track.delay), trim(track.padding));
    let options = AudioDecoderOptions::default().gapless(!is_mp3);
    let mut decoder = (symphonia::default::get_codecs().make_audio_decoder(codec, &options))
        .map_err(|error| fault(container, error))?;
    let (mut interleaved, mut mono) = (Vec::new(), Vec::new());
    let (mut frames, mut undecodable) = (0, false);
    let chained = loop {
        let decoded = match reader.next_packet() {
            Ok(Some(packet)) if packet.track_id != id => continue,
            Ok(Some(packet)) => decoder.decode(&packet),
            Ok(None) => break false,
            Err(DecodeError::ResetRequired) => break true,
            Err(DecodeError::IoError(_)) => return Err(damaged(container)),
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
        buffer.copy_to_vec_interleaved(&mut interleaved);
        let skipped = delay.min(buffer.frames());
        delay -= skipped;
        mono.extend(mix(&interleaved, buffer.num_planes()).skip(skipped));
        // The last frames so far may turn out to be the padding.
        let ready = mono.len().saturating_sub(padding);
        clip.push(&mono[..ready], rate)?;
        mono.drain(..ready);
        frames += ready as u64;
    };
    let slack = if is_mp3 { MP3_SLACK } else { 0 };
    if frames + slack < stated || (undecodable && frames == 0) {
        return Err(damaged(container));
    }
    Ok(chained)
}
