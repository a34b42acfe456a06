// Top-k: writes the `step.top_k` highest values of each row of the result, in order, with their
// tokens. A workgroup takes a row, and `step.top_k` is at most THREADS.
//
// The k-th key of any list of candidates is a threshold that all of the top k reach. The first list
// holds, for each thread, the highest of its group maxima from top_k_groups.wgsl. Only groups whose
// maximum reaches that list's threshold are read again, to collect every key that reaches it. Ranks
// in this second list are final. If it overflows, the keys that did fit give a higher threshold for
// another round.

const CAPACITY = 4u * THREADS;

var<workgroup> candidates: array<SortKey, CAPACITY>;
var<workgroup> appended: atomic<u32>;
var<workgroup> count: u32;
var<workgroup> threshold: SortKey;

fn rank(key: SortKey, len: u32) -> u32 {
    var ahead = 0u;
    for (var other = 0u; other < len; other++) {
        ahead += u32(precedes(candidates[other], key));
    }
    return ahead;
}

fn collect_candidates(row: u32, thread: u32, cutoff: SortKey) {
    for (var group = thread; group < GROUPS; group += THREADS) {
        if precedes(cutoff, group_max(row * GROUPS + group)) {
            continue;
        }
        for (var token = group; token < WIDTH; token += GROUPS) {
            let key = sort_key(row, token);
            if !precedes(cutoff, key) {
                let at = atomicAdd(&appended, 1u);
                if at < CAPACITY {
                    candidates[at] = key;
                }
            }
        }
    }
}

fn run(row: u32, thread: u32) {
    if row >= step.outputs {
        return;
    }
    var first = LAST_KEY;
    for (var group = thread; group < GROUPS; group += THREADS) {
        first = first_of(first, group_max(row * GROUPS + group));
    }
    candidates[thread] = first;
    workgroupBarrier();

    var len = THREADS;
    loop {
        for (var at = thread; at < len; at += THREADS) {
            if rank(candidates[at], len) == step.top_k - 1u {
                threshold = candidates[at];
            }
        }
        if thread == 0u {
            atomicStore(&appended, 0u);
        }
        collect_candidates(row, thread, workgroupUniformLoad(&threshold));
        workgroupBarrier();
        if thread == 0u {
            count = atomicLoad(&appended);
        }
        len = workgroupUniformLoad(&count);
        if len <= CAPACITY {
            break;
        }
        len = CAPACITY;
    }

    for (var at = thread; at < len; at += THREADS) {
        let token = candidates[at].y;
        let position = rank(candidates[at], len);
        if position < step.top_k {
            store_top_k(row * step.top_k + position, vec2u(token, bitcast<u32>(score(row, token))));
        }
    }
}
