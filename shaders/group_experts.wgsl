// Sorts the rows of an MoE layer by expert, and cuts them into jobs for a grouped GEMM. One
// workgroup does a counting sort, and writes:
//
//   the number of jobs
//   the rows, expert by expert
//   for each job: its expert, where its rows start in that list, and how many (up to TILE_TOKENS)
//
// The order of experts, and of an expert's rows, is left to the atomics. No result depends on it.

// For each expert, first its number of rows, and later the index at which its next row goes.
var<workgroup> cursors: array<atomic<u32>, EXPERTS>;
var<workgroup> rows_taken: atomic<u32>;
var<workgroup> jobs_taken: atomic<u32>;

fn run(group: u32, thread: u32) {
    for (var id = thread; id < EXPERTS; id += THREADS) {
        atomicStore(&cursors[id], 0u);
    }
    if thread == 0u {
        atomicStore(&rows_taken, 0u);
        atomicStore(&jobs_taken, 0u);
    }
    workgroupBarrier();

    for (var row = thread; row < row_count(); row += THREADS) {
        atomicAdd(&cursors[expert(row)], 1u);
    }
    workgroupBarrier();

    for (var id = thread; id < EXPERTS; id += THREADS) {
        let count = atomicLoad(&cursors[id]);
        let first = atomicAdd(&rows_taken, count);
        atomicStore(&cursors[id], first);
        for (var done = 0u; done < count; done += TILE_TOKENS) {
            let at = 1u + row_count() + 3u * atomicAdd(&jobs_taken, 1u);
            store(at, id);
            store(at + 1u, first + done);
            store(at + 2u, min(count - done, TILE_TOKENS));
        }
    }
    workgroupBarrier();

    for (var row = thread; row < row_count(); row += THREADS) {
        store(1u + atomicAdd(&cursors[expert(row)], 1u), row);
    }
    if thread == 0u {
        store(0u, atomicLoad(&jobs_taken));
    }
}
