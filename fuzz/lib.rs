//! Joins a target of Kiln's `src/fuzz` to libFuzzer.

use std::path::Path;

use kiln::fuzz::Target;

#[macro_export]
macro_rules! target {
    ($target:expr) => {
        libfuzzer_sys::fuzz_target!(init: $crate::sow(&$target), |input: &[u8]| {
            $target.run(input);
        });
        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], len: usize, most: usize, seed: u32| {
            $crate::mutate(buffer, len, most, seed)
        });
    };
}

/// Puts seeds where `cargo fuzz run` looks for a corpus.
pub fn sow(target: &Target) {
    target.sow(&Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/corpus")).join(target.name));
}

/// Half of the mutations are Kiln's, and half libFuzzer's.
pub fn mutate(buffer: &mut [u8], len: usize, most: usize, seed: u32) -> usize {
    if seed.is_multiple_of(2) {
        return libfuzzer_sys::fuzzer_mutate(buffer, len, most);
    }
    let mut input = buffer[..len].to_vec();
    kiln::fuzz::mutate(&mut input, seed.into());
    input.truncate(most);
    buffer[..input.len()].copy_from_slice(&input);
    input.len()
}
