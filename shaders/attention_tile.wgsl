// What both attention kernels share: which queries and pages a workgroup takes, and where its
// results go.
//
// The queries of one KV head are numbered token by token, GQA_GROUP to a token, so that those that
// read the same keys are neighbours. A workgroup takes a tile of TILE queries, and walks the pages
// that any of them attends to.
//
// The pages may be divided among several workgroups (split-KV, as in Flash-Decoding) and among
// SHARDS dispatches. Each then writes a partial result for attention_merge.wgsl.

const MASKED = -1e30;

struct Tile {
    seq: Sequence,
    head: u32,
    first_query: u32,
    // The number of its sequence's last query.
    last_query: u32,
    // The index of its partial results.
    part: u32,
    // The positions that any of its queries attends to. A workgroup without work has none.
    first: u32,
    end: u32,
}

struct Queries {
    rows: vec4u,
    heads: vec4u,
    // The positions that each attends to.
    first: vec4u,
    end: vec4u,
}

// Describes four queries of a tile. Those past the sequence's end repeat its last one.
fn find_queries(tile: Tile, offsets: vec4u) -> Queries {
    let ids = min(tile.first_query + offsets, vec4u(tile.last_query));
    let at = tile.seq.position + ids / GQA_GROUP;
    let end = min(at + WINDOW_RIGHT + 1u, vec4u(tile.seq.position + tile.seq.rows));
    let rows = tile.seq.first_row + ids / GQA_GROUP;
    let heads = tile.head * GQA_GROUP + ids % GQA_GROUP;
#if CHUNKED
    return Queries(rows, heads, at - at % WINDOW, min(at - at % WINDOW + WINDOW, end));
#else
#if SPANS
    return with_spans(Queries(rows, heads, at - min(at, vec4u(WINDOW_LEFT)), end));
#else
    return Queries(rows, heads, at - min(at, vec4u(WINDOW_LEFT)), end);
#endif
#endif
}
#if SPANS

// Returns the first position of each row's span, or with a `field` of 1 the one after its last.
fn span(rows: vec4u, field: u32) -> vec4u {
    let at = FIRST_SPAN + rows * RECORD + field;
    return vec4u(inputs[at.x], inputs[at.y], inputs[at.z], inputs[at.w]);
}

// This must agree with `Attention::visible` in ir/src/op.rs.
fn with_spans(q: Queries) -> Queries {
#if BIDIRECTIONAL
    return Queries(q.rows, q.heads, max(q.first, span(q.rows, 0u)), min(q.end, span(q.rows, 1u)));
#else
    return Queries(q.rows, q.heads, q.first, span(q.rows, 1u));
#endif
}
#endif

fn find_tile(group: u32) -> Tile {
    var index = group / splits() / KV_HEADS;
    var seq = sequence(0u);
    for (var next = 1u; index * TILE >= seq.rows * GQA_GROUP; next++) {
        if next == step.sequences {
            return Tile();
        }
        index -= div_ceil(seq.rows * GQA_GROUP, TILE);
        seq = sequence(next);
    }
    let head = group / splits() % KV_HEADS;
    let part = SHARD * splits() + group % splits();
    let tile = Tile(seq, head, index * TILE, seq.rows * GQA_GROUP - 1u, part, 0u, 0u);
    // Windows move only forwards, so the first and last queries bound the positions of them all.
    let outer = find_queries(tile, vec4u(0u, vec3u(TILE - 1u)));
    return Tile(seq, head, tile.first_query, tile.last_query, part, outer.first.x, outer.end.y);
}

// Returns the position at which a tile's first page starts. Its later ones are `splits()` apart.
fn first_start(tile: Tile) -> u32 {
    return (tile.first / PAGE + tile.part % splits()) * PAGE;
}

// Returns the page at a position, counted from FIRST_PAGE. It is in this shard if under PAGES.
fn find_page(tile: Tile, start: u32) -> u32 {
    let table = tile.seq.tables + CACHE_GROUP * div_ceil(tile.seq.position + tile.seq.rows, PAGE);
    return inputs[table + start / PAGE] - FIRST_PAGE;
}

#if BIASED
// Returns what the scores of the keys at these positions gain. It must agree with `alibi_slope` and
// `bucket` of `Attention` in ir/src/op.rs.
fn position_bias(tile: Tile, queries: Queries, at: vec4u) -> vec4f {
    let positions = tile.seq.position + queries.rows - tile.seq.first_row;
    let distances = max(positions, at) - min(positions, at);
#if ALIBI
    let heads = vec4f(queries.heads);
    let steps = select(heads + 1.0, heads - ALIBI_HEADS + 0.5, heads >= vec4f(ALIBI_HEADS));
    return -exp2(-MAX_BIAS / ALIBI_HEADS * steps) * vec4f(distances);
#else
    let near = min(distances, vec4u(127u));
    let within = select(2u + firstLeadingBit(near * near), near, near < vec4u(8u));
    let buckets = select(within, within + BUCKETS / 2u, at > positions);
    let i = buckets * KV_HEADS * GQA_GROUP + queries.heads;
    return vec4f(relative_bias(i.x), relative_bias(i.y), relative_bias(i.z), relative_bias(i.w));
#endif
}
#endif

fn soft_capped(scores: vec4f) -> vec4f {
#if HAS_SOFT_CAP
    // The clamp is there for the same reason as in `safe_tanh`.
    return SOFT_CAP * tanh(clamp(scores / SOFT_CAP, vec4f(-10.0), vec4f(10.0)));
#else
    return scores;
#endif
}

// Writes a quad of a query's weighted sum of values. `softmax` holds the score that the weights are
// relative to, and their sum.
fn write_output(row: u32, head: u32, part: u32, col4: u32, values: vec4f, softmax: vec2f) {
    if col4 >= VALUE_QUADS {
        return;
    }
    if is_merged() {
        let at = partial_index(row * KV_HEADS * GQA_GROUP + head, part);
        store_partial(at + 1u + col4, values);
        if col4 == 0u {
            store_partial(at, vec4f(softmax, 0.0, 0.0));
        }
        return;
    }
    write_quad(row, head, col4, values / softmax.y);
}
