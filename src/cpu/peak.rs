//! Measures the two limits that a kernel can reach: memory bandwidth, and the rate of int8
//! multiply-adds.

use std::hint::black_box;

use bytemuck::Zeroable;
use kiln_base::Result;
use kiln_base::time::Instant;
use kiln_formats::quant::{BLOCK, ConstScheme, Scheme};

use super::memory::{CACHE_LINE, Region};
use super::pool::ThreadPool;
use super::simd::{BlockPart, Floats, Int8Block, Ints, R, Simd};

/// The size of the buffer that is read, which is larger than most processors' caches.
const READ_BYTES: usize = 512 << 20;
const CHUNK_BYTES: usize = 1 << 20;
const ROUNDS: usize = 5;

/// Returns the highest rate of a few rounds, in items a second.
fn best_rate(pool: &mut ThreadPool, items: usize, work: impl Fn(usize) + Sync) -> f64 {
    let round = |_| {
        let started = Instant::now();
        pool.run(items, &|item, _| work(item));
        items as f64 / started.elapsed().as_secs_f64()
    };
    (0..ROUNDS).map(round).fold(0.0, f64::max)
}

pub fn bytes_a_second<S: Simd>(s: S, pool: &mut ThreadPool) -> Result<f64> {
    let mut region = Region::new(READ_BYTES, "a test of the memory's speed")?;
    region.get_mut().fill(1u8);
    let bytes: &[u8] = region.get();
    let rate = best_rate(pool, READ_BYTES / CHUNK_BYTES, |item| {
        s.vectorize(
            #[inline(always)]
            || {
                let mut all = s.splat_int(0);
                let (chunk, run) = (
                    &bytes[item * CHUNK_BYTES..][..CHUNK_BYTES],
                    CHUNK_BYTES / S::STREAMS,
                );
                for at in (0..run).step_by(CACHE_LINE) {
                    for stream in 0..S::STREAMS {
                        let line = &chunk[stream * run + at..];
                        s.prefetch(line, S::PREFETCH);
                        all = all | s.load_words(line);
                    }
                }
                black_box(all.to_floats().sum());
            },
        )
    });
    Ok(rate * CHUNK_BYTES as f64)
}

/// Measures the best case: 4-bit weights, with no scales to apply.
pub fn multiply_adds_a_second<S: Simd>(s: S, pool: &mut ThreadPool) -> f64 {
    const TOKENS: usize = 4;
    struct Nibbles;
    impl ConstScheme for Nibbles {
        const SCHEME: Scheme = Scheme::with_min(4, BLOCK);
    }
    const RUNS: usize = 64;
    const REPEATS: usize = 64;
    let rate = best_rate(pool, 64 * pool.threads(), |_| {
        s.vectorize(
            #[inline(always)]
            || {
                let x = [[Int8Block::zeroed(); TOKENS]; RUNS];
                let levels = black_box([[s.splat_int(0); 8]; R]);
                let mut all = s.splat_int(0);
                for _ in 0..REPEATS {
                    for x in black_box(&x) {
                        let dots = s.dot::<Nibbles, TOKENS>(&levels, x, BlockPart::Whole);
                        for &dot in dots.as_flattened() {
                            all = all ^ dot;
                        }
                    }
                }
                black_box(all.to_floats().sum());
            },
        )
    });
    rate * (REPEATS * RUNS * TOKENS * R * S::LANES * BLOCK) as f64
}
