// One thread's share of a unit of one weight, for gemv.wgsl with several tokens in f32.
//
// The weights are dequantised once for all the tokens, eight columns at a time, so that only the
// sums stay in registers.

fn product(unit: u32, job: Job, blocks: vec2u, thread: u32, is_first_pass: bool) -> Sums {
    var sums: Sums;
    let first = blocks.x + thread / QUADS;
    let end = opaque(blocks.y);
    for (var block = first; block < end; block += JOB_THREADS / QUADS) {
        let at = locate_unit(unit, job, thread, block)[0];
        for (var octet = 0u; octet < opaque(4u); octet++) {
            let factors = scales(at, 2u * octet);
            let low = scaled(levels(at, 2u * octet), factors);
            let high = scaled(levels(at, 2u * octet + 1u), factors);
            let col4 = 8u * block + 2u * octet;
            for (var token = 0u; token < TOKENS; token++) { // unroll
                if has_token(job, token) {
                    let x = own_input(job, token, col4, is_first_pass && octet == thread % QUADS);
                    sums[token] = accumulate(sums[token], low, normalized(x[0], token, col4));
                    sums[token] = accumulate(sums[token], high, normalized(x[1], token, col4 + 1u));
                }
            }
        }
    }
    return sums;
}
