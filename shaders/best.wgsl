// The `step.best` highest numbers of each row of the result, in order, with their tokens. A
// workgroup takes a row, and `step.best` is at most THREADS.
//
// In any list of entrants, the one of that rank is a bar that all the best reach. The first list
// has each thread's best leader from best_groups.wgsl. Only groups whose leader reaches its bar are
// read again, for a second list of all that reach it, in which ranks are final. Should that list
// overflow, what fitted sets a higher bar for another round.

const ROOM = 4u * THREADS;

var<workgroup> list: array<Entrant, ROOM>;
var<workgroup> entered: atomic<u32>;
var<workgroup> count: u32;
var<workgroup> bar: Entrant;

fn rank(own: Entrant, len: u32) -> u32 {
    var ahead = 0u;
    for (var other = 0u; other < len; other++) {
        ahead += u32(beats(list[other], own));
    }
    return ahead;
}

fn enter_all(row: u32, thread: u32, least: Entrant) {
    for (var group = thread; group < GROUPS; group += THREADS) {
        if beats(least, leader(row * GROUPS + group)) {
            continue;
        }
        for (var token = group; token < WIDTH; token += GROUPS) {
            let own = entrant(row, token);
            if !beats(least, own) {
                let at = atomicAdd(&entered, 1u);
                if at < ROOM {
                    list[at] = own;
                }
            }
        }
    }
}

fn run(row: u32, thread: u32) {
    if row >= step.outputs {
        return;
    }
    var first = NOBODY;
    for (var group = thread; group < GROUPS; group += THREADS) {
        first = better(first, leader(row * GROUPS + group));
    }
    list[thread] = first;
    workgroupBarrier();

    var len = THREADS;
    loop {
        for (var at = thread; at < len; at += THREADS) {
            if rank(list[at], len) == step.best - 1u {
                bar = list[at];
            }
        }
        if thread == 0u {
            atomicStore(&entered, 0u);
        }
        enter_all(row, thread, workgroupUniformLoad(&bar));
        workgroupBarrier();
        if thread == 0u {
            count = atomicLoad(&entered);
        }
        len = workgroupUniformLoad(&count);
        if len <= ROOM {
            break;
        }
        len = ROOM;
    }

    for (var at = thread; at < len; at += THREADS) {
        let token = list[at].y;
        let place = rank(list[at], len);
        if place < step.best {
            store_best(row * step.best + place, vec2u(token, bitcast<u32>(score(row, token))));
        }
    }
}
