// attention.wgsl with cooperative matrices: Q, K, V and the probabilities are staged as f16, and
// both products accumulate in f32.
//
// Keys and values pass through one tile, `kv`, in slabs of a page by 64 columns; values are
// transposed on the way. Each subgroup owns a patch of 16 by 16 of the scores, and the same patch
// of each slab of the output. The layout of a fragment across threads is unspecified, so patches
// reach the softmax through `sums`, where ROW_THREADS threads share each query's row.
//
// Rescaling the output would take it through `sums` too, so that is done lazily, as in
// FlashAttention-4. A query's weights are relative to a reference score,
// which moves only when a weight would overflow f16.

const SLAB = 64u;
const ROW_THREADS = THREADS / TILE;
const SUMS_STRIDE = SLAB + 4u;
// A new reference lies this far below the highest score, so that small weights stay normal f16.
const LIFT = 4.0;
// The logarithm of a weight that f16 still holds.
const MAX_EXPONENT = 11.0;

alias Patch = array<Accumulator, PATCH_SIDE * PATCH_SIDE>;
// A thread's part of a row of `sums`: every ROW_THREADS-th quad.
alias Quads = array<vec4f, THREAD_QUADS>;

var<workgroup> sums: array<f32, TILE * SUMS_STRIDE>;
// One more than the start of the last page on which a weight overflowed.
var<workgroup> overflow: atomic<u32>;

var<private> output: array<Patch, VALUE_SLABS>;
// The chunks that this thread has loaded for the next slab.
var<private> next_keys: array<mat2x4h, KEY_COPIES>;
var<private> next_values: array<array<mat2x4h, 4>, VALUE_COPIES>;

// If the driver's subgroups are narrower than its widest, some have no patch.
fn has_patch() -> bool {
    return is_among(TILE / 16u * 4u);
}

// Returns the query and the column at which a fragment of this subgroup's patch starts.
fn origin(fragment: u32) -> vec2u {
    let within = SIZE * vec2u(fragment / PATCH_SIDE, fragment % PATCH_SIDE);
    return 16u * vec2u(subgroup_index / 4u, subgroup_index % 4u) + within;
}

fn put_patch(fragments: Patch) {
    if has_patch() {
        for (var i = 0u; i < PATCH_FRAGMENTS; i++) { // unroll
            coopStoreT(fragments[i], &sums[origin(i).x * SUMS_STRIDE + origin(i).y], SUMS_STRIDE);
        }
    }
}

// naga takes matrix operations only in control flow that is uniform within their function, hence
// these three.
fn get_patch() -> Patch {
    var fragments: Patch;
    for (var i = 0u; i < PATCH_FRAGMENTS; i++) { // unroll
        let at = origin(i).x * SUMS_STRIDE + origin(i).y;
        fragments[i] = coopLoadT<Accumulator>(&sums[at], SUMS_STRIDE);
    }
    return fragments;
}

// Adds the products of SIZE columns of the keys in `kv`, which holds the given slab.
fn add_keys(scores: Patch, slab: u32, col: u32) -> Patch {
    var result: Patch;
    for (var i = 0u; i < PATCH_FRAGMENTS; i++) { // unroll
        let q = fragment_q(origin(i).x, slab * SLAB + col);
        result[i] = coopMultiplyAdd(q, fragment_kv(origin(i).y, col), scores[i]);
    }
    return result;
}

// Adds the weighted values of SIZE positions in `kv`.
fn add_values(values: Patch, at: u32) -> Patch {
    var result: Patch;
    for (var i = 0u; i < PATCH_FRAGMENTS; i++) { // unroll
        let p = fragment_p(origin(i).x, at);
        result[i] = coopMultiplyAdd(p, fragment_kv(origin(i).y, at), values[i]);
    }
    return result;
}

fn own_col4(thread: u32, i: u32) -> u32 {
    return thread % ROW_THREADS + i * ROW_THREADS;
}

