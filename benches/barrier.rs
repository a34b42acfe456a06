//! Times a job of the CPU's pool in which every thread takes one item and does nothing with it.
//!
//!     cargo bench --bench barrier

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use kiln_cpu::{CpuOptions, ThreadPool};

const JOBS: u32 = 100_000;
const ROUNDS: usize = 9;

fn main() -> kiln_base::Result<()> {
    let threads = CpuOptions::default_threads();
    let mut pool = ThreadPool::new(threads)?;
    let mut micros = [(); ROUNDS].map(|()| {
        let started = Instant::now();
        for _ in 0..JOBS {
            // Without this wait the caller would take all the items before a worker came.
            let arrived = AtomicUsize::new(0);
            pool.run(threads, &|_, _| {
                arrived.fetch_add(1, Relaxed);
                while arrived.load(Relaxed) < threads {
                    std::hint::spin_loop();
                }
            });
        }
        (started.elapsed() / JOBS).as_secs_f64() * 1e6
    });
    micros.sort_by(f64::total_cmp);
    let [least, .., most] = micros;
    let median = micros[ROUNDS / 2];
    println!("{threads} threads: {median:.2} µs ({least:.2} to {most:.2} in {ROUNDS} rounds)");
    Ok(())
}
