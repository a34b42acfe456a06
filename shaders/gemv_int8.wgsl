// One thread's share of a unit of one weight, for gemv.wgsl with the activations of rounding.wgsl.
//
// A thread takes half of a block, which keeps it within the registers of full occupancy. The levels
// are unpacked once for all the tokens, and a weight then costs a quarter of a packed dot product.
// The scales of both operands apply to the half as a whole.

fn product(unit: u32, job: Job, blocks: vec2u, thread: u32, is_first_pass: bool) -> Sums {
    const STRIDE = JOB_THREADS / (2u * QUADS);
    let half = thread / QUADS % 2u;
    let end = opaque(blocks.y);
    var sums: Sums;
    for (var first = blocks.x + thread / (2u * QUADS); first < end; first += UNROLL * STRIDE) {
        for (var ahead = 0u; ahead < UNROLL; ahead++) { // unroll
            // There is no branch, so that the loads of all these blocks are in flight together.
            // Those past the end repeat the first, with no weight.
            let is_live = ahead == 0u || (SPLITS == 1u && BLOCKS % (UNROLL * STRIDE) == 0u)
                || first + ahead * STRIDE < end;
            let block = select(first, first + ahead * STRIDE, is_live);
            var at = locate_unit(unit, job, thread, block);
            for (var i = 0u; i < UNIT_STRIPS; i++) { // unroll
                at[i].half = half;
                var unpacked = array<Levels, 4>();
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
                        let terms = apply_scales(dots, header.y, scales(at[i], 0u));
                        sums[token * UNIT_STRIPS + i] += select(0.0, header.x, is_live) * terms;
                    }
                }
            }
        }
    }
    return sums;
}