fn own_sums(thread: u32, i: u32) -> vec4f {
    let at = thread / ROW_THREADS * SUMS_STRIDE + 4u * own_col4(thread, i);
    return vec4f(sums[at], sums[at + 1u], sums[at + 2u], sums[at + 3u]);
}

// Neighbouring threads take neighbouring positions. Past the end of a head they repeat its last
// chunk, which meets zeros in Q.
fn fetch_keys(page: u32, head: u32, slab: u32, thread: u32) {
    for (var i = 0u; i < KEY_COPIES; i++) { // unroll
        let item = thread + i * THREADS;
        let chunk = min(8u * slab + item / PAGE, KEY_CHUNKS - 1u);
        next_keys[i] = read_halves_keys(page, head, item % PAGE, chunk);
    }
}

fn stage_keys(thread: u32) {
    for (var i = 0u; i < KEY_COPIES; i++) { // unroll
        let item = thread + i * THREADS;
        if THREADS <= 8u * PAGE || item < 8u * PAGE {
            store_kv(item % PAGE, item / PAGE * 2u, next_keys[i][0]);
            store_kv(item % PAGE, item / PAGE * 2u + 1u, next_keys[i][1]);
        }
    }
}

// A thread takes one chunk of four positions. Those outside `live` hold stale data, for which the
// nearest live values stand in, as in attention.wgsl.
fn fetch_values(page: u32, head: u32, slab: u32, live: vec2u, thread: u32) {
    for (var i = 0u; i < VALUE_COPIES; i++) { // unroll
        let item = thread + i * THREADS;
        if item < 2u * PAGE {
            let chunk = min(8u * slab + item / 16u, VALUE_CHUNKS - 1u);
            for (var j = 0u; j < 4u; j++) { // unroll
                let position = clamp(item % 16u * 4u + j, live.x, live.y);
                next_values[i][j] = read_halves_values(page, head, position, chunk);
            }
        }
    }
}

fn stage_values(thread: u32) {
    for (var i = 0u; i < VALUE_COPIES; i++) { // unroll
        let item = thread + i * THREADS;
        if item < 2u * PAGE {
            for (var col = 0u; col < 8u; col++) { // unroll
                var positions: vec4h;
                for (var j = 0u; j < 4u; j++) { // unroll
                    positions[j] = next_values[i][j][col / 4u][col % 4u];
                }
                store_kv(item / 16u * 8u + col, item % 16u, positions);
            }
        }
    }
}

fn stage_queries(query: Queries, thread: u32) {
    for (var col4 = thread % ROW_THREADS; col4 < COLUMNS_q / 4u; col4 += ROW_THREADS) {
        var q = vec4f();
        if col4 < 2u * KEY_CHUNKS {
            q = SCALE * read_queries(query.rows.x, query.heads.x, col4);
        }
        // Unlike a clamp, this lets a NaN through to the sampler.
        let bounded = select(q, sign(q) * LARGEST_F16, abs(q) > vec4f(LARGEST_F16));
        store_q(thread / ROW_THREADS, col4, vec4h(bounded));
    }
}

// Leaves a page's scores in `sums`.
fn score(page: u32, head: u32, thread: u32) {
    var scores: Patch;
    fetch_keys(page, head, 0u, thread);
    for (var slab = 0u; slab < KEY_SLABS; slab++) { // unroll
        workgroupBarrier();
        stage_keys(thread);
        workgroupBarrier();
        if slab + 1u < KEY_SLABS {
            fetch_keys(page, head, slab + 1u, thread);
        }
        if has_patch() {
            for (var col = 0u; col < min(SLAB, COLUMNS_q - slab * SLAB); col += SIZE) {
                scores = add_keys(scores, slab, col);
            }
        }
    }
    put_patch(scores);
}

// Stages a thread's weights, and returns their sum.
fn stage_weights(scores: Quads, reference: f32, thread: u32) -> f32 {
    var total = vec4f();
    for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
        let weights = select(exp(scores[i] - reference), vec4f(), scores[i] == vec4f(MASKED));
        store_p(thread / ROW_THREADS, own_col4(thread, i), vec4h(weights));
        total += weights;
    }
    return (total.x + total.y) + (total.z + total.w);
}

