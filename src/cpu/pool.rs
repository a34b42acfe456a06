//! Persistent workers that share out the items of one job at a time.
//!
//! Each thread starts on its own run of neighbouring items, so that it reads one stream of weights,
//! and then takes from the others' runs, so that a slow core holds nobody up. The caller works too,
//! and never waits for a worker that has not joined: one that is asleep or descheduled is not missed.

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

/// A waiting thread spins this often before it starts to yield.
const SPINS: u32 = 2000;
/// A worker sleeps after this long without a job: longer than the host takes between two tokens.
const PATIENCE: Duration = Duration::from_millis(2);

/// The gate is one word: the job's number, how many threads it is for, whether it is open, and how
/// many workers are inside.
const NEXT_JOB: u64 = 1 << 32;
const THREAD: u64 = 1 << 16;
const OPEN: u64 = 1 << 15;
const INSIDE: u64 = OPEN - 1;

fn threads_in(gate: u64) -> usize {
    (gate % NEXT_JOB / THREAD) as usize
}

pub type Work<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The threads that jobs may use, the caller's included.
    limit: usize,
    /// Those that the last job was for.
    used: usize,
    scratch: Scratch,
}

#[repr(C, align(128))]
struct Shared {
    gate: AtomicU64,
    /// Written only while the gate is closed, and read only by threads that found it open.
    job: UnsafeCell<(*const Work<'static>, usize)>,
    /// For each thread, how many items of its run have been taken.
    taken: Box<[Counter]>,
    is_asleep: Box<[AtomicBool]>,
    /// None with more threads than cores, where spinning keeps a core from one that has work.
    spins: u32,
    panicked: AtomicBool,
    closing: AtomicBool,
}

/// On a cache line of its own.
#[repr(align(128))]
struct Counter(AtomicUsize);

// SAFETY: the gate orders all access to `job`, and what that points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let idle: &'static Work = &|_, _| {};
        let shared = Arc::new(Shared {
            gate: AtomicU64::new(0),
            job: UnsafeCell::new((idle, 0)),
            taken: (0..threads).map(|_| Counter(AtomicUsize::new(0))).collect(),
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

    /// Leaves the other threads to sleep.
    pub fn limit(&mut self, threads: usize) {
        self.limit = threads.min(self.workers.len() + 1);
    }

    /// Calls `work` once for each item in `0..items`, and returns when all are done.
    pub fn run(&mut self, items: usize, work: &Work) {
        let threads = self.limit.min(items);
        if threads <= 1 {
            return (0..items).for_each(|item| work(item, &mut self.scratch));
        }
        let shared = &*self.shared;
        // SAFETY: the gate is closed, so nobody reads the job. The lifetime that this erases is
        // kept by waiting below until every worker has left; `take_items` does not unwind.
        unsafe { *shared.job.get() = (std::mem::transmute::<&Work, &'static Work>(work), items) };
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

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize) {
        let (mut scratch, mut last_job) = (Scratch::default(), 0);
        while !self.closing.load(SeqCst) {
            self.wait_for_job_after(last_job, thread);
            let gate = self.gate.fetch_add(1, Acquire);
            last_job = gate / NEXT_JOB;
            if gate & OPEN != 0 && thread < threads_in(gate) {
                // SAFETY: the gate was open, and `run` keeps the job alive until this thread leaves.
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
            if spins == 0 && since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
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
        work: &Work,
        items: usize,
        scratch: &mut Scratch,
    ) {
        let take_all = AssertUnwindSafe(|| {
            for owner in (thread..threads).chain(0..thread) {
                let (start, end) = (items * owner / threads, items * (owner + 1) / threads);
                let taken = &self.taken[owner].0;
                // Reading first spares the owner's cache line when its run is finished.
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
