// Rounds activations to int8 for the GEMV that reads them next, so that its workgroups need not.
//
// Each half of a block, which is what one strip of a matmul yields, becomes two vectors. The first
// holds its 16 values times the gain of the next norm, as bytes. The second holds three floats:
// their scale, the sum of the bytes, and the sum of squares from which the norm is later made.

// Rounds quad number `index` of the whole buffer. Four neighbouring threads take the quads of one
// half, and every thread of the workgroup must call this together.
fn round_quad(index: u32, x: vec4f, gains: vec4f, is_live: bool) {
    let y = x * gains;
    // Magnitudes are compared as integers, so that a NaN is the largest and propagates.
    let magnitudes = bitcast<vec4u>(y) & vec4u(0x7fffffffu);
    var bits = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
    bits = max(bits, quadSwapX(bits));
    let amax = bitcast<f32>(max(bits, quadSwapY(bits)));
    let word = pack_int8(y, amax);
    var sums = vec2f(f32(sum_int8(word)), dot(x, x));
    sums += quadSwapX(sums);
    sums += quadSwapY(sums);
    if is_live {
        let quad = index % 4u;
        let header = select(select(sums.y, sums.x, quad == 1u), amax / 127.0, quad == 0u);
        store_rounded(index / 4u * 8u + quad, word);
        store_rounded(index / 4u * 8u + quad + 4u, bitcast<u32>(header));
    }
}
