// Attention over a paged cache with an online softmax, after FlashAttention (Dao et al., 2022).
//
// The queries of one KV head are numbered token by token, SHARING to a token, so those that read
// the same keys are neighbours. A workgroup takes a tile of 4 * TEAMS of them, and walks the pages
// that any of them sees. A team of TEAM threads has four queries, the components of every vec4f.
// For the scores a thread takes KEYS positions of the page. For the values it takes CARRIED chunks
// of the head, and where the team is wider than a head, every PHASES-th position.
//
// The pages may be dealt among `step.splits` workgroups and SHARDS dispatches. Each then leaves a
// part for attention_merge.wgsl.

const TILE = 4u * TEAMS;
const PHASES = TEAM / VALUE_THREADS;
const NO_SCORE = -1e30;

// Each team's softmax numerators for one page, padded to put teams in different banks.
var<workgroup> odds: array<array<vec4f, PAGE + 1u>, TEAMS>;

struct Seen {
    first: vec4u,
    end: vec4u,
}

// The positions that queries at `at` see, in a sequence of `len`.
fn seen_by(at: vec4u, len: u32) -> Seen {
#if CHUNKED
    let first = at - at % WINDOW;
    return Seen(first, min(min(first + WINDOW, at + AHEAD + 1u), vec4u(len)));
#else
    return Seen(at - min(at, vec4u(BEHIND)), min(at + AHEAD + 1u, vec4u(len)));
#endif
}

struct Queries {
    rows: vec4u,
    heads: vec4u,
}

// The scores of positions `member`, `member + TEAM`... of a page.
fn score(queries: Queries, page: u32, head: u32, member: u32) -> array<vec4f, KEYS> {
    var scores = array<vec4f, KEYS>();
    for (var chunk = 0u; chunk < KEY_CHUNKS; chunk++) {
        var low: mat4x4f;
        var high: mat4x4f;
        for (var q = 0u; q < 4u; q++) { // unroll
            low[q] = read_q(queries.rows[q], queries.heads[q], 2u * chunk);
            high[q] = read_q(queries.rows[q], queries.heads[q], 2u * chunk + 1u);
        }
        for (var i = 0u; i < KEYS; i++) { // unroll
            let key = read_keys(page, head, member + i * TEAM, chunk);
            scores[i] += key[0] * low + key[1] * high;
        }
    }
    for (var i = 0u; i < KEYS; i++) { // unroll
        scores[i] *= SCALE;
#if CAPPED
        // The clamp is that of `safe_tanh`.
        scores[i] = CAP * tanh(clamp(scores[i] / CAP, vec4f(-10.0), vec4f(10.0)));
#endif
    }
    return scores;
}

// Writes four numbers of a query's result, or of its part of that.
fn put(row: u32, head: u32, part: u32, first: u32, numbers: vec4f, peak: f32, total: f32) {
    let parts = step.splits * SHARDS;
#if PARTS
    if parts > 1u {
        let at = ((row * KV_HEADS * SHARING + head) * parts + part) * (VALUE_DIM + 2u);
        for (var i = 0u; i < 4u && first + i < VALUE_DIM; i++) {
            store_part(at + 2u + first + i, numbers[i]);
        }
        if first == 0u {
            store_part(at, peak);
            store_part(at + 1u, total);
        }
        return;
    }
#endif
    for (var i = 0u; i < 4u && first + i < VALUE_DIM; i++) {
        write(row, head * VALUE_DIM + first + i, numbers[i] / total);
    }
}

