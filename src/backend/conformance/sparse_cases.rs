//! The cases of pooling, indexers and sparse attention.
//!
//! An indexer reads columns of `%x` as they are, so that no rounding changes a pick. Tokens recur,
//! and so do their keys, which makes ties.

use super::cases::{CaseSpec, case};
use super::{LONG, SHORT};

const WIDTH: usize = 200;

/// Returns the text for `%NAME`, which is some columns of `%x`.
fn columns(name: &str, start: usize, width: usize) -> String {
    format!("%{name} = slice(%x, start={start}, width={width})\n")
}

/// Returns the text for the cache `%NAME`, which holds some columns of `%x`.
fn cached(name: &str, start: usize, [heads, dim]: [usize; 2], options: &str) -> String {
    columns(&format!("{name}_rows"), start, heads * dim)
        + &format!(
            "%{name}_old = cache(heads={heads}, dim={dim}{options})
            %{name} = write(%{name}_rows, to=%{name}_old)\n"
        )
}

/// Returns the text for `%picks`, by `heads` heads of 12.
fn indexer(heads: usize, stride: usize, options: &str) -> String {
    [
        columns("iq", 3, 12 * heads),
        columns("iw", 90, heads),
        cached("ik", 120, [1, 12], &format!(", stride={stride}")),
        format!("%picks = indexer(%iq, %ik, {options})\n"),
    ]
    .concat()
}

pub fn all() -> Vec<CaseSpec> {
    // Two KV heads, each with three query heads.
    let grouped = |picks: String, set: &str| {
        [
            picks,
            columns("q", 0, 120),
            cached("k", 130, [2, 20], ""),
            cached("v", 170, [2, 13], ""),
        ]
        .concat()
            + &format!(
                "%y = sparse_attention(%q, [(%k, %v, picks=%picks, {set})], value_dim=13, scale=0.7)"
            )
    };
    let latent = indexer(6, 1, "weights=%iw, scoring=lightning, top=150")
        + &cached("kv", 190, [1, 10], "")
        + &columns("q", 0, 190)
        + "%y = sparse_attention(%q, [(%kv, %kv, picks=%picks)], value_dim=7, scale=0.9)";
    let summaries = |picks: String, [block, stride]: [usize; 2], set: &str| {
        picks
            + &columns("q", 0, 160)
            + &cached("recent", 160, [1, 40], ", window=sliding(70)")
            + &cached("far", 100, [1, 40], &format!(", stride={stride}"))
            + &format!(
                r#"@sinks = param("sinks", width=4)
                %y = sparse_attention(%q, [(%recent, %recent), (%far, %far, block={block}{set})],
                    value_dim=40, scale=0.5, sinks=@sinks)"#
            )
    };
    let pools = columns("a", 0, 42)
        + &columns("g", 50, 42)
        + r#"@places = param("places", width=126)
        %s0 = slot(width=126)
        %t0 = slot(width=126)
        %gates = map(mul(%g, 4.0))
        %weighted, %s1 = pool(%a, gates=%gates, bias=@places, block=3, overlaps=true, slot=%s0)
        %mean, %t1 = pool(%a, block=5, slot=%t0)
        %angles = angles([1.0, 0.3, 0.0], lag=4)
        %rotated = rope(%mean, by=(%angles, head=14, pairs=adjacent))
        %y = concat(%weighted, %rotated)"#;
    let blocks = indexer(2, 1, "scoring=block_max, block=6, top=4, local=2");
    let pooled = |top| indexer(5, 4, &format!("scoring=lightning, block=4, top={top}"));
    [
        ("pools", SHORT, pools),
        ("picked-keys", LONG, latent),
        (
            "picked-blocks",
            LONG,
            grouped(blocks, "block=6, whole_blocks=true"),
        ),
        (
            "picked-blocks-and-tail",
            SHORT,
            grouped(pooled(3), "block=4, whole_blocks=true, tail=true"),
        ),
        (
            "picked-summaries",
            LONG,
            summaries(pooled(9), [4, 4], ", picks=%picks"),
        ),
        (
            "all-summaries",
            LONG,
            summaries(String::new(), [128, 64], ""),
        ),
        ("no-keys-at-first", SHORT, grouped(pooled(2), "block=4")),
    ]
    .map(|(name, steps, body)| case(name, WIDTH, steps, &body))
    .into()
}
