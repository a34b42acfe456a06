//! Graphs in the shape of whole models.

use std::fmt::Write;

use kiln_backend::conformance::CaseSpec;

use crate::check::case;

/// Llama's layers in a mix of formats, with tied embeddings.
pub fn dense(layers: usize, steps: &'static [[usize; 2]]) -> CaseSpec {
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

pub fn attention(heads: usize, kv_heads: usize, dim: usize) -> String {
    let body = format!(
        "%k = slice(%x, start=0, width={})
        %k0 = cache(heads={kv_heads}, dim={dim})
        %k1 = write(%k, to=%k0)
        %y = attention(%x, %k1, %k1, value_dim={dim}, scale=0.1)",
        kv_heads * dim
    );
    case("attention", heads * dim, &[], &body).text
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
