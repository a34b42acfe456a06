//! Mutations that know a little of the formats: most of what matters in them is a count or a name.

use std::ops::Range;

use fastrand::Rng;

/// Makes one change after the settings. The same seed makes the same change.
pub fn mutate(input: &mut Vec<u8>, seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let mut rest = input.split_off(input.len().min(1));
    // Not every kind of change finds a place in every input.
    while !rest.is_empty() && change(&mut rest, rng).is_none() {}
    input.extend(rest);
}

fn change(bytes: &mut Vec<u8>, rng: &mut Rng) -> Option<()> {
    let (places, new) = match rng.u8(..12) {
        0..3 => {
            let numbers = runs(bytes, |byte| byte.is_ascii_digit());
            let place = rng.choice(&numbers)?.clone();
            let old = str::from_utf8(&bytes[place.clone()]).ok()?.parse().ok()?;
            let new = near(old, rng).to_string().into_bytes();
            (alike(bytes, place, numbers, rng), new)
        }
        3..6 => {
            // Small little-endian counts, but not the last letter of a name before one.
            let is_count = |&at: &usize| match bytes[at..at + 4] {
                [low @ (1..), high, 0, 0] => high == 0 || !low.is_ascii_graphic(),
                _ => false,
            };
            let starts = (0..bytes.len().saturating_sub(3)).filter(is_count);
            let counts = Vec::from_iter(starts.map(|at| at..at + 4));
            let place = rng.choice(&counts)?.clone();
            let old = u32::from_le_bytes(bytes[place.clone()].try_into().ok()?);
            let new = (near(old.into(), rng) as u32).to_le_bytes().into();
            (alike(bytes, place, counts, rng), new)
        }
        6..9 => {
            let words = runs(bytes, |it| {
                it.is_ascii_alphanumeric() || b"%@$_.".contains(&it)
            });
            let place = rng.choice(&words)?.clone();
            let sigil = |word: &Range<usize>| b"%@$".iter().find(|&&it| it == bytes[word.start]);
            let peers = Vec::from_iter(words.iter().filter(|it| sigil(it) == sigil(&place)));
            let new = bytes[rng.choice(peers)?.clone()].to_vec();
            (vec![place], new)
        }
        9 => {
            let lines = runs(bytes, |byte| byte != b'\n');
            let (place, other) = (rng.choice(&lines)?.clone(), rng.choice(&lines)?.clone());
            (vec![place], bytes[other].repeat(rng.usize(..2)))
        }
        10 => {
            let mut span = || {
                let start = rng.usize(..bytes.len());
                start..bytes.len().min(start + rng.usize(..24))
            };
            (vec![span()], bytes[span()].to_vec())
        }
        _ => {
            let at = rng.usize(..bytes.len());
            (std::iter::once(at..at + 1).collect(), vec![rng.u8(..)])
        }
    };
    let before = bytes.clone();
    for place in places.into_iter().rev() {
        bytes.splice(place, new.iter().copied());
    }
    (*bytes != before).then_some(())
}

fn runs(bytes: &[u8], belongs: impl Fn(u8) -> bool) -> Vec<Range<usize>> {
    let (mut runs, mut start) = (Vec::new(), 0);
    for run in bytes.chunk_by(|&a, &b| belongs(a) == belongs(b)) {
        runs.extend(belongs(run[0]).then_some(start..start + run.len()));
        start += run.len();
    }
    runs
}

/// `place` alone, or every place with the same content: a size that changes everywhere still fits.
fn alike(
    bytes: &[u8],
    place: Range<usize>,
    mut all: Vec<Range<usize>>,
    rng: &mut Rng,
) -> Vec<Range<usize>> {
    let is_everywhere = rng.bool();
    all.retain(|it| *it == place || is_everywhere && bytes[it.clone()] == bytes[place.clone()]);
    all
}

/// A number beside `old`, a small one, or one at the edge of a power of two.
fn near(old: u64, rng: &mut Rng) -> u64 {
    match rng.u8(..8) {
        0 => old.wrapping_add(1),
        1 => old.wrapping_sub(1),
        2 => old.wrapping_mul(rng.u64(2..4)),
        3 => old / 2,
        4 | 5 => rng.u64(..40),
        _ => (1u64 << rng.u32(..34)) - rng.u64(..2),
    }
}
