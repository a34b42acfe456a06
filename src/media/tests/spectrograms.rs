use super::*;
use crate::Spectrogram;

fn assert_matches(prefix: &str, extract: fn(&[f32], usize) -> Spectrogram) {
    let samples = floats("spectrograms/samples.f32");
    let mut names = names("spectrograms");
    names.retain(|name| name.contains(prefix));
    assert!(!names.is_empty());
    for name in names {
        let [len, bins] = numbers(&name, prefix).try_into().unwrap();
        let found = extract(&samples[..len], bins);
        let difference = largest_difference(&found.frames, &floats(&name));
        assert!(difference < 1e-4, "{name}: {difference}");
    }
}

#[test]
fn whisper_gives_transformers_features() {
    assert_matches("whisper", Spectrogram::whisper);
}

#[test]
fn gemma4_gives_transformers_valid_features() {
    assert_matches("gemma4", Spectrogram::gemma4);
}

#[test]
fn clips_shorter_than_a_window_work() {
    for (len, whisper, gemma4) in [(0, 0, 0), (1, 0, 0), (159, 0, 0), (160, 1, 0), (199, 1, 1)] {
        let samples = vec![0.25; len];
        assert_eq!(Spectrogram::whisper(&samples, 8).frames.len(), whisper * 8);
        assert_eq!(Spectrogram::gemma4(&samples, 8).frames.len(), gemma4 * 8);
    }
}
