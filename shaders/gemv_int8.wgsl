// One thread's share of a unit of one weight, for gemv.wgsl with the activations of rounding.wgsl.
//
// A thread takes half of a block, which keeps it within the registers of full occupancy. The levels
// are unpacked once for all the tokens, and a weight then costs a quarter of a packed dot product.
// The scales of both operands apply to the half as a whole.

fn product(unit: u32, job: Job, blocks: vec2u, thread: u32, is_first_pass: bool) -> Sums {
    let half = thread / QUADS % 2u;
    let first = blocks.x + thread / (2u * QUADS);
    let end = opaque(blocks.y);
    var sums: Sums;
    for (var block = first; block < end; block += JOB_THREADS / (2u * QUADS)) {
        var at = locate_unit(unit, job, thread, block);
        for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
            at[i].half = half;
            var unpacked: array<Levels, 4>;
            for (var col4 = 0u; col4 < 4u; col4++) { // unroll
                unpacked[col4] = levels(at[i], col4);
            }
            for (var token = 0u; token < TOKENS; token++) { // unroll
                if has_token(job, token) {
                    let place = rounded_block(job, token, block) + 2u * half;
                    let x = rounded(place);
                    let header = bitcast<vec4f>(rounded(place + 1u));
                    var dots = vec4i();
                    for (var col4 = 0u; col4 < 4u; col4++) { // unroll
                        dots = accumulate(dots, unpacked[col4], x[col4]);
                    }
                    sums[token * UNIT_STRIPS + i] +=
                        header.x * apply_scales(dots, header.y, scales(at[i], 0u));
                }
            }
        }
    }
    return sums;
}
