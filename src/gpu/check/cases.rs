//! Graphs for the paths that only this backend has.

pub use kiln_backend::conformance::case;
use kiln_backend::conformance::{self, CaseSpec};
use kiln_backend::{CacheType, CacheTypes};

/// One step for each variant of a kernel.
const VARIANTS: &[[usize; 2]] = &[[1, 0], [3, 2], [9, 9]];

/// A split-K case: few tiles of many blocks, for three pieces with different runs and epilogues.
const SPLIT_BLOCKS: &str = r#"%angles = angles([1.0, 0.3])
    @a = weight("small.a", "q8_0", rows=72, cols=544)
    @b = weight("small.b", "q5_1", rows=20, cols=544)
    @bias = param("bias", width=20)
    %a = matmul(%x, by=[([@a])])
    %b = matmul(%x, by=[([@b])])
    %ar = rope(%a, by=(%angles, head=8, pairs=halves))
    %bb = map(add(%b, @bias))
    %y = concat(%ar, %bb)"#;

/// Returns the conformance cases of every backend, and then this backend's own.
pub fn all() -> Vec<CaseSpec> {
    // Two weights and four operands are more than eight bindings.
    let crowded = r#"@gate = weight("small.gate", "iq4_nl", rows=32, cols=32)
        @up = weight("small.up", "mxfp4", rows=32, cols=32)
        @gain = param("gain", width=32)
        %a = slice(%x, start=0, width=16)
        %b = slice(%x, start=3, width=8)
        %c = slice(%x, start=9, width=1)
        %n = norm(%x, by=(rms, eps=1e-5, gain=@gain))
        %y = matmul(%n, by=[
            ([@gate, @up], then=(map=add(mul($0, $1), add(mul(%a, %b), sub(%c, %x)))))])"#;
    // Part of each head is rotated: for queries after a product, and for keys after a norm.
    let partial = r#"%angles = angles([1.0, 0.3, 0.1, 0.03])
        @q = weight("small.q", "f16", rows=40, cols=40)
        @gain = param("gain", width=20)
        %q = matmul(%x, by=[([@q])])
        %qr = rope(%q, by=(%angles, head=20, pairs=halves))
        %k = norm(%x, by=(rms, eps=1e-5, group=20, gain=@gain))
        %kr = rope(%k, by=(%angles, head=20, pairs=halves))
        %k0 = cache(heads=2, dim=20)
        %k1 = write(%kr, to=%k0)
        %y = attention(%qr, %k1, %k1, value_dim=20, scale=0.3)"#;
    // This head has more chunks than a reduction group has threads.
    let widest = r#"%k0 = cache(heads=1, dim=576)
        %k1 = write(%x, to=%k0)
        %y = attention(%x, %k1, %k1, value_dim=520, scale=0.01)"#;
    // Each column of this state takes a reduction group of several threads.
    let tall_state = r#"%decay = slice(%x, start=0, width=2)
        %beta = slice(%x, start=2, width=2)
        %s0 = slot(width=1280)
        %y, %s1 = delta_rule(%x, decay=%decay, beta=%beta, slot=%s0,
            shape=(heads=2, key_heads=1, key_dim=128, value_dim=5), eps=1e-6)"#;
    // The router is split along K, with a norm and a bias. The GEMVs of the experts round their
    // results for the next, and the second also adds them up.
    let mixture = r#"@gain = param("positive.gain", width=1056)
        @router = weight("small.router", "f32", rows=5, cols=1056)
        @bias = param("bias", width=5)
        @up = weight("small.up", "q8_0", stack=5, rows=32, cols=1056)
        @down = weight("small.down", "q4_0", stack=5, rows=96, cols=32)
        @next_gain = param("next_gain", width=96)
        @next = weight("small.next", "q5_1", rows=20, cols=96)
        %residual = slice(%x, start=0, width=96)
        %logits = matmul(%x, norm=(rms, eps=1e-5, gain=@gain), by=[([@router], then=(map=add($0, @bias)))])
        %experts, %weights = route(%logits, top=3, gating=softmax)
        %h = matmul(%x, stack=experts(%experts), by=[([@up], then=(map=tanh(mul($0, 0.1))))])
        %each = matmul(%h, stack=experts(%experts), by=[([@down], then=(map=mul($0, %weights)))])
        %sum = sum(%each, rows=3, then=(map=add(%residual, $0)))
        %y = matmul(%sum, norm=(rms, eps=1e-5, gain=@next_gain), by=[([@next])])"#;
    // The merge of attention, and a norm, round their results for the GEMVs after them.
    let projected = r#"@o = weight("small.o", "q4_1", rows=96, cols=96)
        @gain = param("gain", width=96)
        @next = weight("small.next", "q4_1", rows=24, cols=96)
        %k = slice(%x, start=0, width=48)
        %k0 = cache(heads=1, dim=48)
        %k1 = write(%k, to=%k0)
        %a = attention(%x, %k1, %k1, value_dim=48, scale=0.3)
        %o = matmul(%a, by=[([@o])])
        %r = norm(%o, by=(rms, eps=1e-5), then=(map=add($0, %x)))
        %y = matmul(%r, norm=(rms, eps=1e-5, gain=@gain), by=[([@next])])"#;
    let mut all = conformance::cases();
    all.extend([
        case("linked-mixture", 1056, &[[1, 0], [3, 2], [9, 9]], mixture),
        case(
            "projected",
            96,
            &[[1, 0], [3, 2], [130, 0], [12, 0], [1, 1]],
            projected,
        ),
        case("split-blocks", 544, VARIANTS, SPLIT_BLOCKS),
        case("crowded", 32, VARIANTS, crowded),
        case("partial-rotation", 40, VARIANTS, partial),
        case("widest-heads", 576, VARIANTS, widest),
        case("tall-state", 266, VARIANTS, tall_state),
    ]);
    all
}

