use super::*;
use crate::{Picture, Sound};

#[test]
fn a_truncated_picture_is_refused_unless_every_pixel_is_there() {
    let mut wrong = Vec::new();
    for name in picture_names() {
        let file = fixture(&name);
        let whole = Picture::decode(&file).unwrap();
        // EXIF that follows the pixels is lost without a trace.
        if name.ends_with("late-exif.png") || name.ends_with("exif.webp") {
            continue;
        }
        for len in 0..file.len() {
            match Picture::decode(&file[..len]) {
                Ok(picture) if picture == whole => {}
                Err(error) if !error.to_string().contains("crashed") => {}
                _ => wrong.push((name.clone(), file.len() - len)),
            }
        }
    }
    assert_eq!(wrong, []);
}

#[test]
fn a_jpeg_that_ends_properly_but_lacks_blocks_is_refused() {
    let file = fixture("pictures/baseline.jpg");
    let short = [&file[..file.len() - 100], b"\xff\xd9"].concat();
    assert_refused(Picture::decode(&short), "damaged");
}

#[test]
fn a_jpeg_that_is_far_too_short_for_its_size_is_refused() {
    let mut file = fixture("pictures/progressive.jpg");
    let frame = file.windows(2).position(|it| it == b"\xff\xc2").unwrap();
    file[frame + 5..][..4].copy_from_slice(&[16_000u16.to_be_bytes(); 2].concat());
    assert_refused(Picture::decode(&file), "damaged");
}

#[test]
fn a_truncated_clip_that_states_its_length_is_refused() {
    for name in names("sounds").iter().filter(|x| !x.contains("piped")) {
        let file = fixture(name);
        for tenths in 1..7 {
            let result = Sound::decode(&file[..file.len() * tenths / 10], 1);
            assert!(result.is_err(), "{name} at {tenths} tenths");
        }
        let result = Sound::decode(&file[..file.len() * 9 / 10], 1);
        assert!(result.is_err() || name.ends_with(".mp3"), "{name}");
    }
}

fn mutate(file: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut file = file.to_vec();
    for _ in 0..random.usize(1..4) {
        // Headers hold most of what a decoder has to distrust.
        let reach = if random.bool() { 64 } else { file.len() };
        let at = random.usize(..reach.min(file.len()));
        match random.u8(..5) {
            0 => file[at] = random.u8(..),
            1 => file[at] ^= 1 << random.u8(..8),
            2 => file[at] = [0, 0x7f, 0x80, 0xff][random.usize(..4)],
            3 => file.insert(at, random.u8(..)),
            _ => _ = file.remove(at),
        }
    }
    file
}

fn survive_mutants(
    names: impl Iterator<Item = String>,
    mutants: u64,
    decode: fn(&[u8]) -> Result<()>,
) {
    let mut crashes = Vec::new();
    for name in names {
        let file = fixture(&name);
        for seed in 0..mutants {
            let result = decode(&mutate(&file, &mut fastrand::Rng::with_seed(seed)));
            if result.is_err() && refusal(result).contains("crashed") {
                crashes.push((name.clone(), seed));
            }
        }
    }
    assert_eq!(crashes, []);
}

#[test]
fn mutated_pictures_give_a_result_or_one_line() {
    survive_mutants(picture_names(), 400, |file| {
        let picture = Picture::decode(file)?;
        assert_eq!(picture.rgb.len(), picture.width * picture.height * 3);
        Ok(())
    });
}

#[test]
fn mutated_clips_give_a_result_or_one_line() {
    // Fewer, because resampling is slow without optimisation.
    survive_mutants(names("sounds").into_iter(), 32, |file| {
        let samples = Sound::decode(file, 2)?.samples;
        assert!(!samples.is_empty() && samples.iter().all(|sample| sample.is_finite()));
        Ok(())
    });
}
