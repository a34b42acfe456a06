// attention.wgsl with cooperative matrices: Q, K, V and the probabilities are staged as f16, and
// both products accumulate in f32.
//
// Keys and values pass through one tile, `kv`, in slabs of a page by SLAB columns, and each slab is
// loaded while the one before is multiplied. A panel is the tile's queries by 64 columns: a page's
// scores are one, and the output is several. Each subgroup owns the same patch of every panel.
// Patches reach the softmax through `sums`, where ROW_THREADS threads share each query's row.
//
// Rescaling the output would take it through `sums` too, so that is done lazily, as in
// FlashAttention-4. A query's weights are relative to a reference score, which moves only when a
// weight would overflow f16.

const PANEL = 64u;
const ROW_THREADS = THREADS / TILE;
const SLAB_CHUNKS = SLAB / 8u;
// A new reference lies this far below the highest score, so that small weights stay normal f16.
const LIFT = 4.0;
// The logarithm of a weight that f16 still holds.
const MAX_EXPONENT = 11.0;
const LOG2_E = 1.4426950409;

alias Patch = array<Accumulator, PATCH_FRAGMENTS>;
// A thread's part of a row of `sums`: every ROW_THREADS-th quad.
alias Quads = array<vec4f, THREAD_QUADS>;

// One more than the start of the last page on which a weight overflowed.
var<workgroup> overflow: atomic<u32>;

var<private> scores: Patch;
var<private> output: array<Patch, VALUE_PANELS>;
// The chunks that this thread has loaded for the next slab.
var<private> next_chunks: array<mat2x4h, COPIES>;

// If the driver's subgroups are narrower than its widest, some have no patch.
fn has_patch() -> bool {
    return is_among(TILE / (PATCH_ROWS * SIZE) * COLUMN_SUBGROUPS);
}

// Returns the query at which a row of fragments of this subgroup's patch starts.
fn patch_query(row: u32) -> u32 {
    return (subgroup_index / COLUMN_SUBGROUPS * PATCH_ROWS + row) * SIZE;
}

fn patch_column(col: u32) -> u32 {
    return (subgroup_index % COLUMN_SUBGROUPS * PATCH_COLUMNS + col) * SIZE;
}

fn put_patch(fragments: Patch) {
    if has_patch() {
        for (var i = 0u; i < PATCH_FRAGMENTS; i++) { // unroll
            put_sums(patch_query(i / PATCH_COLUMNS), patch_column(i % PATCH_COLUMNS), fragments[i]);
        }
    }
}

fn own_col4(thread: u32, i: u32) -> u32 {
    return thread % ROW_THREADS + i * ROW_THREADS;
}

fn scaled_query(query: Queries, col4: u32) -> vec4h {
    var q = vec4f();
    if col4 < 2u * KEY_CHUNKS {
        q = SCALE * read_queries(query.rows.x, query.heads.x, col4);
    }
    // Unlike a clamp, this lets a NaN through to the sampler.
    return vec4h(select(q, sign(q) * LARGEST_F16, abs(q) > vec4f(LARGEST_F16)));
}

#if HOLDS_QUERIES
// A subgroup keeps its queries in registers. They get there through the tile of the weights.
var<private> held: array<array<Operand_p, KEY_FRAGMENTS>, PATCH_ROWS>;

fn stage_queries(query: Queries, thread: u32) {
    for (var col = 0u; col < KEY_FRAGMENTS; col++) { // unroll
        if col * SIZE % PANEL == 0u {
            workgroupBarrier();
            for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
                let quad = scaled_query(query, col * SIZE / 4u + own_col4(thread, i));
                store_p(thread / ROW_THREADS, own_col4(thread, i), quad);
            }
            workgroupBarrier();
        }
        for (var row = 0u; row < PATCH_ROWS; row++) { // unroll
            held[row][col] = rows_p(patch_query(row) % TILE, col * SIZE % PANEL);
        }
    }
}

fn query_fragment(row: u32, col: u32) -> Operand_p {
    return held[row][col];
}
#else
fn stage_queries(query: Queries, thread: u32) {
    for (var col4 = thread % ROW_THREADS; col4 < COLUMNS_q / 4u; col4 += ROW_THREADS) {
        store_q(thread / ROW_THREADS, col4, scaled_query(query, col4));
    }
}

fn query_fragment(row: u32, col: u32) -> Operand_p {
    return rows_q(patch_query(row), col * SIZE);
}
#endif

// naga takes matrix operations only in control flow that is uniform within their function, so each
// of the next two is apart from the loop that calls it.
//
// Adds the products of a column of the fragments of the keys, whose slab is in `kv`.
fn add_key_columns(col: u32) {
    var q: array<Operand_p, PATCH_ROWS>;
    for (var row = 0u; row < PATCH_ROWS; row++) { // unroll
        q[row] = query_fragment(row, col);
    }
    for (var i = 0u; i < PATCH_COLUMNS; i++) { // unroll
        let keys = transposed_kv(patch_column(i), col * SIZE % SLAB);
        for (var row = 0u; row < PATCH_ROWS; row++) { // unroll
            let at = row * PATCH_COLUMNS + i;
            scores[at] = coopMultiplyAdd(q[row], keys, scores[at]);
        }
    }
}

