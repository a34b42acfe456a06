// The source of map.wgsl for a gather of activations by index: im2col, pixel shuffle and pooling.
// A row of the result is TAPS vectors of CHANNELS numbers, and each row of `x` has ROW_VECTORS.

fn raw(row: u32, col: u32) -> f32 {
#if INTERLEAVED
    let tap = col % TAPS;
    let channel = col / TAPS;
#else
    let tap = col / CHANNELS;
    let channel = col % CHANNELS;
#endif
    let at = row * TAPS + tap;
    let index = source_index(at / ROW_INDICES, at % ROW_INDICES);
    // The bound is checked on the integer, which holds whatever a driver makes of a NaN.
    let vector = u32(max(index, 0.0));
    if index < 0.0 || vector / ROW_VECTORS >= x_rows() {
        return 0.0;
    }
    return x(vector / ROW_VECTORS, vector % ROW_VECTORS * CHANNELS + channel);
}
