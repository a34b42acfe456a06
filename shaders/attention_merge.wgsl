// Merges the partial results of attention. A workgroup takes up to SEGMENT quads of one query's
// output, and a thread one of those quads of every PHASES-th part.

const PHASES = THREADS / SEGMENT;
const SEGMENTS = (VALUE_QUADS + SEGMENT - 1u) / SEGMENT;

fn run(group: u32, thread: u32) {
    let query = group / SEGMENTS;
    if query >= step.tokens * HEADS {
        return;
    }
    let parts = splits() * SHARDS;
    var own_max = load_partial(partial_index(query, 0u)).x;
    for (var part = thread; part < parts; part += THREADS) {
        own_max = max(own_max, load_partial(partial_index(query, part)).x);
    }
    let max_score = reduce_max(vec4f(own_max), thread, THREADS).x;

    let own = group % SEGMENTS * SEGMENT + thread % SEGMENT;
    let col4 = min(own, VALUE_QUADS - 1u);
    var total = 0.0;
    var acc = vec4f();
    for (var first = thread / SEGMENT; first < parts; first += 4u * PHASES) {
        // Four parts are in flight. Those past the end repeat the last one, with no weight.
        for (var i = 0u; i < 4u; i++) { // unroll
            let at = partial_index(query, min(first + i * PHASES, parts - 1u));
            let softmax = load_partial(at);
            let weight = select(0.0, exp(softmax.x - max_score), first + i * PHASES < parts);
            total += weight * softmax.y;
            acc += weight * load_partial(at + 1u + col4);
        }
    }
    let denominator = reduce_sum(vec4f(total), thread, SEGMENT, THREADS).x;
    let y = reduce_sum(acc, thread, SEGMENT, THREADS) / denominator;
    let is_live = thread < SEGMENT && own == col4;
    if is_live {
        write_quad(query / HEADS, query % HEADS, col4, y);
    }
#if ROUNDS
    let gains = next_gain(query % HEADS * VALUE_QUADS + col4);
    round_quad(query * VALUE_QUADS + col4, y, gains, is_live && step.tokens <= ROUNDED_ROWS);
#endif
}
