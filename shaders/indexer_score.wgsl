// The indexer's scores over one shard of its cache. A thread multiplies four keys by four heads at
// a time, and a vec4f has a component for each key.
//
// With LIGHTNING the four keys are those of blocks that are THREADS apart, so that neighbouring
// threads read neighbouring keys. Otherwise they are positions of the thread's one block.

fn to_key(score: f32) -> u32 {
    let bits = bitcast<u32>(select(score, 0.0, score == 0.0));
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

// A block that has no key in this shard gets 0, which is below every score.
fn keep(row: u32, list: u32, block: u32, key: u32) {
    let at = (row * LISTS + list) * MAX_BLOCKS + block;
#if FIRST_SHARD
    store_score(at, key);
#else
    store_score(at, max(load_score(at), key));
#endif
}

// Column `h` has the products of head `first + h`. Heads past the last repeat it.
fn products(row: u32, first: u32, places: array<vec2u, 4>) -> mat4x4f {
    var sums: mat4x4f;
    for (var chunk = 0u; chunk < opaque(KEY_CHUNKS); chunk++) {
        var keys = array<mat2x4f, 4>();
        for (var i = 0u; i < 4u; i++) { // unroll
            keys[i] = read_at_keys(places[i], 0u, chunk);
        }
        for (var half = 0u; half < 2u; half++) { // unroll
            let quads = mat4x4f(keys[0][half], keys[1][half], keys[2][half], keys[3][half]);
            for (var h = 0u; h < 4u; h++) { // unroll
                sums[h] += read_queries(row, min(first + h, HEADS - 1u), 2u * chunk + half) * quads;
            }
        }
    }
    return sums;
}

fn locate_four(seq: Sequence, positions: vec4u) -> array<vec2u, 4> {
    var places: array<vec2u, 4>;
    for (var i = 0u; i < 4u; i++) { // unroll
        places[i] = locate_keys(seq, positions[i]);
    }
    return places;
}

// Neighbouring workgroups take the same blocks for different tokens.
fn run(group: u32, thread: u32) {
    let row = group % step.tokens;
    let seq = sequence_of(row);
    let position = seq.position + row - seq.first_row;
    let count = candidates(position);
    let block = group / step.tokens * THREADS * THREAD_BLOCKS + thread;
    if count <= TOP || block >= count {
        return;
    }
#if LIGHTNING
    let blocks = block + THREADS * vec4u(0u, 1u, 2u, 3u);
    let places = locate_four(seq, min(blocks + 1u, vec4u(count)) * BLOCK - 1u);
    var scores = vec4f();
    for (var first = 0u; first < opaque(HEADS); first += 4u) {
        let sums = products(row, first, places);
        for (var h = 0u; h < 4u; h++) { // unroll
            if first + h < HEADS {
                scores += weight(row, first + h) * max(sums[h], vec4f());
            }
        }
    }
    for (var i = 0u; i < 4u; i++) { // unroll
        if blocks[i] < count {
            keep(row, 0u, blocks[i], select(0u, to_key(scores[i]), is_here_keys(places[i])));
        }
    }
#else
    let last = min(block * BLOCK + BLOCK - 1u, position);
    for (var first = 0u; first < opaque(HEADS); first += 4u) {
        var best = vec4u();
        for (var at = block * BLOCK; at <= last; at += 4u) {
            let places = locate_four(seq, min(at + vec4u(0u, 1u, 2u, 3u), vec4u(last)));
            let sums = products(row, first, places);
            for (var i = 0u; i < 4u; i++) { // unroll
                for (var h = 0u; h < 4u; h++) { // unroll
                    best[h] = max(best[h], select(0u, to_key(sums[h][i]), is_here_keys(places[i])));
                }
            }
        }
        for (var h = 0u; h < 4u; h++) { // unroll
            if first + h < HEADS {
                keep(row, first + h, block, best[h]);
            }
        }
    }
#endif
}
