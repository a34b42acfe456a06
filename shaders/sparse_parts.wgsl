// The partial results of sparse attention. In a step of few tokens, each query's list of keys is
// divided among several workgroups, so that SPLIT_ROWS rows are at work.
//
// A partial result is a quad with the running maximum and the sum of the weights, and then the
// VALUE_QUADS quads of the weighted sum.

const MASKED = -1e30;

fn splits() -> u32 {
    return max(SPLIT_ROWS / step.tokens, 1u);
}

fn partial_index(row: u32, head: u32, split: u32) -> u32 {
    return ((row * HEADS + head) * splits() + split) * (1u + VALUE_QUADS);
}
