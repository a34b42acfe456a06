// The entry point of every kernel. It numbers workgroups and threads from 0, and calls `run`.
//
// A grid too long for one dimension is folded into two, which may add a few workgroups at the end,
// so every kernel checks that its workgroup's index is in range.

struct Step {
    tokens: u32,
    outputs: u32,
    sequences: u32,
    // The most workgroups among which attention splits the pages of one sequence.
    splits: u32,
    // The index of the first workgroup. It is 0 unless a dispatch that is too long for one
    // submission runs in slices.
    first_group: u32,
    // How many of each output's highest values are wanted, or 0 for whole rows.
    top_k: u32,
    serial: u32,
}

@group(0) @binding(0) var<uniform> step: Step;

#if SUBGROUPS
// Only cooperative matrices may depend on this. Everything else counts on the narrowest subgroup
// that the device may run, SHUFFLE_WIDTH, which as a constant leaves every barrier in control flow
// that a compiler can prove uniform.
var<private> subgroup_index: u32;

// Returns whether this subgroup is among the first `count`. That is a constant if there can be no
// more, which spares the matrices a branch.
fn is_among(count: u32) -> bool {
    return THREADS / SHUFFLE_WIDTH <= count || subgroup_index < count;
}
#endif

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
#if SUBGROUPS
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
#else
    @builtin(local_invocation_index) thread: u32,
#endif
) {
#if SUBGROUPS
    // WGSL does not promise that a subgroup has consecutive local invocation indices, so the
    // threads are numbered by subgroup instead. That still assumes that a driver fills subgroups
    // from lane 0, and on DirectX 12 that it does so in order. The first-run check tests both.
    let thread = subgroup * size + lane;
    subgroup_index = subgroup;
#endif
    run(step.first_group + id.y * grid.x + id.x, thread);
}

fn div_ceil(n: u32, divisor: u32) -> u32 {
    return (n + divisor - 1u) / divisor;
}

// Returns `iterations` in a form that the compiler cannot evaluate, so that it does not unroll a
// loop, nor spend seconds trying, as FXC does. The value is unchanged, since a step has a token.
fn opaque(iterations: u32) -> u32 {
    return select(iterations * min(step.tokens, 1u), 1u, iterations == 1u);
}
