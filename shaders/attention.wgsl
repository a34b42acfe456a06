// Attention over a paged KV cache with an online softmax, after FlashAttention (Dao et al., 2022).
//
// The queries of one KV head are numbered token by token, GQA_GROUP to a token, so that those that
// read the same keys are neighbours. A workgroup takes a tile of 4 * QUERY_GROUPS queries, and
// walks the pages that any of them attends to. A reduction group of REDUCE_WIDTH threads shares
// four queries, which are the components of every vec4f. For the scores, a thread takes THREAD_KEYS
// positions of the page. For the values, it takes THREAD_CHUNKS chunks of the head and, if the
// reduction group is wider than a head, every PHASES-th position.
//
// The pages may be divided among `step.splits` workgroups (split-KV, as in Flash-Decoding) and
// SHARDS dispatches. Each then writes a partial result for attention_merge.wgsl.

const TILE = 4u * QUERY_GROUPS;
const PHASES = REDUCE_WIDTH / VALUE_THREADS;
const MASKED = -1e30;

// Each reduction group's unnormalised softmax probabilities for one page. The rows are padded to
// avoid bank conflicts between groups.
var<workgroup> probs: array<array<vec4f, PAGE + 1u>, QUERY_GROUPS>;

struct KeyRange {
    first: vec4u,
    end: vec4u,
}

// Returns the positions that queries at `at` attend to, in a sequence of `len` tokens.
fn visible_range(at: vec4u, len: u32) -> KeyRange {
#if CHUNKED
    let first = at - at % WINDOW;
    return KeyRange(first, min(min(first + WINDOW, at + WINDOW_RIGHT + 1u), vec4u(len)));
#else
    return KeyRange(at - min(at, vec4u(WINDOW_LEFT)), min(at + WINDOW_RIGHT + 1u, vec4u(len)));
#endif
}

struct Queries {
    rows: vec4u,
    heads: vec4u,
}

// Returns the scores of positions `lane`, `lane + REDUCE_WIDTH` and so on of a page.
fn score(queries: Queries, page: u32, head: u32, lane: u32) -> array<vec4f, THREAD_KEYS> {
    var scores = array<vec4f, THREAD_KEYS>();
    for (var chunk = 0u; chunk < KEY_CHUNKS; chunk++) {
        var low: mat4x4f;
        var high: mat4x4f;
        for (var q = 0u; q < 4u; q++) { // unroll
            low[q] = read_q(queries.rows[q], queries.heads[q], 2u * chunk);
            high[q] = read_q(queries.rows[q], queries.heads[q], 2u * chunk + 1u);
        }
        for (var i = 0u; i < THREAD_KEYS; i++) { // unroll
            let key = read_keys(page, head, lane + i * REDUCE_WIDTH, chunk);
            scores[i] += key[0] * low + key[1] * high;
        }
    }
    for (var i = 0u; i < THREAD_KEYS; i++) { // unroll
        scores[i] *= SCALE;
#if HAS_SOFT_CAP
        // The clamp is there for the same reason as in `safe_tanh`.
        scores[i] = SOFT_CAP * tanh(clamp(scores[i] / SOFT_CAP, vec4f(-10.0), vec4f(10.0)));
#endif
    }
    return scores;
}

// Writes four values of a query's output, or of its partial result if the pages were divided.
fn write_output(
    row: u32,
    head: u32,
    part: u32,
    first: u32,
    values: vec4f,
    running_max: f32,
    running_sum: f32,
) {
    let parts = step.splits * SHARDS;
#if HAS_PARTIALS
    if parts > 1u {
        let at = ((row * KV_HEADS * GQA_GROUP + head) * parts + part) * (VALUE_DIM + 2u);
        for (var i = 0u; i < 4u && first + i < VALUE_DIM; i++) {
            store_partial(at + 2u + first + i, values[i]);
        }
        if first == 0u {
            store_partial(at, running_max);
            store_partial(at + 1u, running_sum);
        }
        return;
    }
#endif
    for (var i = 0u; i < 4u && first + i < VALUE_DIM; i++) {
        write(row, head * VALUE_DIM + first + i, values[i] / running_sum);
    }
}

