//! Transposing, a square of vectors at a time.

use kiln_ir::PAGE;

use crate::simd::{Floats, Ints, MAX_LANES, Simd, math};

/// Transposes the first `S::LANES` vectors. A round of interleaving rotates the bits of an
/// element's index by one, so after as many rounds as a lane's index has bits, rows are columns.
#[inline(always)]
fn square<S: Simd>(vectors: &mut [S::F; MAX_LANES]) {
    for _ in 0..S::LANES.ilog2() {
        let old = *vectors;
        for at in 0..S::LANES / 2 {
            [vectors[2 * at], vectors[2 * at + 1]] = old[at].interleave(old[at + S::LANES / 2]);
        }
    }
}

/// Writes `rows` of `width` times `scale` as the columns of `out`, whose own rows are whole
/// vectors. The columns that are left over become zero.
#[inline(always)]
pub fn scaled<S: Simd>(s: S, rows: &[f32], width: usize, scale: f32, out: &mut [f32]) {
    let stride = out.len() / width;
    for first_row in (0..stride).step_by(S::LANES) {
        for (index, out) in out.chunks_mut(S::LANES * stride).enumerate() {
            let mut vectors = [s.splat(0.0); MAX_LANES];
            for (row, vector) in (first_row..).zip(&mut vectors[..S::LANES]) {
                if let Some(row) = rows.get(row * width..(row + 1) * width) {
                    *vector = math::load_or(s, &row[index * S::LANES..], 0.0) * s.splat(scale);
                }
            }
            square::<S>(&mut vectors);
            for (vector, out) in vectors[..S::LANES].iter().zip(out.chunks_exact_mut(stride)) {
                vector.store(&mut out[first_row..]);
            }
        }
    }
}

/// Turns a page of f16 keys, `[element][PAGE]`, into values, `[PAGE][element]`. A word of `values`
/// is two elements, and those that the keys lack repeat their last.
pub fn keys_to_values<S: Simd>(s: S, keys: &[u8], values: &mut [f32]) {
    let (keys, words) = (keys.as_chunks::<{ 2 * PAGE }>().0, values.len() / PAGE);
    let last = keys.len() - 1;
    s.vectorize(
        #[inline(always)]
        || {
            for first_word in (0..words).step_by(S::LANES) {
                for place in (0..PAGE).step_by(S::LANES) {
                    let mut vectors = [s.splat(0.0); MAX_LANES];
                    for (word, vector) in (first_word..).zip(&mut vectors[..S::LANES]) {
                        let low = s.load_u16(&keys[last.min(2 * word)][2 * place..]);
                        let high = s.load_u16(&keys[last.min(2 * word + 1)][2 * place..]);
                        *vector = (low | high.shift_left(16)).bits_as_floats();
                    }
                    square::<S>(&mut vectors);
                    for (place, &vector) in (place..).zip(&vectors[..S::LANES]) {
                        let value = &mut values[place * words..][..words];
                        math::store_part::<S>(vector, &mut value[first_word..]);
                    }
                }
            }
        },
    );
}
