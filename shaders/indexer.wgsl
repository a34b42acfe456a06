// What the indexer's two kernels share. A token makes LISTS lists of TOP picks among blocks of
// BLOCK positions. Between the kernels, each list has room for the scores of MAX_BLOCKS blocks, as
// integers that sort in the same order.

// This must agree with `Indexer::candidates` in ir/src/op/sparse.rs.
fn candidates(position: u32) -> u32 {
#if LIGHTNING
    return (position + 1u) / BLOCK;
#else
    return position / BLOCK + 1u;
#endif
}
