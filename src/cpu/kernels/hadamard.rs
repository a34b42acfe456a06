//! The fast Walsh-Hadamard transform of one row.

use kiln_ir::Hadamard;

/// The numbers that are transformed in registers first.
const RUN: usize = *Hadamard::SIZES.start();

#[inline(always)]
pub fn hadamard(op: &Hadamard, x: &[f32], out: &mut [f32]) {
    let (out, scale) = (out.as_chunks_mut::<RUN>().0, op.scale());
    for (out, x) in out.iter_mut().zip(x.as_chunks::<RUN>().0) {
        let mut run = *x;
        // In Pease's form every stage is the same shuffle, which the compiler vectorises.
        for _ in 0..RUN.ilog2() {
            let old = run;
            for at in 0..RUN / 2 {
                run[at] = old[2 * at] + old[2 * at + 1];
                run[at + RUN / 2] = old[2 * at] - old[2 * at + 1];
            }
        }
        for at in 0..RUN {
            out[at] = run[at] * scale;
        }
    }
    for stage in 0..(op.size / RUN).ilog2() {
        for both in out.chunks_exact_mut(2 << stage) {
            let (first, second) = both.split_at_mut(1 << stage);
            for (a, b) in first.iter_mut().zip(second) {
                let (old_a, old_b) = (*a, *b);
                for at in 0..RUN {
                    (a[at], b[at]) = (old_a[at] + old_b[at], old_a[at] - old_b[at]);
                }
            }
        }
    }
}
