//! The fixtures come from `scripts/make_media_files.py`.

mod damage;
mod identify;
mod pictures;
mod sounds;
mod spectrograms;

use std::fs;
use std::path::{Path, PathBuf};

use kiln_base::{Error, Result};

fn path(name: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    root.join("../../tests/data/media-files").join(name)
}

fn fixture(name: &str) -> Vec<u8> {
    fs::read(path(name)).unwrap()
}

fn floats(name: &str) -> Vec<f32> {
    let bytes = fixture(name);
    let words = bytes.as_chunks().0.iter();
    words.map(|word| f32::from_le_bytes(*word)).collect()
}

fn names(folder: &str) -> Vec<String> {
    let mut names: Vec<_> = (fs::read_dir(path(folder)).unwrap())
        .map(|entry| format!("{folder}/{}", entry.unwrap().file_name().display()))
        .collect();
    names.sort();
    assert!(!names.is_empty());
    names
}

fn picture_names() -> impl Iterator<Item = String> {
    let names = names("pictures").into_iter();
    names.filter(|name| !name.ends_with(".rgb"))
}

/// The numbers in a fixture's name, from `prefix` on.
fn numbers(name: &str, prefix: &str) -> Vec<usize> {
    let stem = name.rsplit_once('.').unwrap().0;
    let parts = stem.split_once(prefix).unwrap().1.split(['-', 'x']);
    parts.filter_map(|part| part.parse().ok()).collect()
}

fn largest_difference<T: Copy + Into<f32>>(found: &[T], expected: &[T]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let differences = (found.iter().zip(expected)).map(|(&a, &b)| (a.into() - b.into()).abs());
    differences.max_by(f32::total_cmp).unwrap_or(0.0)
}

/// The error's text, which has to be one line with a cause and a remedy.
#[track_caller]
fn refusal<T>(result: Result<T>) -> String {
    let Err(Error::Input(line)) = result else {
        panic!("the input was not refused");
    };
    assert!(line.contains("; ") && !line.contains('\n'), "{line}");
    line
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let line = refusal(result);
    assert!(line.contains(words), "{line}");
}