// Multiplies each query's output by the `factor` of that query's threads.
fn rescale_output(factor: f32, thread: u32) {
    for (var slab = 0u; slab < VALUE_SLABS; slab++) { // unroll
        put_patch(output[slab]);
        workgroupBarrier();
        for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
            for (var j = 0u; j < 4u; j++) { // unroll
                sums[thread / ROW_THREADS * SUMS_STRIDE + 4u * own_col4(thread, i) + j] *= factor;
            }
        }
        workgroupBarrier();
        if has_patch() {
            output[slab] = get_patch();
        }
        workgroupBarrier();
    }
}

fn run(group: u32, thread: u32) {
    let tile = find_tile(group);
    if tile.end == 0u {
        return;
    }
    let query = find_queries(tile, vec4u(thread / ROW_THREADS));
    stage_queries(query, thread);
    if thread == 0u {
        atomicStore(&overflow, 0u);
    }
    var reference = MASKED;
    var own_sum = 0.0;
    var has_output = false;
#if SINKS
    if tile.part == 0u {
        reference = sink(query.heads.x) - LIFT;
        own_sum = select(0.0, exp(LIFT), thread % ROW_THREADS == 0u);
    }
#endif

    for (var start = first_start(tile); start < tile.end; start += splits() * PAGE) {
        let page = find_page(tile, start);
        if page >= PAGES {
            continue;
        }
        score(page, tile.head, thread);
        let live = vec2u(max(tile.first, start) - start, min(tile.end - start, PAGE) - 1u);
        fetch_values(page, tile.head, 0u, live, thread);
        workgroupBarrier();

        var scores: Quads;
        var highest = vec4f(MASKED);
        for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
            let at = start + 4u * own_col4(thread, i) + vec4u(0u, 1u, 2u, 3u);
            let is_visible = (at >= query.first) & (at < query.end);
            scores[i] = select(vec4f(MASKED), soft_capped(own_sums(thread, i)), is_visible);
            highest = max(highest, scores[i]);
        }
        let own_max = max(max(highest.x, highest.y), max(highest.z, highest.w));
        if own_max - reference > MAX_EXPONENT {
            atomicStore(&overflow, start + 1u);
        }
        var page_sum = stage_weights(scores, reference, thread);
        stage_values(thread);
        workgroupBarrier();
        if atomicLoad(&overflow) == start + 1u {
            let raised = max(reference, reduce_max(vec4f(own_max), thread, ROW_THREADS).x - LIFT);
            let factor = exp(reference - raised);
            reference = raised;
            own_sum *= factor;
            page_sum = stage_weights(scores, reference, thread);
            workgroupBarrier();
            if has_output {
                rescale_output(factor, thread);
            }
        }
        own_sum += page_sum;
        has_output = true;

        for (var slab = 0u; slab < VALUE_SLABS; slab++) { // unroll
            if slab > 0u {
                workgroupBarrier();
                stage_values(thread);
                workgroupBarrier();
            }
            if slab + 1u < VALUE_SLABS {
                fetch_values(page, tile.head, slab + 1u, live, thread);
            }
            if has_patch() {
                for (var at = 0u; at < PAGE; at += SIZE) {
                    output[slab] = add_values(output[slab], at);
                }
            }
        }
    }

    let softmax = vec2f(reference, reduce_sum(vec4f(own_sum), thread, 1u, ROW_THREADS).x);
    for (var slab = 0u; slab < VALUE_SLABS; slab++) { // unroll
        workgroupBarrier();
        put_patch(output[slab]);
        workgroupBarrier();
        if tile.first_query + thread / ROW_THREADS <= tile.last_query {
            for (var i = 0u; i < THREAD_QUADS; i++) { // unroll
                let col4 = slab * SLAB / 4u + own_col4(thread, i);
                let values = own_sums(thread, i);
                write_output(query.rows.x, query.heads.x, tile.part, col4, values, softmax);
            }
        }
    }
}
