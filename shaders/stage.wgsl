// Makes the input of a GEMM that works in f16 or in bytes, so that no tile repeats the conversion
// or the norm. A workgroup takes one of a row's HEADS, which is BLOCKS blocks long.
//
// As bytes, a block is two vectors of them, and a third with its scale and the sums of its halves.
// As f16, the numbers are followed by the power of two that brought them into range: some models'
// activations pass 65,504.

var<private> own_moments: vec2f;

fn number(group: u32, four: u32) -> vec4f {
    let x = read_x(group / HEADS, group % HEADS, four);
#if NORM
    return (x - own_moments.x) * own_moments.y * gain(four) + bias(four);
#else
    return x;
#endif
}

// Compared as integers, so that a NaN wins and is passed on.
fn largest_bits(x: vec4f) -> u32 {
    let sizes = bitcast<vec4u>(x) & vec4u(0x7fffffffu);
    return max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
}

fn run(group: u32, thread: u32) {
    if group >= row_count() * HEADS {
        return;
    }
#if NORM
    own_moments = moments(group, 0u, thread);
#endif
#if BYTES
    for (var block = thread; block < BLOCKS; block += THREADS) {
        var x: array<vec4f, 8>;
        var bits = 0u;
        for (var i = 0u; i < 8u; i++) { // unroll
            x[i] = number(group, 8u * block + i);
            bits = max(bits, largest_bits(x[i]));
        }
        let largest = bitcast<f32>(bits);
        var words: array<vec4u, 2>;
        var sums = vec2i();
        for (var i = 0u; i < 8u; i++) { // unroll
            words[i / 4u][i % 4u] = to_bytes(x[i], largest);
            sums[i / 4u] += byte_sum(words[i / 4u][i % 4u]);
        }
        let at = 3u * (group * BLOCKS + block);
        store(at, words[0]);
        store(at + 1u, words[1]);
        store(at + 2u, bitcast<vec4u>(vec4f(vec2f(sums), largest / 127.0, 0.0)));
    }
#else
    var bits = 0u;
    for (var four = thread; four < 8u * BLOCKS; four += THREADS) {
        bits = max(bits, largest_bits(number(group, four)));
    }
    // The largest number comes to between 2^13 and 2^14.
    let exponent = team_max(vec4f(f32(bits >> 23u)), thread, THREADS).x;
    let shift = max(i32(exponent) - 127 - 13, -100);
    for (var four = thread; four < 8u * BLOCKS; four += THREADS) {
        store(group * ROW_FOURS + four, vec4h(ldexp(number(group, four), vec4i(-shift))));
    }
    if thread == 0u {
        store(group * ROW_FOURS + 8u * BLOCKS, vec4h(f16(shift)));
    }
#endif
}
