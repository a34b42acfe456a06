// Attention over the keys that a list names, in one shard of one set of keys. Each dispatch goes on
// from the partial results of the one before, with an online softmax.
//
// A workgroup takes four query heads of one token, which are the components of every vec4f, and
// THREADS entries of the list at a time. For the scores, a thread takes one entry. For the values,
// it takes THREAD_CHUNKS chunks of the head and, if there are more threads than chunks, every
// PHASES-th entry.

const PHASES = THREADS / VALUE_THREADS;
const TILES = (GQA_GROUP + 3u) / 4u;
const LAST_CHUNK = VALUE_QUADS / 2u - 1u;
const GAP = 0xffffffffu;

var<workgroup> probs: array<vec4f, THREADS>;
var<workgroup> places: array<vec2u, THREADS>;

// This and `position_of` must agree with `KeyList` in ir/src/op/sparse.rs.
struct KeyList {
    position: u32,
    // The index of its first pick, or without picks its first block.
    first: u32,
    in_blocks: u32,
    entries: u32,
}

fn key_list(row: u32, kv_head: u32, position: u32) -> KeyList {
#if PICKS
    let first = (row * LISTS + kv_head % LISTS) * TOP;
    let in_blocks = min(position / BLOCK + 1u, TOP) * BLOCK_KEYS;
    return KeyList(position, first, in_blocks, in_blocks + TAIL * ((position + 1u) % BLOCK));
#else
#if CHUNKED
    let first = (position - position % WINDOW) / BLOCK;
#else
    let first = (position + 1u - min(position + 1u, WINDOW)) / BLOCK;
#endif
    let blocks = (position + 1u) / BLOCK - first;
    return KeyList(position, first, blocks, blocks);
#endif
}

fn position_of(list: KeyList, entry: u32) -> u32 {
    if entry >= list.in_blocks {
        return select(GAP, list.position - (entry - list.in_blocks), entry < list.entries);
    }
#if PICKS
    let block = load_pick(list.first + entry / BLOCK_KEYS);
#else
    let block = list.first + entry;
#endif
    let at = block * BLOCK + (BLOCK - BLOCK_KEYS) + entry % BLOCK_KEYS;
    return select(GAP, at, block <= list.position / BLOCK && at <= list.position);
}

fn score(row: u32, heads: vec4u, kv_head: u32, place: vec2u) -> vec4f {
    var scores = vec4f();
    for (var chunk = 0u; chunk < opaque(KEY_CHUNKS); chunk++) {
        let key = read_at_keys(place, kv_head, chunk);
        for (var half = 0u; half < 2u; half++) { // unroll
            for (var h = 0u; h < 4u; h++) { // unroll
                scores[h] += dot(key[half], read_queries(row, heads[h], 2u * chunk + half));
            }
        }
    }
    return scores * SCALE;
}

fn run(group: u32, thread: u32) {
    let tile = group % TILES;
    let kv_head = group / TILES % KV_HEADS;
    let split = group / TILES / KV_HEADS % splits();
    let row = group / TILES / KV_HEADS / splits();
    if row >= step.tokens {
        return;
    }
    let seq = sequence_of(row);
    let list = key_list(row, kv_head, seq.position + row - seq.first_row);
    let heads = kv_head * GQA_GROUP + min(4u * tile + vec4u(0u, 1u, 2u, 3u), vec4u(GQA_GROUP - 1u));
    let phase = thread / VALUE_THREADS;

    var running_max = vec4f(MASKED);
    var running_sum = vec4f();
    var acc: array<array<mat2x4f, 4>, THREAD_CHUNKS>;
#if CONTINUES
    for (var h = 0u; h < 4u; h++) { // unroll
        let at = partial_index(row, heads[h], split);
        running_max[h] = load_partial(at).x;
        if phase == 0u {
            running_sum[h] = load_partial(at).y;
            for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
                let quad = at + 1u + 2u * min(thread + i * VALUE_THREADS, LAST_CHUNK);
                acc[i][h] = mat2x4f(load_partial(quad), load_partial(quad + 1u));
            }
        }
    }
    storageBarrier();
#endif

    for (var first = split * THREADS; first < list.entries; first += splits() * THREADS) {
        let position = position_of(list, first + thread);
        var scores = vec4f(MASKED);
        var place = vec2u(GAP);
        if position != GAP && is_here_keys(locate_keys(seq, position)) {
            scores = score(row, heads, kv_head, locate_keys(seq, position));
            place = locate_values(seq, position);
        }
        let new_max = reduce_max(max(running_max, scores), thread, THREADS);
        workgroupBarrier();
        probs[thread] = exp(scores - new_max);
        places[thread] = place;
        workgroupBarrier();

        let rescale = exp(running_max - new_max);
        running_max = new_max;
        running_sum *= rescale;
        for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
            for (var h = 0u; h < 4u; h++) { // unroll
                acc[i][h] *= rescale[h];
            }
        }
        for (var entry = phase; entry < min(list.entries - first, THREADS); entry += PHASES) {
            if places[entry].x != GAP {
                let weights = probs[entry];
                running_sum += weights;
                for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
                    let chunk = min(thread % VALUE_THREADS + i * VALUE_THREADS, LAST_CHUNK);
                    let value = read_at_values(places[entry], kv_head, chunk);
                    for (var h = 0u; h < 4u; h++) { // unroll
                        acc[i][h] += value * weights[h];
                    }
                }
            }
        }
    }

    running_sum = reduce_sum(running_sum, thread, VALUE_THREADS, THREADS);
    for (var h = 0u; h < 4u; h++) { // unroll
        let at = partial_index(row, heads[h], split);
        let is_own = phase == 0u && 4u * tile + h < GQA_GROUP;
        if is_own && thread == 0u {
            store_partial(at, vec4f(running_max[h], running_sum[h], 0.0, 0.0));
        }
        for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
            for (var half = 0u; half < 2u; half++) { // unroll
                let sums = reduce_sum(acc[i][h][half], thread, VALUE_THREADS, THREADS);
                let quad = 2u * (thread + i * VALUE_THREADS) + half;
                if is_own && quad < VALUE_QUADS {
                    store_partial(at + 1u + quad, sums);
                }
            }
        }
    }
}
