//! Puts weights in the memory of the NUMA node whose threads read them.
//!
//! Each worker is bound to a node, with neighbouring threads on the same one. A thread starts on the
//! same share of a product's columns in every step, and the system places a page on the node that
//! first touches it. So each thread touches its share of the strips before they are filled.

use std::ops::Range;

use kiln_base::system::NumaNode;

use crate::memory::{SMALL_PAGE, SharedSlice};
use crate::packed::PackedMatrix;
use crate::pool::ThreadPool;

/// The node of each of `threads` threads, of which decode uses the first `decoding`. Both those and
/// the rest are shared out by the nodes' sizes. It is empty unless there are several nodes.
pub fn homes(nodes: &[NumaNode], decoding: usize, threads: usize) -> Vec<NumaNode> {
    if nodes.len() < 2 || threads < 2 {
        return Vec::new();
    }
    let processors = nodes.iter().flat_map(|it| vec![it; it.processors()]);
    let processors: Vec<_> = processors.collect();
    let spread = |count: usize| (0..count).map(move |thread| (thread, count));
    (spread(decoding).chain(spread(threads - decoding)))
        .map(|(thread, count)| processors[thread * processors.len() / count].clone())
        .collect()
}

/// Where a matrix's rows lie among the columns of all the branches of its product.
#[derive(Clone, Copy)]
pub struct ColumnShare {
    pub before: usize,
    pub total: usize,
}

impl ColumnShare {
    /// The matrix's strips on which a thread starts.
    fn strips(self, matrix: &PackedMatrix, thread: usize, threads: usize) -> Range<usize> {
        let [start, end] = [thread, thread + 1].map(|thread| {
            let row = (self.total * thread / threads).saturating_sub(self.before);
            row.min(matrix.weight.rows).div_ceil(matrix.layout.lanes)
        });
        start..end
    }
}

/// Has each thread touch its strips of each matrix, in the memory that goes with it.
pub fn touch(pool: &mut ThreadPool, matrices: &[(&PackedMatrix, SharedSlice<u8>)]) {
    let threads = pool.threads();
    pool.on_each_thread(&|thread| {
        for (matrix, zeroed) in matrices {
            let strips = matrix.share.strips(matrix, thread, threads);
            for index in 0..matrix.weight.stack {
                let start = index * matrix.bytes() + strips.start * matrix.strip_bytes;
                // SAFETY: no two threads have the same strip.
                let own = unsafe { zeroed.part(start, strips.len() * matrix.strip_bytes) };
                for byte in own.iter_mut().step_by(SMALL_PAGE) {
                    *byte = std::hint::black_box(0);
                }
            }
        }
    });
}
