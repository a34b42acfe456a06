// Attention in f32 over a paged KV cache, with an online softmax, after FlashAttention (Dao et al.,
// 2022). attention_tile.wgsl describes the tile.
//
// A reduction group of REDUCE_WIDTH threads shares four queries, which are the components of every
// vec4f. For the scores, a thread takes THREAD_KEYS positions of the page. For the values, it takes
// THREAD_CHUNKS chunks of the head and, if the reduction group is wider than a head, every
// PHASES-th position. Both loops are unrolled, by KEY_UNROLL and VALUE_UNROLL, to keep several
// loads in flight.

const PHASES = REDUCE_WIDTH / VALUE_THREADS;

// Each reduction group's unnormalised softmax probabilities for one page. The rows are padded to
// avoid bank conflicts between groups.
var<workgroup> probs: array<array<vec4f, PAGE + u32(QUERY_GROUPS > 1u)>, QUERY_GROUPS>;

// Returns the scores of positions `lane`, `lane + REDUCE_WIDTH` and so on of a page.
fn score(queries: Queries, page: u32, head: u32, lane: u32) -> array<vec4f, THREAD_KEYS> {
    var scores: array<vec4f, THREAD_KEYS>;
    for (var first = 0u; first < KEY_CHUNKS; first += KEY_UNROLL) {
        var keys = array<array<mat2x4f, THREAD_KEYS>, KEY_UNROLL>();
        for (var chunk = 0u; chunk < KEY_UNROLL; chunk++) { // unroll
            for (var i = 0u; i < THREAD_KEYS; i++) { // unroll
                keys[chunk][i] = read_keys(page, head, lane + i * REDUCE_WIDTH, first + chunk);
            }
        }
        for (var chunk = 0u; chunk < KEY_UNROLL; chunk++) { // unroll
            for (var half = 0u; half < 2u; half++) { // unroll
                let col4 = 2u * (first + chunk) + half;
                var quads = mat4x4f();
                for (var q = 0u; q < 4u; q++) { // unroll
                    quads[q] = read_queries(queries.rows[q], queries.heads[q], col4);
                }
                let columns = transpose(quads);
                for (var i = 0u; i < THREAD_KEYS; i++) { // unroll
                    for (var col = 0u; col < 4u; col++) { // unroll
                        scores[i] = fma(columns[col], vec4f(keys[chunk][i][half][col]), scores[i]);
                    }
                }
            }
        }
    }
    return scores;
}

fn run(group: u32, thread: u32) {
    let tile = find_tile(group);
    if tile.end == 0u {
        return;
    }
    let query_group = thread / REDUCE_WIDTH % QUERY_GROUPS;
    let lane = thread % REDUCE_WIDTH;
    let phase = lane / VALUE_THREADS;
    let queries = find_queries(tile, 4u * query_group + vec4u(0u, 1u, 2u, 3u));

    var running_max = vec4f(MASKED);
    var running_sum = vec4f();
    var acc: array<array<mat2x4f, 4>, THREAD_CHUNKS>;
#if SINKS
    if tile.part == 0u {
        let at = queries.heads;
        running_max = vec4f(sink(at.x), sink(at.y), sink(at.z), sink(at.w));
        running_sum = vec4f(f32(phase == 0u));
    }
#endif

    for (var start = first_start(tile); start < tile.end; start += splits() * PAGE) {
        let page = find_page(tile, start);
        if page >= PAGES {
            continue;
        }
        var scores = score(queries, page, tile.head, lane);
        var new_max = running_max;
        for (var i = 0u; i < THREAD_KEYS; i++) { // unroll
            let at = vec4u(start + lane + i * REDUCE_WIDTH);
            let is_visible = (at >= queries.first) & (at < queries.end);
#if BIASED
            let biased = soft_capped(scores[i] * SCALE) + position_bias(tile, queries, at);
            scores[i] = select(vec4f(MASKED), biased, is_visible);
#else
            scores[i] = select(vec4f(MASKED), soft_capped(scores[i] * SCALE), is_visible);
#endif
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
        // The rest of the page is stale data from another sequence. Its probabilities are 0, but
        // that would not cancel an infinity or a NaN, so the nearest live values stand in for it.
        let live = vec2u(max(tile.first, start) - start, min(tile.end - start, PAGE) - 1u);
        const STRIDE = PHASES * VALUE_UNROLL;
        for (var first = live.x / STRIDE * STRIDE; first <= live.y; first += STRIDE) {
            for (var ahead = 0u; ahead < VALUE_UNROLL; ahead++) { // unroll
                let at = first + ahead * PHASES + phase;
                let weights = probs[query_group][at];
                running_sum += weights;
                for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
                    let chunk = min(lane % VALUE_THREADS + i * VALUE_THREADS, VALUE_CHUNKS - 1u);
                    let value = read_values(page, tile.head, clamp(at, live.x, live.y), chunk);
                    for (var q = 0u; q < 4u; q++) { // unroll
                        acc[i][q] += value * weights[q];
                    }
                }
            }
        }
    }

    running_sum = reduce_sum(running_sum, thread, VALUE_THREADS, REDUCE_WIDTH);
    for (var i = 0u; i < THREAD_CHUNKS; i++) { // unroll
        for (var q = 0u; q < 4u; q++) { // unroll
            for (var half = 0u; half < 2u; half++) { // unroll
                let sums = reduce_sum(acc[i][q][half], thread, VALUE_THREADS, REDUCE_WIDTH);
                if phase == 0u && tile.first_query + 4u * query_group + q <= tile.last_query {
                    let col4 = 2u * (lane + i * VALUE_THREADS) + half;
                    let softmax = vec2f(running_max[q], running_sum[q]);
                    write_output(queries.rows[q], queries.heads[q], tile.part, col4, sums, softmax);
                }
            }
        }
    }
}