/// Returns cases that need sharding, each with a binding limit that its activations fit, and its
/// weights or its KV caches do not.
#[cfg(test)]
pub fn oversized() -> Vec<(CaseSpec, u64)> {
    // The table is in three shards, for the gather and for the product.
    let tied = r#"%y = matmul(%x, by=[([@table])])"#;
    // The first two weights have shards of several experts, and the third has shards of a part of
    // one.
    let experts = r#"@gate = weight("small.gate", "q8_0", stack=3, rows=32, cols=128)
        @up = weight("small.up", "f16", stack=3, rows=32, cols=128)
        @tall = weight("small.tall", "f32", stack=3, rows=40, cols=128)
        %logits = slice(%x, start=1, width=3)
        %experts, %weights = route(%logits, top=2, gating=softmax)
        %a = matmul(%x, stack=experts(%experts), by=[([@gate, @up], then=(map=mul($0, $1)))])
        %b = matmul(%x, stack=experts(%experts), by=[([@tall])])
        %both = concat(%a, %b)
        %y = sum(%both, rows=2)"#;
    let heads = r#"@w = weight("small.w", "f32", stack=3, rows=20, cols=30)
        %y = matmul(%x, stack=heads(), by=[([@w])])"#;
    // The KV cache has eight pages, at most five to a shard.
    let pages = r#"%angles = angles([1.0, 0.1])
        @sinks = param("sinks", width=2)
        %k = rope(%x, by=(%angles, head=8, pairs=halves))
        %v = norm(%x, by=(rms, eps=1e-5))
        %k0 = cache(heads=2, dim=8)
        %v0 = cache(heads=2, dim=8)
        %k1 = write(%k, to=%k0)
        %v1 = write(%v, to=%v0)
        %y = attention(%x, %k1, %v1, value_dim=8, scale=1.0, sinks=@sinks)"#;
    // The same pages, for an indexer and for the attention to its picks.
    let picked = r#"%i0 = cache(heads=1, dim=16)
        %k0 = cache(heads=2, dim=8)
        %i1 = write(%x, to=%i0)
        %k1 = write(%x, to=%k0)
        %q = concat(%x, %x)
        %picks = indexer(%x, %i1, scoring=block_max, block=24, top=3)
        %y = sparse_attention(%q, [(%k1, %k1, block=24, picks=%picks, whole_blocks=true)],
            value_dim=4, scale=1.0)"#;
    let long = &[
        [40, 9],
        [40, 9],
        [40, 9],
        [40, 9],
        [40, 9],
        [1, 1],
        [0, 1],
        [1, 0],
    ];
    vec![
        (case("tied", 64, VARIANTS, tied), 12 << 10),
        (case("experts", 128, VARIANTS, experts), 16 << 10),
        (case("heads", 90, VARIANTS, heads), 8 << 10),
        (case("pages", 16, long, pages), 10 << 10),
        (case("picked-pages", 16, long, picked), 10 << 10),
    ]
}

/// Whether a case has weights that can be rounded to f16.
fn multiplies(case: &CaseSpec) -> bool {
    let fits_f16 =
        |line: &str| line.contains("weight(") && !line.contains("f32") && !line.contains("bf16");
    case.text.lines().any(fits_f16)
}

/// Returns the cases that a tier other than subgroups affects.
pub fn products() -> Vec<CaseSpec> {
    // Numbers past the range of f16 meet weights, and the product is scaled back.
    let huge = r#"@w = weight("w", "q8_0", rows=24, cols=64)
        %huge = map(mul(%x, 1048576.0))
        %product = matmul(%huge, by=[([@w])])
        %y = map(div(%product, 1048576.0))"#;
    let mut all = all();
    all.retain(multiplies);
    all.extend([case("huge-activations", 64, VARIANTS, huge), tiles()]);
    all
}

/// Returns the cases of attention that have no matmul for a tier to affect.
pub fn attention() -> Vec<CaseSpec> {
    // Scores grow with the position, by several times what an f16 weight holds in every page, and
    // the sinks are higher than the first of them.
    let rising = r#"@sinks = param("sinks", width=2)
        %at = input(float_positions)
        %own = slice(%x, start=0, width=80)
        %q = map(add(mul(%x, 0.125), 0.25))
        %k = map(add(mul(%own, 0.5), mul(floor(div(%at, 8.0)), 0.125)))
        %k0 = cache(heads=1, dim=80)
        %v0 = cache(heads=1, dim=80)
        %k1 = write(%k, to=%k0)
        %v1 = write(%own, to=%v0)
        %y = attention(%q, %k1, %v1, value_dim=80, scale=0.5, sinks=@sinks)"#;
    let mut all = all();
    all.retain(|case| case.text.contains("cache(") && !multiplies(case));
    // The last step has too many tokens to be split, so a workgroup walks several pages.
    all.push(case("rising-scores", 160, &[[20, 3], [600, 0]], rising));
    all
}

