// One thread's share of a unit of one weight, for gemv.wgsl with one token in f32.
//
// A block is RUNS runs of columns that share their scales. Within a run the activations are
// multiplied by unscaled levels, so a weight costs a conversion and a multiply-add. The scale and
// the offset then apply to the whole run, the offset through the sum of its activations.
//
// With QUAD_SHARED, each of a block's four threads loads and normalises only its own eight
// columns, and they exchange them by quad broadcasts. Otherwise each loads the whole block.

#if QUAD_SHARED
// A broadcast needs a constant lane, and `col4` is a constant once this is inlined.
fn broadcast(own: mat2x4f, col4: u32) -> vec4f {
    switch col4 / 2u {
        case 0u: { return quadBroadcast(own[col4 % 2u], 0u); }
        case 1u: { return quadBroadcast(own[col4 % 2u], 1u); }
        case 2u: { return quadBroadcast(own[col4 % 2u], 2u); }
        default: { return quadBroadcast(own[col4 % 2u], 3u); }
    }
}

fn run_sum(own: mat2x4f, part: u32) -> f32 {
    let eighth = dot(own[0] + own[1], vec4f(1.0));
    let half = eighth + quadSwapX(eighth);
    if RUNS == 1u {
        return half + quadSwapY(half);
    } else if part == 0u {
        return quadBroadcast(half, 0u);
    }
    return quadBroadcast(half, 2u);
}
#endif

fn product(unit: u32, job: Job, blocks: vec2u, thread: u32, is_first_pass: bool) -> Sums {
    var sums: Sums;
    // Broadcasts must be in uniform control flow, so threads past the end repeat the last block.
    for (var first = blocks.x; first < blocks.y; first += JOB_THREADS / QUADS) {
        let is_live = first + thread / QUADS < blocks.y;
        let block = min(first + thread / QUADS, blocks.y - 1u);
        let at = locate_unit(unit, job, thread, block);
        let own_col4 = 8u * block + 2u * (thread % QUADS);
        let raw = own_input(job, 0u, own_col4, is_first_pass && is_live);
#if QUAD_SHARED
        let own = mat2x4f(normalized(raw[0], 0u, own_col4), normalized(raw[1], 0u, own_col4 + 1u));
#endif
        var block_sums = sums;
#if ROLLED
        for (var part = 0u; part < opaque(RUNS); part++) {
#else
        for (var part = 0u; part < RUNS; part++) { // unroll
#endif
            var dots = Sums();
            var x_sum = 0.0;
#if ROLLED
            for (var octet = 0u; octet < opaque(RUN_OCTETS); octet++) {
#else
            for (var octet = 0u; octet < RUN_OCTETS; octet++) { // unroll
#endif
                for (var half = 0u; half < 2u; half++) { // unroll
                    let col4 = 2u * (part * RUN_OCTETS + octet) + half;
#if QUAD_SHARED
                    let x = broadcast(own, col4);
#else
                    let x = normalized(raw_input(job, 0u, 8u * block + col4), 0u, 8u * block + col4);
                    x_sum += (x.x + x.y) + (x.z + x.w);
#endif
                    for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
                        dots[i] = accumulate(dots[i], levels(at[i], col4), x);
                    }
                }
            }
#if QUAD_SHARED
            x_sum = run_sum(own, part);
#endif
            for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
#if CODED
                block_sums[i] += apply_scales(dots[i], x_sum, scales(at[i], 2u * part * RUN_OCTETS));
#else
                block_sums[i] += dots[i];
#endif
            }
        }
        for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
            sums[i] = select(sums[i], block_sums[i], is_live);
        }
    }
    return sums;
}
