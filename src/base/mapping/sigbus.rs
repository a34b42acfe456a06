//! A handler for SIGBUS that puts zeros in place of a mapped file that has shrunk.
//!
//! A signal handler cannot lock or allocate, so the mappings are listed in a fixed table of atomics.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// More than the files that a process may usually hold open.
const MAX_MAPPINGS: usize = 2048;

static REGIONS: [Region; MAX_MAPPINGS] = [const { Region::unused() }; MAX_MAPPINGS];
/// The handler that was there before, which is Rust's report of a stack overflow.
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

struct Region {
    /// The first address, or 0 if the entry is free.
    start: AtomicUsize,
    len: AtomicUsize,
    has_faulted: AtomicBool,
}

impl Region {
    const fn unused() -> Self {
        Self {
            start: AtomicUsize::new(0),
            len: AtomicUsize::new(0),
            has_faulted: AtomicBool::new(false),
        }
    }
}

/// A mapping's entry in the table.
pub struct Watch(&'static Region);

impl Watch {
    /// Returns `None` if the table is full.
    pub fn new(mapping: &[u8]) -> Option<Self> {
        let start = mapping.as_ptr().addr();
        let claim = |it: &&Region| it.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok();
        let region = REGIONS.iter().find(claim)?;
        region.has_faulted.store(false, SeqCst);
        region.len.store(mapping.len(), SeqCst);
        Some(Self(region))
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

pub fn install() {
    // SAFETY: all zeros are a valid `sigaction`, and `handle` has the type that SA_SIGINFO asks for.
    PREVIOUS.get_or_init(|| unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = std::mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    });
}

/// When this returns, the instruction that faulted runs again.
extern "C" fn handle(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, which for SIGBUS holds an address.
    let address = unsafe { (*info).si_addr() }.addr();
    for region in &REGIONS {
        let (start, len) = (region.start.load(SeqCst), region.len.load(SeqCst));
        if address.wrapping_sub(start) < len && region.start.load(SeqCst) == start {
            region.has_faulted.store(true, SeqCst);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
            // SAFETY: this replaces exactly one mapping of Kiln's, which cannot be dropped while
            // this thread reads it, with as many readable bytes.
            let zeros = unsafe { libc::mmap(start as _, len, libc::PROT_READ, flags, -1, 0) };
            if zeros != libc::MAP_FAILED {
                return;
            }
        }
    }
    if let Some(previous) = PREVIOUS.get() {
        // SAFETY: the action came from `sigaction`. It gets the fault when that repeats.
        unsafe { libc::sigaction(libc::SIGBUS, previous, null_mut()) };
    }
}