// Adds SIZE positions of a panel of the values, whose slab is in `kv`, under their weights.
fn add_value_rows(panel: u32, position: u32, weights: array<Operand_p, PATCH_ROWS>) {
    for (var i = 0u; i < PATCH_COLUMNS; i++) { // unroll
        let values = rows_kv(position, panel * PANEL % SLAB + patch_column(i));
        for (var row = 0u; row < PATCH_ROWS; row++) { // unroll
            let at = row * PATCH_COLUMNS + i;
            output[panel][at] = coopMultiplyAdd(weights[row], values, output[panel][at]);
        }
    }
}

// These loops are left to the driver, since with fragments of 8 they are long enough to take it many
// times as long to compile. Only queries in registers need constant indices.
fn add_keys(slab: u32) {
#if HOLDS_QUERIES
    for (var i = 0u; i < SLAB_FRAGMENTS; i++) { // unroll
        if slab * SLAB_FRAGMENTS + i < KEY_FRAGMENTS {
            add_key_columns(slab * SLAB_FRAGMENTS + i);
        }
    }
#else
    let end = min((slab + 1u) * SLAB_FRAGMENTS, KEY_FRAGMENTS);
    for (var col = slab * SLAB_FRAGMENTS; col < end; col++) {
        add_key_columns(col);
    }
#endif
}

fn add_values(slab: u32) {
    for (var position = 0u; position < PAGE_FRAGMENTS; position++) {
        var weights: array<Operand_p, PATCH_ROWS>;
        for (var row = 0u; row < PATCH_ROWS; row++) { // unroll
            weights[row] = rows_p(patch_query(row), position * SIZE);
        }
        for (var i = 0u; i < SLAB_PANELS; i++) { // unroll
            if slab * SLAB_PANELS + i < VALUE_PANELS {
                add_value_rows(slab * SLAB_PANELS + i, position * SIZE, weights);
            }
        }
    }
}

// Returns the position and the chunk of one of a thread's copies. Neighbouring threads take what is
// adjacent in the cache: positions of keys, and chunks of values.
fn key_item(thread: u32, i: u32) -> vec2u {
    return vec2u(thread % PAGE, (thread / PAGE + i * (THREADS / PAGE)) % SLAB_CHUNKS);
}

fn value_item(thread: u32, i: u32) -> vec2u {
    return vec2u(thread / SLAB_CHUNKS + i * (THREADS / SLAB_CHUNKS), thread % SLAB_CHUNKS);
}

// Past the end of a head, keys repeat its last chunk, which meets zeros in Q.
fn fetch_keys(page: u32, head: u32, slab: u32, thread: u32) {
    for (var i = 0u; i < COPIES; i++) { // unroll
        let item = key_item(thread, i);
        let chunk = min(slab * SLAB_CHUNKS + item.y, KEY_CHUNKS - 1u);
        next_chunks[i] = read_halves_keys(page, head, item.x, chunk);
    }
}

// Positions outside `live` hold stale data, for which the nearest live values stand in, as in
// attention.wgsl.
fn fetch_values(page: u32, head: u32, slab: u32, live: vec2u, thread: u32) {
    for (var i = 0u; i < COPIES; i++) { // unroll
        let item = value_item(thread, i);
        let chunk = min(slab * SLAB_CHUNKS + item.y, VALUE_CHUNKS - 1u);
        next_chunks[i] = read_halves_values(page, head, clamp(item.x, live.x, live.y), chunk);
    }
}

fn publish(are_keys: bool, thread: u32) {
    for (var i = 0u; i < COPIES; i++) { // unroll
        let item = select(value_item(thread, i), key_item(thread, i), are_keys);
        store_octet_kv(item.x, item.y, next_chunks[i]);
    }
}

fn own_positions(start: u32, thread: u32, i: u32) -> vec4u {
    return start + 4u * own_col4(thread, i) + vec4u(0u, 1u, 2u, 3u);
}

// Returns a thread's scores for the page at `start`.
fn own_scores(tile: Tile, query: Queries, start: u32, thread: u32) -> Quads {
    var own: Quads;
    for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
        own[i] = soft_capped(load_sums(thread / ROW_THREADS, own_col4(thread, i)));
#if BIASED
        own[i] += position_bias(tile, query, own_positions(start, thread, i));
#endif
    }
    if start < query.first.x || start + PAGE > query.end.x {
        for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
            let at = own_positions(start, thread, i);
            own[i] = select(vec4f(MASKED), own[i], (at >= query.first) & (at < query.end));
        }
    }
    return own;
}

