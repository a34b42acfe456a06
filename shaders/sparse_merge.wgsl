// Merges the partial results of sparse attention. A thread takes one quad of one head of a token.

fn run(group: u32, thread: u32) {
    let index = group * THREADS + thread;
    let quad = index % VALUE_QUADS;
    let head = index / VALUE_QUADS % HEADS;
    let row = index / VALUE_QUADS / HEADS;
    if row >= step.tokens {
        return;
    }
    // Without sinks the first score is MASKED, and its weight only keeps an empty sum from 0.
    var most = sink(head);
    var total = 1.0;
    var sum = vec4f();
    for (var split = 0u; split < splits(); split++) {
        let at = partial_index(row, head, split);
        let softmax = load_partial(at).xy;
        let factors = exp(vec2f(most, softmax.x) - max(most, softmax.x));
        most = max(most, softmax.x);
        total = total * factors.x + softmax.y * factors.y;
        sum = sum * factors.x + load_partial(at + 1u + quad) * factors.y;
    }
    for (var i = 0u; i < 4u; i++) { // unroll
        if 4u * quad + i < VALUE_DIM {
            write(row, head * VALUE_DIM + 4u * quad + i, sum[i] / total);
        }
    }
}
