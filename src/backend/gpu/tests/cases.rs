//! Graphs for the paths that only this backend has.

use std::fmt::Write;

use crate::backend::tests::{self, Case};

/// One step for each variant of a kernel.
const VARIANTS: &[[usize; 2]] = &[[1, 0], [3, 2], [9, 9]];

/// `body` computes `%y` from `%x`.
fn case(name: &str, width: usize, steps: &'static [[usize; 2]], body: &str) -> Case {
    let text = format!(
        r#"%tokens = input(tokens)
        @table = weight("table", "f32", rows=101, cols={width})
        %x = gather(@table, %tokens)
        {body}
        %outputs = input(outputs)
        %result = select(%y, %outputs)"#
    );
    let name = name.into();
    Case { name, text, steps }
}

/// Those of every backend, then this one's.
pub fn all() -> Vec<Case> {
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
    // More chunks than a team has threads.
    let widest = r#"%k0 = cache(heads=1, dim=576)
        %k1 = write(%x, to=%k0)
        %y = attention(%x, %k1, %k1, value_dim=520, scale=0.01)"#;
    // Columns that take a team of threads.
    let tall_state = r#"%decay = slice(%x, start=0, width=2)
        %beta = slice(%x, start=2, width=2)
        %s0 = slot(width=1280)
        %y, %s1 = delta_rule(%x, decay=%decay, beta=%beta, slot=%s0,
            shape=(heads=2, key_heads=1, key_dim=128, value_dim=5), eps=1e-6)"#;
    let mut all = tests::cases();
    all.extend([
        case("crowded", 32, VARIANTS, crowded),
        case("partial-rotation", 40, VARIANTS, partial),
        case("widest-heads", 576, VARIANTS, widest),
        case("tall-state", 266, VARIANTS, tall_state),
    ]);
    all
}

/// Each with a binding limit that its steps fit, and its weights or its caches do not.
pub fn oversized() -> Vec<(Case, u64)> {
    // The table is in three shards, for the gather and for the product.
    let tied = r#"%y = matmul(%x, by=[([@table])])"#;
    // Shards of several experts, and then of a part of one.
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
    // Eight pages, four to a shard.
    let pages = r#"%angles = angles([1.0, 0.1])
        @sinks = param("sinks", width=2)
        %k = rope(%x, by=(%angles, head=8, pairs=halves))
        %v = norm(%x, by=(rms, eps=1e-5))
        %k0 = cache(heads=2, dim=8)
        %v0 = cache(heads=2, dim=8)
        %k1 = write(%k, to=%k0)
        %v1 = write(%v, to=%v0)
        %y = attention(%x, %k1, %v1, value_dim=8, scale=1.0, sinks=@sinks)"#;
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
        (case("pages", 16, long, pages), 8 << 10),
    ]
}

