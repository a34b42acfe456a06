//! A spinning thread pool, whose persistent workers share the items of one job at a time.
//!
//! Each thread starts on its own range of consecutive items, so that it reads one stream of
//! weights, and then steals from the others' ranges, so that a slow core holds nobody up. The
//! caller works too, and never waits for a worker that has not joined the job, so one that is
//! asleep or descheduled causes no delay. A worker joins and leaves by writing to a cache line of its
//! own, so the workers do not queue for one line, however many they are.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Barrier};
use std::thread::{self, JoinHandle};

use kiln_base::system::{NumaNode, logical_cores};
use kiln_base::time::{Duration, Instant};
use kiln_base::{Cause, Result};

use super::memory::Scratch;
use super::rehearsal::Rehearsal;

/// A waiting thread spins this many times before it starts to yield.
const SPINS: u32 = 2000;
/// A worker parks after this long without a job, which is longer than the host takes between two
/// tokens.
const IDLE_TIMEOUT: Duration = Duration::from_millis(2);

/// The *gate* is one atomic word that only the caller writes. It holds the job's number, and how
/// many threads may join it, which is 0 once it is closed.
const NEXT_JOB: u64 = 1 << 16;

fn threads_in(gate: u64) -> usize {
    (gate % NEXT_JOB) as usize
}

pub type WorkFn<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

pub struct ThreadPool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    /// The number of threads that jobs may use, including the caller's.
    limit: usize,
    scratch: Scratch,
    spans_nodes: bool,
    /// With this there are no workers, and the caller plays them all.
    pub(crate) rehearsal: Option<Rehearsal>,
    most_threads: usize,
}

#[repr(C, align(128))]
struct PoolState {
    gate: AtomicU64,
    /// Written only while the gate is closed, and read only by threads that found it open.
    job: UnsafeCell<(*const WorkFn<'static>, usize)>,
    seats: Box<[Seat]>,
    is_asleep: Box<[AtomicBool]>,
    /// How many times to spin before yielding. It is 0 if there are more threads than cores, since
    /// spinning would then keep a core from a thread that has work.
    spins: u32,
    panicked: AtomicBool,
    closing: AtomicBool,
}

/// One thread's part in a job, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    /// How many items of its range have been taken.
    taken: AtomicUsize,
    is_inside: AtomicBool,
}

// SAFETY: the gate orders all access to `job`, and what that points to is `Sync`.
unsafe impl Sync for PoolState {}
// SAFETY: as above.
unsafe impl Send for PoolState {}

impl ThreadPool {
    pub fn new(threads: usize) -> Result<Self> {
        Self::on_nodes(threads, &[])
    }

    /// A pool that only [rehearses](Rehearsal) the work of `threads` threads.
    pub fn rehearsing(threads: usize) -> Result<Self> {
        let mut pool = Self::new(1)?;
        (pool.limit, pool.most_threads) = (threads, threads);
        pool.rehearsal = Some(Rehearsal::default());
        Ok(pool)
    }

    /// Binds each worker to its entry in `homes`, if it has one. The caller stays free.
    pub fn on_nodes(threads: usize, homes: &[NumaNode]) -> Result<Self> {
        let idle: &'static WorkFn = &|_, _| {};
        let shared = Arc::new(PoolState {
            gate: AtomicU64::new(0),
            job: UnsafeCell::new((idle, 0)),
            seats: (0..threads).map(|_| Seat::default()).collect(),
            is_asleep: (0..threads).map(|_| AtomicBool::new(false)).collect(),
            spins: if threads <= logical_cores() { SPINS } else { 0 },
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        });
        let mut pool = Self {
            shared,
            workers: Vec::new(),
            limit: threads,
            scratch: Scratch::default(),
            spans_nodes: !homes.is_empty(),
            rehearsal: None,
            most_threads: threads,
        };
        for thread in 1..threads {
            let (shared, home) = (pool.shared.clone(), homes.get(thread).cloned());
            let builder = thread::Builder::new().name(format!("kiln-{thread}"));
            let worker = builder
                .spawn(move || {
                    home.inspect(NumaNode::bind_thread);
                    shared.serve(thread)
                })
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
        self.limit = threads.min(self.most_threads);
    }

    /// Whether its threads are on several NUMA nodes.
    pub fn spans_nodes(&self) -> bool {
        self.spans_nodes
    }

    /// Calls `work` on each thread, with the number of that thread. The pool must not be rehearsing.
    pub fn on_each_thread(&mut self, work: &(dyn Fn(usize) + Sync)) {
        // Every thread takes its own item first, and none goes on to steal until all have theirs.
        let all = Barrier::new(self.limit);
        self.run(self.limit, &|thread, _| {
            all.wait();
            work(thread);
        });
    }

    /// Calls `work` once for each item in `0..items`, and returns when all are done.
    pub fn run(&mut self, items: usize, work: &WorkFn) {
        let threads = self.limit.min(items);
        if threads <= 1 {
            return (0..items).for_each(|item| work(item, &mut self.scratch));
        }
        if let Some(rehearsal) = &mut self.rehearsal {
            return rehearsal.play(threads, items, |item| work(item, &mut self.scratch));
        }
        let shared = &*self.shared;
        // SAFETY: the gate is closed, so nobody reads the job. The lifetime that this erases is
        // kept by waiting below until every worker has left; `take_items` does not unwind.
        unsafe {
            *shared.job.get() = (std::mem::transmute::<&WorkFn, &'static WorkFn>(work), items)
        };
        let seats = &shared.seats[..threads];
        seats.iter().for_each(|seat| seat.taken.store(0, Relaxed));
        let job = shared.gate.load(Relaxed) + NEXT_JOB;
        shared.gate.store(job + threads as u64, SeqCst);
        for (is_asleep, worker) in shared.is_asleep[1..threads].iter().zip(&self.workers) {
            if is_asleep.load(SeqCst) {
                worker.thread().unpark();
            }
        }

        shared.take_items((0, threads), work, items, &mut self.scratch);
        shared.gate.store(job, SeqCst);
        let mut spins = shared.spins;
        for seat in &seats[1..] {
            while seat.is_inside.load(SeqCst) {
                pause(&mut spins);
            }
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
        let (mut scratch, mut last, seat) = (Scratch::default(), 0, &self.seats[thread]);
        while !self.closing.load(SeqCst) {
            self.wait_for_job_after(last, thread);
            // Either the caller sees this flag after it closes the gate, or this thread sees the
            // gate closed, as in Dekker's algorithm.
            seat.is_inside.store(true, SeqCst);
            last = self.gate.load(SeqCst);
            if thread < threads_in(last) {
                // SAFETY: the gate was open, and `run` keeps the job alive until this thread
                // leaves.
                let (work, items) = unsafe { (&*(*self.job.get()).0, (*self.job.get()).1) };
                self.take_items((thread, threads_in(last)), work, items, &mut scratch);
            }
            seat.is_inside.store(false, Release);
        }
    }

    fn wait_for_job_after(&self, last: u64, thread: usize) {
        let is_waiting = || {
            let gate = self.gate.load(SeqCst);
            (gate == last || thread >= threads_in(gate)) && !self.closing.load(SeqCst)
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
                // The job that woke it may be over, but the next is near.
                (spins, since) = (self.spins, None);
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
                let taken = &self.seats[owner].taken;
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