/// Returns a case whose blocks of values have scales that are subnormal as f16.
pub fn faint_values() -> CaseSpec {
    // The scale is exactly 2⁻¹⁸.
    let body = "%faint = map(mul(%x, 0.000484466552734375))
        %k0 = cache(heads=1, dim=64)
        %v0 = cache(heads=1, dim=64)
        %k1 = write(%x, to=%k0)
        %v1 = write(%faint, to=%v0)
        %a = attention(%x, %k1, %v1, value_dim=64, scale=0.1)
        %y = map(mul(%a, 2048.0))";
    case("faint-values", 64, VARIANTS, body)
}

/// Returns cases that between them cover every kernel with more than one schedule.
pub fn schedules() -> Vec<CaseSpec> {
    // The gate and up weights have an odd number of strips, and enough blocks for the largest
    // workgroup and for split-K.
    let product = r#"@gate = weight("gate", "q4_k", rows=40, cols=2048)
        @up = weight("up", "q6_k", rows=40, cols=2048)
        %y = matmul(%x, by=[([@gate, @up], then=(map=sub($0, $1)))])"#;
    // A head ends within its second panel.
    let attention = r#"%k0 = cache(heads=1, dim=72)
        %k1 = write(%x, to=%k0)
        %y = attention(%x, %k1, %k1, value_dim=68, scale=0.1)"#;
    let steps = &[[1, 0], [3, 2], [7, 6], [40, 37]];
    vec![
        case("product-schedules", 2048, steps, product),
        case("attention-schedules", 72, steps, attention),
    ]
}

/// Covers the default GEMM tiles with ragged edges: the wide tile with split-K, and the short tile
/// of MoE experts.
pub fn tiles() -> CaseSpec {
    let body = r#"@gate = weight("small.gate", "q8_0", rows=96, cols=512)
        @up = weight("small.up", "q8_0", rows=96, cols=512)
        @down = weight("small.down", "f16", stack=2, rows=83, cols=96)
        %h = matmul(%x, by=[([@gate, @up], then=(map=sub($0, $1)))])
        %logits = slice(%x, start=1, width=2)
        %experts, %weights = route(%logits, top=1, gating=sigmoid)
        %y = matmul(%h, stack=experts(%experts), by=[([@down])])"#;
    case("tiles", 512, &[[40, 37]], body)
}

pub fn timed_product(scale: usize) -> CaseSpec {
    let (rows, cols) = (256 * scale, 480 * scale);
    let body = format!(
        r#"@w = weight("w", "f16", rows={rows}, cols={cols})
        %y = matmul(%x, by=[([@w])])"#
    );
    let steps = if scale == 1 { &[[128, 0]] } else { &[[512, 0]] };
    case("timed-product", cols, steps, &body)
}

/// Returns the cases for top-k: rows narrower than a workgroup, wide rows, and wide rows that are
/// nearly all ties.
pub fn scores() -> Vec<CaseSpec> {
    let steps = &[[1, 0], [2, 1], [1, 1], [0, 1]];
    let wide = r#"@w = weight("w", "f32", rows=9001, cols=8)
        %y = matmul(%x, by=[([@w])])"#;
    vec![
        case("best-of-few", 37, steps, "%y = map(mul(%x, 2.0))"),
        case("best-of-many", 8, steps, wide),
        case(
            "best-of-ties",
            9001,
            steps,
            "%y = map(floor(mul(%x, 1.01)))",
        ),
    ]
}

/// Returns a case whose keys and values the cache types hold exactly, so that the interpreter's f16
/// cache gives the same result.
pub fn quantized_cache(types: CacheTypes) -> CaseSpec {
    // Each block of `%x` holds multiples of 1/127, and includes a ±1. Each block of `%eighths`
    // ranges from -1, which it includes, to 7/8.
    let [keys, values] = [types.keys, types.values].map(|ty| match ty {
        CacheType::Q4_0 => "%eighths",
        CacheType::F16 | CacheType::Q8_0 => "%x",
    });
    let body = format!(
        "%eighths = map(div(min(floor(sub(8.01, mul(mul(%x, %x), 16.0))), 7.0), 8.0))
        %k0 = cache(heads=2, dim=96)
        %v0 = cache(heads=2, dim=96)
        %k1 = write({keys}, to=%k0)
        %v1 = write({values}, to=%v0)
        %y = attention(%x, %k1, %v1, value_dim=96, scale=0.05)"
    );
    let name = format!("cache-{}-{}", types.keys.name(), types.values.name());
    case(&name, 192, &[[70, 3], [1, 1], [61, 0], [1, 0]], &body)
}