/// Llama's layers in a mix of formats, with tied embeddings.
pub fn dense(layers: usize, steps: &'static [[usize; 2]]) -> Case {
    let mut body = "%angles = angles([1.0, 0.5, 0.1, 0.01])\n%x0 = map(mul(%x, 2.0))\n".to_owned();
    for (i, next) in (0..layers).zip(1..) {
        let weights = [
            ("q", 32),
            ("k", 16),
            ("v", 16),
            ("o", 32),
            ("g", 32),
            ("u", 32),
            ("d", 32),
        ];
        for (name, rows) in weights {
            let format = if name == "v" { "q8_0" } else { "q4_0" };
            let tensor = format!(r#""small.{name}{i}", "{format}""#);
            writeln!(body, "@{name}{i} = weight({tensor}, rows={rows}, cols=32)").unwrap();
        }
        body += &format!(
            r#"@gain{i} = param("positive.gain{i}", width=32)
            %n{i} = norm(%x{i}, by=(rms, eps=1e-5, gain=@gain{i}))
            %q{i} = matmul(%n{i}, by=[([@q{i}])])
            %k{i} = matmul(%n{i}, by=[([@k{i}])])
            %v{i} = matmul(%n{i}, by=[([@v{i}])])
            %qr{i} = rope(%q{i}, by=(%angles, head=8, pairs=halves))
            %kr{i} = rope(%k{i}, by=(%angles, head=8, pairs=halves))
            %kc{i} = cache(heads=2, dim=8)
            %vc{i} = cache(heads=2, dim=8)
            %kw{i} = write(%kr{i}, to=%kc{i})
            %vw{i} = write(%v{i}, to=%vc{i})
            %a{i} = attention(%qr{i}, %kw{i}, %vw{i}, value_dim=8, scale=0.3)
            %o{i} = matmul(%a{i}, by=[([@o{i}])])
            %r{i} = map(add(%x{i}, %o{i}))
            %m{i} = norm(%r{i}, by=(rms, eps=1e-5, gain=@gain{i}))
            %g{i} = matmul(%m{i}, by=[([@g{i}])])
            %u{i} = matmul(%m{i}, by=[([@u{i}])])
            %h{i} = map(mul(silu(%g{i}), %u{i}))
            %d{i} = matmul(%h{i}, by=[([@d{i}])])
            %x{next} = map(add(%r{i}, %d{i}))
            "#
        );
    }
    body += &format!("%y = matmul(%x{layers}, by=[([@table])])");
    case("dense", 32, steps, &body)
}

/// The largest tensors of DeepSeek V3 at their real sizes: latent attention, and 256 experts.
pub fn giant(layers: usize) -> String {
    let mut text = r#"%tokens = input(tokens)
        @table = weight("table", "q4_k", rows=129280, cols=7168)
        %x0 = gather(@table, %tokens)
        "#
    .to_owned();
    for (i, next) in (0..layers).zip(1..) {
        text += &format!(
            r#"@gain{i} = param("gain{i}", width=7168)
            @qa{i} = weight("qa{i}", "q4_k", rows=1536, cols=7168)
            @qb{i} = weight("qb{i}", "q4_k", rows=16384, cols=1536)
            @kv{i} = weight("kv{i}", "q4_k", rows=576, cols=7168)
            @kb{i} = weight("kb{i}", "q8_0", stack=128, rows=576, cols=128)
            @vb{i} = weight("vb{i}", "q4_k", stack=128, rows=128, cols=512)
            @o{i} = weight("o{i}", "q4_k", rows=7168, cols=16384)
            @router{i} = weight("router{i}", "f32", rows=256, cols=7168)
            @g{i} = weight("g{i}", "q4_k", stack=256, rows=2048, cols=7168)
            @u{i} = weight("u{i}", "q4_k", stack=256, rows=2048, cols=7168)
            @d{i} = weight("d{i}", "q6_k", stack=256, rows=7168, cols=2048)
            %n{i} = norm(%x{i}, by=(rms, eps=1e-6, gain=@gain{i}))
            %qa{i} = matmul(%n{i}, by=[([@qa{i}])])
            %qb{i} = matmul(%qa{i}, by=[([@qb{i}])])
            %q{i} = matmul(%qb{i}, stack=heads(), by=[([@kb{i}])])
            %kv{i} = matmul(%n{i}, by=[([@kv{i}])])
            %c{i} = cache(heads=1, dim=576)
            %w{i} = write(%kv{i}, to=%c{i})
            %a{i} = attention(%q{i}, %w{i}, %w{i}, value_dim=512, scale=0.1)
            %v{i} = matmul(%a{i}, stack=heads(), by=[([@vb{i}])])
            %o{i} = matmul(%v{i}, by=[([@o{i}])])
            %r{i} = map(add(%x{i}, %o{i}))
            %m{i} = norm(%r{i}, by=(rms, eps=1e-6, gain=@gain{i}))
            %l{i} = matmul(%m{i}, by=[([@router{i}])])
            %e{i}, %p{i} = route(%l{i}, top=8, gating=sigmoid, groups=(count=8, top=4, best=2))
            %g{i} = matmul(%m{i}, stack=experts(%e{i}), by=[([@g{i}])])
            %u{i} = matmul(%m{i}, stack=experts(%e{i}), by=[([@u{i}])])
            %h{i} = map(mul(silu(%g{i}), %u{i}))
            %d{i} = matmul(%h{i}, stack=experts(%e{i}), by=[([@d{i}])])
            %t{i} = map(mul(%d{i}, %p{i}))
            %s{i} = sum(%t{i}, rows=8)
            %x{next} = map(add(%r{i}, %s{i}))
            "#
        );
    }
    text + &format!(
        "%outputs = input(outputs)
        %last = select(%x{layers}, %outputs)
        %logits = matmul(%last, by=[([@table])])"
    )
}