fn run(group: u32, thread: u32) {
    let split = group % step.splits;
    let head = group / step.splits % KV_HEADS;
    var tile = group / step.splits / KV_HEADS;
    var own = sequence(0u);
    for (var next = 1u; tile * TILE >= own.rows * SHARING; next++) {
        if next == step.sequences {
            return;
        }
        tile -= div_ceil(own.rows * SHARING, TILE);
        own = sequence(next);
    }

    let team = thread / TEAM;
    let member = thread % TEAM;
    let phase = member / VALUE_THREADS;
    let part = SHARD * step.splits + split;
    let len = own.position + own.rows;
    let last = own.rows * SHARING - 1u;
    // Queries past the last repeat it, and are not written.
    let wanted = tile * TILE + 4u * team + vec4u(0u, 1u, 2u, 3u);
    let ids = min(wanted, vec4u(last));
    let queries = Queries(own.first_row + ids / SHARING, head * SHARING + ids % SHARING);
    let seen = seen_by(own.position + ids / SHARING, len);
    // Windows move only forwards, so the first and last queries bound what the tile sees.
    let outermost = min(tile * TILE + vec2u(0u, TILE - 1u), vec2u(last));
    let outer = seen_by(own.position + outermost.xyyy / SHARING, len);
    let first = outer.first.x;
    let end = outer.end.y;

    var peak = vec4f(NO_SCORE);
    var total = vec4f();
    var mixed = array<array<mat2x4f, 4>, CARRIED>();
#if SINKS
    if part == 0u {
        let at = queries.heads;
        peak = vec4f(sink(at.x), sink(at.y), sink(at.z), sink(at.w));
        total = vec4f(f32(phase == 0u));
    }
#endif

    let table = own.tables + CACHE_GROUP * div_ceil(len, PAGE);
    for (var start = (first / PAGE + split) * PAGE; start < end; start += step.splits * PAGE) {
        let page = inputs[table + start / PAGE] - FIRST_PAGE;
        if page >= PAGES {
            continue;
        }
        var scores = score(queries, page, head, member);
        var most = peak;
        for (var i = 0u; i < KEYS; i++) { // unroll
            let at = vec4u(start + member + i * TEAM);
            scores[i] = select(vec4f(NO_SCORE), scores[i], (at >= seen.first) & (at < seen.end));
            most = max(most, scores[i]);
        }
        most = team_max(most, thread, TEAM);
        workgroupBarrier();
        for (var i = 0u; i < KEYS; i++) { // unroll
            let is_masked = scores[i] == vec4f(NO_SCORE);
            odds[team][member + i * TEAM] = select(exp(scores[i] - most), vec4f(), is_masked);
        }
        workgroupBarrier();

        let shrink = exp(peak - most);
        peak = most;
        total *= shrink;
        for (var i = 0u; i < CARRIED; i++) { // unroll
            for (var q = 0u; q < 4u; q++) { // unroll
                mixed[i][q] *= shrink[q];
            }
        }
        // The rest of the page is another sequence's leftovers, which odds of 0 need not cancel.
        let stop = min(end - start, PAGE);
        for (var at = max(first, start) - start + phase; at < stop; at += PHASES) {
            let weights = odds[team][at];
            total += weights;
            for (var i = 0u; i < CARRIED; i++) { // unroll
                let chunk = min(member % VALUE_THREADS + i * VALUE_THREADS, VALUE_CHUNKS - 1u);
                let value = read_values(page, head, at, chunk);
                for (var q = 0u; q < 4u; q++) { // unroll
                    mixed[i][q] += value * weights[q];
                }
            }
        }
    }

    total = team_sum(total, thread, VALUE_THREADS, TEAM);
    for (var i = 0u; i < CARRIED; i++) { // unroll
        for (var q = 0u; q < 4u; q++) { // unroll
            let low = team_sum(mixed[i][q][0], thread, VALUE_THREADS, TEAM);
            let high = team_sum(mixed[i][q][1], thread, VALUE_THREADS, TEAM);
            if phase == 0u && wanted[q] <= last {
                let col = 8u * (member + i * VALUE_THREADS);
                put(queries.rows[q], queries.heads[q], part, col, low, peak[q], total[q]);
                put(queries.rows[q], queries.heads[q], part, col + 4u, high, peak[q], total[q]);
            }
        }
    }
}