// Stages a thread's weights, and returns their sum and the highest of its scores.
fn stage_weights(own: Quads, reference: f32, thread: u32) -> vec2f {
    var total = vec4f();
    var highest = vec4f(MASKED);
    for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
        let weights = exp2((own[i] - reference) * LOG2_E);
        store_p(thread / ROW_THREADS, own_col4(thread, i), vec4h(weights));
        total += weights;
        highest = max(highest, own[i]);
    }
    let pair = max(highest.xy, highest.zw);
    return vec2f((total.x + total.y) + (total.z + total.w), max(pair.x, pair.y));
}

// Multiplies each query's output by the `factor` of that query's threads.
fn rescale_output(factor: f32, thread: u32) {
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unroll
        put_patch(output[panel]);
        workgroupBarrier();
        for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
            let quad = load_sums(thread / ROW_THREADS, own_col4(thread, i));
            store_sums(thread / ROW_THREADS, own_col4(thread, i), factor * quad);
        }
        workgroupBarrier();
        for (var i = 0u; i < PATCH_FRAGMENTS; i++) { // unroll
            let line = patch_query(i / PATCH_COLUMNS) % TILE;
            output[panel][i] = take_sums(line, patch_column(i % PATCH_COLUMNS));
        }
        workgroupBarrier();
    }
}

// Returns the start of this workgroup's first page in this shard, from `earliest` on, and the page.
// If there is none, the start is past the tile's end, and the page is the shard's first.
fn next_page(tile: Tile, earliest: u32) -> vec2u {
    if SHARDS == 1u {
        return vec2u(earliest, find_page(tile, min(earliest, tile.end - 1u)));
    }
    var start = earliest;
    for (; start < tile.end; start += splits() * PAGE) {
        if find_page(tile, start) < PAGES {
            return vec2u(start, find_page(tile, start));
        }
    }
    return vec2u(start, 0u);
}

fn run(group: u32, thread: u32) {
    let tile = find_tile(group);
    if tile.end == 0u {
        return;
    }
    var next = next_page(tile, first_start(tile));
    fetch_keys(next.y, tile.head, 0u, thread);
    let query = find_queries(tile, vec4u(thread / ROW_THREADS));
    stage_queries(query, thread);
    if thread == 0u {
        atomicStore(&overflow, 0u);
    }
    // This is below every score, and so far above MASKED that a masked score has no weight.
    var reference = MASKED / 2.0;
    var own_sum = 0.0;
    var has_output = false;
#if SINKS
    if tile.part == 0u {
        reference = sink(query.heads.x) - LIFT;
        own_sum = select(0.0, exp(LIFT), thread % ROW_THREADS == 0u);
    }
#endif

    while next.x < tile.end {
        let start = next.x;
        let page = next.y;
        next = next_page(tile, start + splits() * PAGE);
        let live = vec2u(max(tile.first, start) - start, min(tile.end - start, PAGE) - 1u);
        scores = Patch();
        for (var slab = 0u; slab < KEY_SLABS; slab++) { // unroll
            workgroupBarrier();
            publish(true, thread);
            if slab + 1u < KEY_SLABS {
                fetch_keys(page, tile.head, slab + 1u, thread);
            } else {
                fetch_values(page, tile.head, 0u, live, thread);
            }
            workgroupBarrier();
            if has_patch() {
                add_keys(slab);
            }
        }
        put_patch(scores);

        for (var slab = 0u; slab < VALUE_SLABS; slab++) { // unroll
            workgroupBarrier();
            publish(false, thread);
            if slab + 1u < VALUE_SLABS {
                fetch_values(page, tile.head, slab + 1u, live, thread);
            } else {
                fetch_keys(next.y, tile.head, 0u, thread);
            }
            if slab == 0u {
                let own = own_scores(tile, query, start, thread);
                var found = stage_weights(own, reference, thread);
                if found.y - reference > MAX_EXPONENT {
                    atomicStore(&overflow, start + 1u);
                }
                workgroupBarrier();
                if atomicLoad(&overflow) == start + 1u {
                    let highest = reduce_max(found.yyyy, thread, ROW_THREADS).x;
                    let raised = max(reference, highest - LIFT);
                    let factor = exp(reference - raised);
                    reference = raised;
                    own_sum *= factor;
                    // Reading the scores again spares the registers that would keep them.
                    let again = own_scores(tile, query, start, thread);
                    found = stage_weights(again, reference, thread);
                    workgroupBarrier();
                    if has_output {
                        rescale_output(factor, thread);
                    }
                }
                own_sum += found.x;
                has_output = true;
            } else {
                workgroupBarrier();
            }
            if has_patch() {
                add_values(slab);
            }
        }
    }

    let softmax = vec2f(reference, reduce_sum(vec4f(own_sum), thread, 1u, ROW_THREADS).x);
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unroll
        workgroupBarrier();
        put_patch(output[panel]);
        workgroupBarrier();
        if tile.first_query + thread / ROW_THREADS <= tile.last_query {
            for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
                let col4 = own_col4(thread, i);
                let values = load_sums(thread / ROW_THREADS, col4);
                let at = panel * PANEL / 4u + col4;
                write_output(query.rows.x, query.heads.x, tile.part, at, values, softmax);
            }
        }
    }
}
