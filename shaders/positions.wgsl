// Reads one shard of a KV cache by a sequence's positions. A page keeps PAGE of them, which are the
// last of every STRIDE.

// Returns the page of a position, counted from FIRST_PAGE, and its entry there.
fn locate(seq: Sequence, position: u32) -> vec2u {
    let table = seq.tables + CACHE_GROUP * div_ceil(seq.position + seq.rows, PAGE * STRIDE);
    return vec2u(inputs[table + position / STRIDE / PAGE] - FIRST_PAGE, position / STRIDE % PAGE);
}

// A place in another shard is read from this one's last page, and the caller must ignore it.
fn read_at(place: vec2u, head: u32, chunk: u32) -> mat2x4f {
    return read(min(place.x, PAGES - 1u), head, place.y, chunk);
}

fn is_here(place: vec2u) -> bool {
    return place.x < PAGES;
}
