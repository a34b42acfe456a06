// One thread's share of a unit of one weight, for gemv.wgsl.
//
// A block is RUNS runs of columns that have the same scales. Within a run the bare levels meet the
// activations, so a weight costs a conversion and a multiply-add, or a quarter of a packed dot
// product. The scale and the offset then apply to the whole run, the offset through the sum of its
// activations. Levels are unpacked STAGE_FOURS fours at a time, once for all the tokens.

fn product(unit: u32, job: Job, thread: u32, is_first_reading: bool) -> Sums {
    var sums = Sums();
    for (var block = thread / QUADS; block < BLOCKS; block += THREADS / QUADS) {
        var at: array<Block, DEEP>;
        for (var i = 0u; i < DEEP; i++) { // unroll
            // A last unit that is short repeats a strip, and `finish` drops that.
            let strip = stored(job.matrix, min(unit * DEEP + i, STRIPS - 1u));
            at[i] = locate(strip, thread % QUADS, block);
        }
        for (var token = 0u; token < TOKENS; token++) { // unroll
            if has(job, token) {
                take(job, token, block, thread % QUADS, is_first_reading);
            }
        }
#if ROLLED
        for (var part = 0u; part < hidden(RUNS); part++) {
#else
        for (var part = 0u; part < RUNS; part++) { // unroll
#endif
            var dots = array<Dot, SUMS>();
#if ROLLED
            for (var stage = 0u; stage < hidden(RUN_STAGES); stage++) {
#else
            for (var stage = 0u; stage < RUN_STAGES; stage++) { // unroll
#endif
                let first = (part * RUN_STAGES + stage) * STAGE_FOURS;
                var unpacked: array<array<Levels, DEEP>, STAGE_FOURS>;
                for (var four = 0u; four < STAGE_FOURS; four++) { // unroll
                    for (var i = 0u; i < DEEP; i++) { // unroll
                        unpacked[four][i] = levels(at[i], first + four);
                    }
                }
                for (var token = 0u; token < TOKENS; token++) { // unroll
                    if has(job, token) {
                        for (var four = 0u; four < STAGE_FOURS; four++) { // unroll
                            let x = input(job, token, block, first + four);
                            for (var i = 0u; i < DEEP; i++) { // unroll
                                const sum = token * DEEP + i;
                                dots[sum] = accumulate(dots[sum], unpacked[four][i], x);
                            }
                        }
                    }
                }
            }
            var by: array<Scales, DEEP>;
            for (var i = 0u; i < DEEP; i++) { // unroll
                by[i] = scales(at[i], part * RUN_STAGES * STAGE_FOURS);
            }
            for (var token = 0u; token < TOKENS; token++) { // unroll
                if has(job, token) {
                    let x_sum = end_run(token, part, RUNS);
                    for (var i = 0u; i < DEEP; i++) { // unroll
                        const sum = token * DEEP + i;
#if BYTES
                        sums[sum] += taken[token].scale * weigh(dots[sum], x_sum, by[i]);
#elif CODED
                        sums[sum] += weigh(dots[sum], x_sum, by[i]);
#else
                        sums[sum] += dots[sum];
#endif
                    }
                }
            }
        }
    }
    return sums;
}
