// One thread's share of a unit of one weight, for gemv.wgsl.
//
// A block is RUNS runs of columns that share their scales. Within a run the activations are
// multiplied by unscaled levels, so a weight costs a conversion and a multiply-add, or a quarter of
// a packed dot product. The scale and the offset then apply to the whole run, the offset through
// the sum of its activations. Levels are unpacked 4 * STAGE_VECS columns at a time, once for all
// the tokens.

fn product(unit: u32, job: Job, thread: u32, is_first_pass: bool) -> Sums {
    var sums = Sums();
    for (var block = thread / QUADS; block < BLOCKS; block += THREADS / QUADS) {
        var at: array<Block, UNIT_STRIPS>;
        for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
            // If the last unit is short it repeats a strip, and `epilogue` drops that.
            let strip = strip_index(job.matrix, min(unit * UNIT_STRIPS + i, STRIPS - 1u));
            at[i] = locate(strip, thread % QUADS, block);
        }
        for (var token = 0u; token < TOKENS; token++) { // unroll
            if has_token(job, token) {
                load_input(job, token, block, thread % QUADS, is_first_pass);
            }
        }
#if ROLLED
        for (var part = 0u; part < opaque(RUNS); part++) {
#else
        for (var part = 0u; part < RUNS; part++) { // unroll
#endif
            var dots = array<Dot, SUMS>();
#if ROLLED
            for (var stage = 0u; stage < opaque(RUN_STAGES); stage++) {
#else
            for (var stage = 0u; stage < RUN_STAGES; stage++) { // unroll
#endif
                let first = (part * RUN_STAGES + stage) * STAGE_VECS;
                var unpacked: array<array<Levels, UNIT_STRIPS>, STAGE_VECS>;
                for (var col4 = 0u; col4 < STAGE_VECS; col4++) { // unroll
                    for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
                        unpacked[col4][i] = levels(at[i], first + col4);
                    }
                }
                for (var token = 0u; token < TOKENS; token++) { // unroll
                    if has_token(job, token) {
                        for (var col4 = 0u; col4 < STAGE_VECS; col4++) { // unroll
                            let x = input(job, token, block, first + col4);
                            for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
                                const sum = token * UNIT_STRIPS + i;
                                dots[sum] = accumulate(dots[sum], unpacked[col4][i], x);
                            }
                        }
                    }
                }
            }
            var factors: array<Scales, UNIT_STRIPS>;
            for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
                factors[i] = scales(at[i], part * RUN_STAGES * STAGE_VECS);
            }
            for (var token = 0u; token < TOKENS; token++) { // unroll
                if has_token(job, token) {
                    let x_sum = end_run(token, part, RUNS);
                    for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
                        const sum = token * UNIT_STRIPS + i;
#if INT8
                        sums[sum] +=
                            block_inputs[token].scale * apply_scales(dots[sum], x_sum, factors[i]);
#elif CODED
                        sums[sum] += apply_scales(dots[sum], x_sum, factors[i]);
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
