//! A spinning thread pool, whose persistent workers share the items of one job at a time.
//!
//! Each thread starts on its own range of consecutive items, so that it reads one stream of
//! weights, and then steals from the others' ranges, so that a slow core holds nobody up. The
//! caller works too, and never waits for a worker that has not joined the job, so one that is
//! asleep or descheduled causes no delay.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use kiln_base::system::logical_cores;
use kiln_base::{Cause, Result};

use super::memory::Scratch;

/// A waiting thread spins this many times before it starts to yield.
const SPINS: u32 = 2000;
/// A worker parks after this long without a job, which is longer than the host takes between two
/// tokens.
const IDLE_TIMEOUT: Duration = Duration::from_millis(2);

/// The *gate* is one atomic word that holds the job's number, how many threads the job is for,
/// whether workers may still join it, and how many workers are inside.
const NEXT_JOB: u64 = 1 << 32;
const THREAD: u64 = 1 << 16;
const OPEN: u64 = 1 << 15;
const INSIDE: u64 = OPEN - 1;

fn threads_in(gate: u64) -> usize {
    (gate % NEXT_JOB / THREAD) as usize
}

pub type WorkFn<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

pub struct ThreadPool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    /// The number of threads that jobs may use, including the caller's.
    limit: usize,
    /// The number of threads that the last job was for.
    used: usize,
    scratch: Scratch,
}

#[repr(C, align(128))]
struct PoolState {
    gate: AtomicU64,
    /// Written only while the gate is closed, and read only by threads that found it open.
    job: UnsafeCell<(*const WorkFn<'static>, usize)>,
    /// For each thread, how many items of its range have been taken.
    taken: Box<[PaddedCounter]>,
    is_asleep: Box<[AtomicBool]>,
    /// How many times to spin before yielding. It is 0 if there are more threads than cores, since
    /// spinning would then keep a core from a thread that has work.
    spins: u32,
    panicked: AtomicBool,
    closing: AtomicBool,
}

/// A counter on a cache line of its own, to avoid false sharing.
#[repr(align(128))]
struct PaddedCounter(AtomicUsize);

// SAFETY: the gate orders all access to `job`, and what that points to is `Sync`.
unsafe impl Sync for PoolState {}
// SAFETY: as above.
unsafe impl Send for PoolState {}

impl ThreadPool {
    pub fn new(threads: usize) -> Result<Self> {
        let idle: &'static WorkFn = &|_, _| {};
        let shared = Arc::new(PoolState {
            gate: AtomicU64::new(0),
            job: UnsafeCell::new((idle, 0)),
            taken: (0..threads)
                .map(|_| PaddedCounter(AtomicUsize::new(0)))
                .collect(),
            is_asleep: (0..threads).map(|_| AtomicBool::new(false)).collect(),
            spins: if threads <= logical_cores() { SPINS } else { 0 },
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let mut pool = Self {
            shared,
            workers: Vec::new(),
            limit: threads,
            used: 0,
            scratch: Scratch::default(),
        };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("kiln-{thread}"));
            let worker = builder
                .spawn(move || shared.serve(thread))
                .map_err(|error| Cause::NoThread {
                    reason: error.to_string(),
                })?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.limit
    }

    /// Restricts jobs to `threads` threads, and lets the others go to sleep.
    pub fn limit(&mut self, threads: usize) {
        self.limit = threads.min(self.workers.len() + 1);
    }

    /// Calls `work` once for each item in `0..items`, and returns when all are done.
    pub fn run(&mut self, items: usize, work: &WorkFn) {
        let threads = self.limit.min(items);
        if threads <= 1 {
            return (0..items).for_each(|item| work(item, &mut self.scratch));
        }
        let shared = &*self.shared;
        // SAFETY: the gate is closed, so nobody reads the job. The lifetime that this erases is
        // kept by waiting below until every worker has left; `take_items` does not unwind.
        unsafe {
            *shared.job.get() = (std::mem::transmute::<&WorkFn, &'static WorkFn>(work), items)
        };
        (shared.taken[..threads].iter()).for_each(|taken| taken.0.store(0, Relaxed));
        let last = std::mem::replace(&mut self.used, threads);
        let opening = NEXT_JOB + OPEN + threads as u64 * THREAD - last as u64 * THREAD;
        shared.gate.fetch_add(opening, SeqCst);
        for (is_asleep, worker) in shared.is_asleep[1..threads].iter().zip(&self.workers) {
            if is_asleep.load(SeqCst) {
                worker.thread().unpark();
            }
        }

        shared.take_items((0, threads), work, items, &mut self.scratch);
        shared.gate.fetch_sub(OPEN, SeqCst);
        let mut spins = shared.spins;
        while shared.gate.load(Acquire) & INSIDE != 0 {
            pause(&mut spins);
        }
        assert!(!shared.panicked.load(Relaxed), "a kernel panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl PoolState {
    fn serve(&self, thread: usize) {
        let (mut scratch, mut last_job) = (Scratch::default(), 0);
        while !self.closing.load(SeqCst) {
            self.wait_for_job_after(last_job, thread);
            let gate = self.gate.fetch_add(1, Acquire);
            last_job = gate / NEXT_JOB;
            if gate & OPEN != 0 && thread < threads_in(gate) {
                // SAFETY: the gate was open, and `run` keeps the job alive until this thread
                // leaves.
                let (work, items) = unsafe { (&*(*self.job.get()).0, (*self.job.get()).1) };
                self.take_items((thread, threads_in(gate)), work, items, &mut scratch);
            }
            self.gate.fetch_sub(1, Release);
        }
    }

    fn wait_for_job_after(&self, job: u64, thread: usize) {
        let is_waiting = || {
            let gate = self.gate.load(SeqCst);
            (gate / NEXT_JOB == job || thread >= threads_in(gate)) && !self.closing.load(SeqCst)
        };
        let (mut spins, mut since) = (self.spins, None);
        while is_waiting() {
            pause(&mut spins);
            if spins == 0 && since.get_or_insert_with(Instant::now).elapsed() > IDLE_TIMEOUT {
                self.is_asleep[thread].store(true, SeqCst);
                if is_waiting() {
                    thread::park();
                }
                self.is_asleep[thread].store(false, SeqCst);
            }
        }
    }

    fn take_items(
        &self,
        (thread, threads): (usize, usize),
        work: &WorkFn,
        items: usize,
        scratch: &mut Scratch,
    ) {
        let take_all = AssertUnwindSafe(|| {
            for owner in (thread..threads).chain(0..thread) {
                let (start, end) = (items * owner / threads, items * (owner + 1) / threads);
                let taken = &self.taken[owner].0;
                // Loading first avoids a write to the owner's cache line once its range is
                // finished.
                while start + taken.load(Relaxed) < end {
                    let item = start + taken.fetch_add(1, Relaxed);
                    if item < end {
                        work(item, scratch);
                    }
                }
            }
        });
        if catch_unwind(take_all).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

fn pause(spins: &mut u32) {
    if *spins > 0 {
        *spins -= 1;
        std::hint::spin_loop();
    } else {
        thread::yield_now();
    }
}
