// One thread's share of a strip, for gemv.wgsl.
//
// A block is RUNS runs of columns that have the same scales. Within a run the bare levels meet the
// activations, so a weight costs a conversion and a multiply-add; the scale and the offset then
// apply to the whole run, the offset through the sum of its activations.

fn multiply(strip: u32, job: Job, thread: u32) -> Sums {
    var sums = Sums();
    for (var block = thread / QUADS; block < BLOCKS; block += THREADS / QUADS) {
        let a = locate_a(stored(job.matrix, strip), thread % QUADS, block);
#if TWIN
        let b = locate_b(stored(job.matrix, strip), thread % QUADS, block);
#endif
        for (var part = 0u; part < RUNS; part++) { // unroll
            var dots = Sums();
            var x_sums = array<f32, TOKENS>();
            for (var i = 0u; i < RUN_FOURS; i++) { // unroll
                const four = part * RUN_FOURS + i;
                let of_a = levels_a(a, four);
#if TWIN
                let of_b = levels_b(b, four);
#endif
                for (var token = 0u; token < TOKENS; token++) { // unroll
                    let raw = read_x(x_row(job, token), job.matrix * BY_HEAD, 8u * block + four);
#if LATE_NORM
                    sums[token].squares += dot(raw, raw);
#endif
                    let x = normalized(raw, token, 8u * block + four);
#if OFFSETS
                    x_sums[token] += (x.x + x.y) + (x.z + x.w);
#endif
                    dots[token].a = accumulate(dots[token].a, of_a, x);
#if TWIN
                    dots[token].b = accumulate(dots[token].b, of_b, x);
#endif
                }
            }
            let by_a = scales_a(a, part * RUN_FOURS);
#if TWIN
            let by_b = scales_b(b, part * RUN_FOURS);
#endif
            for (var token = 0u; token < TOKENS; token++) { // unroll
                sums[token].a += by_a.scale * dots[token].a - by_a.offset * x_sums[token];
#if TWIN
                sums[token].b += by_b.scale * dots[token].b - by_b.offset * x_sums[token];
#endif
            }
        }
    }
    return sums;
}