fn run(group: u32, thread: u32) {
    let split = group % step.splits;
    let head = group / step.splits % KV_HEADS;
    var tile = group / step.splits / KV_HEADS;
    var seq = sequence(0u);
    for (var next = 1u; tile * TILE >= seq.rows * GQA_GROUP; next++) {
        if next == step.sequences {
            return;
        }
        tile -= div_ceil(seq.rows * GQA_GROUP, TILE);
        seq = sequence(next);
    }

    let query_group = thread / REDUCE_WIDTH;
    let lane = thread % REDUCE_WIDTH;
    let phase = lane / VALUE_THREADS;
    let part = SHARD * step.splits + split;
    let len = seq.position + seq.rows;
    let last = seq.rows * GQA_GROUP - 1u;
    // Queries past the end repeat the last one, and their results are not written.
    let query_ids = tile * TILE + 4u * query_group + vec4u(0u, 1u, 2u, 3u);
    let ids = min(query_ids, vec4u(last));
    let queries = Queries(seq.first_row + ids / GQA_GROUP, head * GQA_GROUP + ids % GQA_GROUP);
    let visible = visible_range(seq.position + ids / GQA_GROUP, len);
    // Windows move only forwards, so the first and last queries bound the positions of the whole
    // tile.
    let outermost = min(tile * TILE + vec2u(0u, TILE - 1u), vec2u(last));
    let outer = visible_range(seq.position + outermost.xyyy / GQA_GROUP, len);
    let first = outer.first.x;
    let end = outer.end.y;

    var running_max = vec4f(MASKED);
    var running_sum = vec4f();
    var acc = array<array<mat2x4f, 4>, THREAD_CHUNKS>();
#if SINKS
    if part == 0u {
        let at = queries.heads;
        running_max = vec4f(sink(at.x), sink(at.y), sink(at.z), sink(at.w));
        running_sum = vec4f(f32(phase == 0u));
    }
#endif

    let table = seq.tables + CACHE_GROUP * div_ceil(len, PAGE);
    for (var start = (first / PAGE + split) * PAGE; start < end; start += step.splits * PAGE) {
        let page = inputs[table + start / PAGE] - FIRST_PAGE;
        if page >= PAGES {
            continue;
        }
        var scores = score(queries, page, head, lane);
        var new_max = running_max;
        for (var i = 0u; i < THREAD_KEYS; i++) { // unroll
            let at = vec4u(start + lane + i * REDUCE_WIDTH);
            let is_visible = (at >= visible.first) & (at < visible.end);
            scores[i] = select(vec4f(MASKED), scores[i], is_visible);
            new_max = max(new_max, scores[i]);
        }
        new_max = reduce_max(new_max, thread, REDUCE_WIDTH);
        workgroupBarrier();
        for (var i = 0u; i < THREAD_KEYS; i++) { // unroll
            let is_masked = scores[i] == vec4f(MASKED);
            probs[query_group][lane + i * REDUCE_WIDTH] =
                select(exp(scores[i] - new_max), vec4f(), is_masked);
        }
        workgroupBarrier();

        let rescale = exp(running_max - new_max);
        running_max = new_max;
        running_sum *= rescale;
        for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
            for (var q = 0u; q < 4u; q++) { // unroll
                acc[i][q] *= rescale[q];
            }
        }
        // The rest of the page is stale data from another sequence. It must be skipped, since a
        // probability of 0 would not cancel an infinity or a NaN.
        let stop = min(end - start, PAGE);
        for (var at = max(first, start) - start + phase; at < stop; at += PHASES) {
            let weights = probs[query_group][at];
            running_sum += weights;
            for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
                let chunk = min(lane % VALUE_THREADS + i * VALUE_THREADS, VALUE_CHUNKS - 1u);
                let value = read_values(page, head, at, chunk);
                for (var q = 0u; q < 4u; q++) { // unroll
                    acc[i][q] += value * weights[q];
                }
            }
        }
    }

    running_sum = reduce_sum(running_sum, thread, VALUE_THREADS, REDUCE_WIDTH);
    for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
        for (var q = 0u; q < 4u; q++) { // unroll
            let low = reduce_sum(acc[i][q][0], thread, VALUE_THREADS, REDUCE_WIDTH);
            let high = reduce_sum(acc[i][q][1], thread, VALUE_THREADS, REDUCE_WIDTH);
            if phase == 0u && query_ids[q] <= last {
                let col = 8u * (lane + i * VALUE_THREADS);
                let row = queries.rows[q];
                let query_head = queries.heads[q];
                write_output(row, query_head, part, col, low, running_max[q], running_sum[q]);
                write_output(row, query_head, part, col + 4u, high, running_max[q], running_sum[q]);
            }
        }
    }
}
