// Finds a thread's part of a block in each strip of a unit of one weight, for gemv.wgsl.

fn locate_unit(unit: u32, job: Job, thread: u32, block: u32) -> array<Block, UNIT_STRIPS> {
    var at: array<Block, UNIT_STRIPS>;
    for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
        // If the last unit is short it repeats a strip, and `epilogue` drops that.
        let strip = strip_index(job.matrix, min(unit * UNIT_STRIPS + i, STRIPS - 1u));
        at[i] = locate(strip, thread % QUADS, block);
    }
    return at;
}
