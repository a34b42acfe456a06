use std::f64::consts::TAU;

use super::*;
use crate::{SAMPLE_RATE, Sound};

const PCM: u16 = 1;
const FLOAT: u16 = 3;

fn wav(encoding: u16, bits: u16, channels: u16, rate: u32, data: &[u8]) -> Vec<u8> {
    let block = channels * bits / 8;
    let fields: [&[u8]; _] = [
        b"RIFF",
        &(36 + data.len() as u32).to_le_bytes(),
        b"WAVEfmt \x10\0\0\0",
        &encoding.to_le_bytes(),
        &channels.to_le_bytes(),
        &rate.to_le_bytes(),
        &rate.wrapping_mul(block.into()).to_le_bytes(),
        &block.to_le_bytes(),
        &bits.to_le_bytes(),
        b"data",
        &(data.len() as u32).to_le_bytes(),
        data,
    ];
    fields.concat()
}

fn float_wav(rate: u32, samples: &[f32]) -> Vec<u8> {
    let data: Vec<u8> = samples.iter().flat_map(|x| x.to_le_bytes()).collect();
    wav(FLOAT, 32, 1, rate, &data)
}

fn tones(tones: &[(f64, f64)], rate: usize, len: usize) -> Vec<f32> {
    let sample = |index| {
        let angle = TAU * index as f64 / rate as f64;
        let parts = tones
            .iter()
            .map(|(hertz, peak)| peak * (hertz * angle).sin());
        parts.sum::<f64>() as f32
    };
    (0..len).map(sample).collect()
}

fn decode(file: &[u8]) -> Vec<f32> {
    Sound::decode(file, 10).unwrap().samples
}

/// Leaves out the ends, where the sudden start and stop make any filter ring.
fn difference_inside(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let inside = found.len() / 4..found.len() * 3 / 4;
    largest_difference(&found[inside.clone()], &expected[inside])
}

#[test]
fn every_clip_has_its_tones_on_time_and_its_exact_length() {
    for name in names("sounds") {
        let len = numbers(&name, "/")[0] * SAMPLE_RATE / 1000;
        let expected = tones(&[(440.0, 0.3), (1730.0, 0.2)], SAMPLE_RATE, len);
        let sound = Sound::decode(&fixture(&name), 1);
        let found = sound.unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(found.samples.len(), len, "{name}");
        let lossy = ["mp3", "ogg", "u8", "law"].iter().any(|x| name.contains(x));
        // Being one sample late would make a difference of 0.18.
        let tolerance = if lossy { 0.04 } else { 0.002 };
        let difference = difference_inside(&found.samples, &expected);
        assert!(difference < tolerance, "{name}: {difference}");
    }
}

#[test]
fn the_models_rate_passes_through_exactly() {
    let data = [i16::MIN, -1, 0, 12_345, i16::MAX].map(i16::to_le_bytes);
    let found = decode(&wav(PCM, 16, 1, 16_000, data.as_flattened()));
    let expected = [-32_768.0, -1.0, 0.0, 12_345.0, 32_767.0].map(|x| x / 32_768.0);
    assert_eq!(found, expected);
}

#[test]
fn resampling_keeps_the_band_and_removes_what_lies_above_it() {
    for rate in [22_050, 44_100, 44_101, 48_000, 192_000] {
        let input = tones(&[(7_000.0, 0.1), (8_300.0, 0.5)], rate, rate / 5);
        let found = decode(&float_wav(rate as u32, &input));
        let difference = difference_inside(&found, &tones(&[(7_000.0, 0.1)], SAMPLE_RATE, 3200));
        assert!(difference < 0.002, "{rate}: {difference}");
    }
    assert_eq!(decode(&float_wav(768_000, &[0.5])).len(), 1);
    assert_eq!(decode(&float_wav(4_000, &[0.5])).len(), 4);
}

#[test]
fn any_number_of_channels_gives_their_mean() {
    for channels in [2, 3, 8, 32, 64] {
        let mut data = vec![0; usize::from(channels) * 2];
        data[1] = 0x40;
        let found = decode(&wav(PCM, 16, channels, 16_000, &data));
        assert_eq!(found, [0.5 / f32::from(channels)]);
    }
}

#[test]
fn a_wav_of_unknown_length_is_read_to_its_end() {
    for (riff, data) in [(u32::MAX, u32::MAX), (0, 0), (36, 0), (0, 0x7fff_ffff)] {
        let mut file = wav(PCM, 16, 1, 16_000, &[0, 0x40, 0, 0xc0, 7]);
        file[4..8].copy_from_slice(&riff.to_le_bytes());
        file[40..44].copy_from_slice(&data.to_le_bytes());
        assert_eq!(decode(&file), [0.5, -0.5]);
    }
}

#[test]
fn an_mp3_without_a_stated_length_is_read_to_its_end() {
    // The encoder was given two seconds, and adds its delay and padding.
    assert!((32_000..34_000).contains(&decode(&fixture("headerless.mp3")).len()));
}

#[test]
fn id3_tags_around_a_flac_file_change_nothing() {
    let flac = fixture("sounds/stereo-200.flac");
    let tagged = [&b"ID3\x03\0\0\0\0\0\x02ab"[..], &flac, b"TAG", &[0; 125]].concat();
    assert_eq!(decode(&tagged), decode(&flac));
}

#[test]
fn joined_files_are_read_to_their_end() {
    let twice = |name| decode(&fixture(name).repeat(2)).len();
    assert_eq!(twice("sounds/tagged-300.mp3"), 9_600);
    // With no tag between them, the gap at the joint stays.
    assert!((9_600..12_000).contains(&twice("sounds/mono-300.mp3")));
    let ogg = [fixture("sounds/stereo-300.ogg"), fixture("second.ogg")];
    assert_eq!(decode(&ogg.concat()).len(), 4_800 + 1_600);
}

#[test]
fn a_long_clip_is_refused_whether_or_not_its_header_tells() {
    let second = |extra: usize| wav(PCM, 8, 1, 16_000, &vec![128; 16_000 + extra]);
    assert!(Sound::decode(&second(0), 1).is_ok());
    assert_refused(Sound::decode(&second(1), 1), "longer than");
    assert_refused(Sound::decode(&fixture("headerless.mp3"), 1), "longer than");
    // The low bits of the number of samples in STREAMINFO.
    let mut flac = fixture("sounds/stereo-200.flac");
    flac[22..26].fill(0xff);
    assert_refused(Sound::decode(&flac, usize::MAX), "3600 seconds");
}

#[test]
fn senseless_clips_are_refused() {
    let refuse = |rate, samples: &[f32], words| {
        assert_refused(Sound::decode(&float_wav(rate, samples), 1), words);
    };
    refuse(16_000, &[], "no samples");
    refuse(16_000, &[0.0, f32::NAN], "not numbers");
    refuse(44_100, &[f32::INFINITY], "infinite");
    refuse(1, &[0.0], "sample rate");
    refuse(u32::MAX, &[0.0], "sample rate");
    refuse(0, &[0.0], "sample rate");
}
