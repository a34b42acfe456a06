// The indexer's choice. A workgroup makes one list, and has a thread for each value of a byte.
//
// A radix select finds the lowest score that is picked, a byte at a time. Each thread then counts
// the picks in its own run of blocks, so that it can write them in order.

const NONE = 0x80000000u;

var<workgroup> histogram: array<atomic<u32>, THREADS>;
// The bytes of the lowest pick that are known, and how many picks start with those bytes.
var<workgroup> found: vec2u;
// How many of each thread's blocks score above the lowest pick, and how many tie with it.
var<workgroup> tallies: array<vec2u, THREADS>;

fn key(list: u32, block: u32, count: u32) -> u32 {
    return select(load_score(list * MAX_BLOCKS + block), 0xffffffffu, block + LOCAL >= count);
}

// Returns the lowest score that is picked, and how many blocks with that score are.
fn lowest_pick(list: u32, count: u32, thread: u32) -> vec2u {
    var known = vec2u(0u, TOP);
    for (var bytes = opaque(4u); bytes > 0u; bytes--) {
        atomicStore(&histogram[thread], 0u);
        workgroupBarrier();
        for (var block = thread; block < count; block += THREADS) {
            let start = key(list, block, count) >> (8u * bytes - 8u);
            if (start >> 8u) == known.x {
                atomicAdd(&histogram[start & 0xffu], 1u);
            }
        }
        workgroupBarrier();
        var above = 0u;
        for (var byte = thread + 1u; byte < THREADS; byte++) {
            above += atomicLoad(&histogram[byte]);
        }
        let own = atomicLoad(&histogram[thread]);
        if above < known.y && above + own >= known.y {
            found = vec2u((known.x << 8u) | thread, known.y - above);
        }
        workgroupBarrier();
        known = found;
    }
    return known;
}

fn run(list: u32, thread: u32) {
    let row = list / LISTS;
    if row >= step.tokens {
        return;
    }
    let seq = sequence_of(row);
    let count = candidates(seq.position + row - seq.first_row);
    if count <= TOP {
        for (var pick = thread; pick < TOP; pick += THREADS) {
            store_pick(list * TOP + pick, select(NONE, pick, pick < count));
        }
        return;
    }
    let lowest = lowest_pick(list, count, thread);

    let first = thread * div_ceil(count, THREADS);
    let end = min(first + div_ceil(count, THREADS), count);
    var tally = vec2u();
    for (var block = first; block < end; block++) {
        let own = key(list, block, count);
        tally += vec2u(u32(own > lowest.x), u32(own == lowest.x));
    }
    tallies[thread] = tally;
    workgroupBarrier();
    var before = vec2u();
    for (var other = 0u; other < thread; other++) {
        before += tallies[other];
    }
    for (var block = first; block < end; block++) {
        let own = key(list, block, count);
        if own > lowest.x || (own == lowest.x && before.y < lowest.y) {
            store_pick(list * TOP + before.x + min(before.y, lowest.y), block);
        }
        before += vec2u(u32(own > lowest.x), u32(own == lowest.x));
    }
}
