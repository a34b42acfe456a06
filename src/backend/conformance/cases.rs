//! A small graph for each kernel, at sizes that fit no tile. Each computes `%y` from `%x`.

use kiln_formats::quant::Format;

use super::{AROUND_SPANS, LONG, SHORT, VOCABULARY};

#[derive(Clone)]
pub struct CaseSpec {
    pub name: String,
    pub text: String,
    pub steps: &'static [[usize; 2]],
}

pub fn case(name: &str, width: usize, steps: &'static [[usize; 2]], body: &str) -> CaseSpec {
    let text = format!(
        r#"%tokens = input(tokens)
        @table = weight("table", "f32", rows={VOCABULARY}, cols={width})
        %x = gather(@table, %tokens)
        {body}
        %outputs = input(outputs)
        %result = select(%y, %outputs)"#
    );
    let name = name.into();
    CaseSpec { name, text, steps }
}

/// Returns the text for `%NAME = x · weight`, with a weight of its own.
fn linear(name: &str, x: &str, format: &str, rows: usize, cols: usize) -> String {
    format!(
        r#"@{name} = weight("small.{name}", "{format}", rows={rows}, cols={cols})
        %{name} = matmul(%{x}, by=[([@{name}])])
        "#
    )
}

fn angles(pairs: usize) -> String {
    let frequencies: Vec<_> = (0..pairs).map(|i| 0.7f32.powi(i as i32)).collect();
    format!(
        r#"@divisors = param("positive.divisors", width={pairs})
        %angles = angles({frequencies:?}, magnitude=1.1, divisors=@divisors)
        "#
    )
}

pub fn all() -> Vec<CaseSpec> {
    let groups = [
        formats(),
        rows(),
        inputs(),
        matmuls(),
        attention(),
        experts(),
        recurrences(),
        streams(),
        super::sparse_cases::all(),
    ];
    groups.into_iter().flatten().collect()
}

fn formats() -> Vec<CaseSpec> {
    let one = |format: &Format| {
        let (name, cols) = (
            format.name,
            if format.block_len == 1 {
                77
            } else {
                3 * format.block_len
            },
        );
        let body = format!(
            r#"@w = weight("w", "{name}", rows=45, cols={cols})
            %rows = gather(@w, %tokens)
            %product = matmul(%x, by=[([@w])])
            %y = concat(%product, %rows)"#
        );
        case(name, cols, SHORT, &body)
    };
    let others = ["i16", "f8_e4m3"].into_iter().filter_map(Format::from_name);
    Format::all().chain(others).map(one).collect()
}

/// Covers float inputs, both in place of tokens and fed straight into a matmul and a norm, and
/// M-RoPE.
fn inputs() -> Vec<CaseSpec> {
    let body = linear("product", "given", "f32", 21, 36);
    let body = format!(
        r#"%given = floats("embeddings", width=36)
        %is_token = input(is_token)
        %at = input(float_positions)
        %mixed = map(add(mul(%x, %is_token), add(%given, mul(%at, 0.1))))
        %angles = angles([1.0, 0.5, 0.3, 0.1], axes=[0, 1, 2, 1])
        %turned = rope(%mixed, by=(%angles, head=12, pairs=halves))
        {body}%normed = norm(%given, by=(rms, eps=0.1))
        %both = concat(%product, %normed)
        %y = concat(%turned, %both)"#
    );
    // The indices reach before the first vector, across all the tokens, and past the last.
    let unfold = r#"%numbers = slice(%x, start=0, width=12)
        %indices = map(floor(add(mul(%numbers, 400.0), 300.0)))
        %patches = unfold(%x, %indices, channels=3, taps=4, interleaved=true)
        %runs = unfold(%x, %indices, channels=3, taps=4)
        %both = concat(%patches, %runs)
        "#
    .to_owned()
        + &linear("product", "both", "f32", 21, 24)
        + "%y = sum(%product, rows=3)";
    vec![
        case("inputs", 36, SHORT, &body),
        case("unfold", 36, &[[45, 0]], &unfold),
    ]
}

/// A graph whose second output is ready before the attention, and whose last matmul only the first
/// output needs.
pub fn two_outputs() -> CaseSpec {
    let text = format!(
        r#"%tokens = input(tokens)
        %outputs = input(outputs)
        @table = weight("table", "f32", rows={VOCABULARY}, cols=32)
        %x = gather(@table, %tokens)
        %early = select(%x, %outputs)
        %cache = cache(heads=1, dim=32)
        %keys = write(%x, to=%cache)
        %y = attention(%x, %keys, %keys, value_dim=32, scale=0.2)
        %last = select(%y, %outputs)
        %logits = matmul(%last, by=[([@table])])
        return(logits=%logits, early=%early)"#
    );
    let (name, steps) = ("two-outputs".into(), SHORT);
    CaseSpec { name, text, steps }
}

fn rows() -> Vec<CaseSpec> {
    let functions = r#"@bias = param("bias", start=3, width=35)
        @heads = param("positive.heads", width=5)
        %at = input(float_positions)
        %wide = map(mul(%x, 30.0))
        %a = map(add(add(tanh(%wide), sigmoid(%wide)), mul(add(silu(%wide), softplus(%wide)), 0.1)))
        %b = map(mul(sub(gelu(%wide), gelu_erf(mul(%wide, -0.2))), 0.1))
        %c = map(div(min(max(exp(%x), 0.5), 2.0), @heads))
        %d = map(add(@bias, log(add(floor(div(add(%at, 0.5), 4.0)), 1.0))))
        %ab = concat(%a, %b, heads=5)
        %cd = concat(%c, %d)
        %all = concat(%ab, %cd, heads=7)
        %y = slice(%all, start=1, width=137)"#;
    let norms = r#"@gain = param("gain", width=1110)
        @bias = param("bias", width=1110)
        @head = param("head", width=37)
        %shifted = map(add(%x, 3.0))
        %a = norm(%shifted, by=(layer, eps=1e-5, gain=@gain, bias=@bias))
        %b = norm(%a, by=(rms, eps=0.1, group=37, gain=@head))
        %c = norm(%b, by=(layer, eps=1e-5, group=111, gain=@gain))
        %d = norm(%c, by=(rms, eps=1e-6))
        %y = map(add(%d, %x))"#;
    let ropes = angles(5)
        + r#"%a = rope(%x, by=(%angles, head=14, pairs=adjacent))
        %b = rope(%a, by=(%angles, head=10, pairs=halves))
        %c = norm(%b, by=(rms, eps=1e-6, group=35))
        %y = rope(%c, by=(%angles, head=35, pairs=halves))"#;
    vec![
        case("functions", 35, SHORT, functions),
        case("norms", 1110, SHORT, norms),
        case("ropes", 70, SHORT, &ropes),
    ]
}

fn matmuls() -> Vec<CaseSpec> {
    let feed_forward = |name, kind, [gate, up, down]: [&str; 3], width, hidden| {
        let body = [
            format!(
                r#"@gain = param("gain", width={width})
                @shift = param("shift", width={width})
                @bias = param("bias", width={hidden})
                %n = norm(%x, by=({kind}, eps=1e-5, gain=@gain, bias=@shift))
                "#
            ),
            linear("gate", "n", gate, hidden, width),
            linear("up", "n", up, hidden, width),
            "%h = map(mul(mul(sigmoid(mul(%gate, 0.3)), 0.2), add(%up, @bias)))\n".into(),
            linear("down", "h", down, width, hidden),
            "%y = map(add(%x, %down))".into(),
        ];
        case(name, width, SHORT, &body.concat())
    };
    let views = r#"@a = weight("w", "q8_0", rows=21, cols=64, view=(start=0, len=7, period=10))
        @b = weight("w", "q8_0", rows=9, cols=64, view=(start=7, len=3, period=10))
        @c = weight("c", "f16", rows=1, cols=64)
        %a = matmul(%x, by=[([@a])])
        %b = matmul(%x, by=[([@b])])
        %c = matmul(%x, by=[([@c])])
        %ab = concat(%a, %b, heads=3)
        %y = map(mul(%ab, sigmoid(%c)))"#;
    let heads = r#"@w = weight("w", "q4_0", stack=3, rows=19, cols=32)
        @bias = param("bias", width=57)
        %p = matmul(%x, stack=heads(), by=[([@w])])
        %y = map(add(%p, @bias))"#;
    vec![
        feed_forward("float-ffn", "layer", ["f32", "f16", "bf16"], 50, 131),
        feed_forward("mixed-ffn", "rms", ["q4_k", "q6_k", "q5_0"], 256, 96),
        case("long-rows", 4128, SHORT, &linear("y", "x", "q4_0", 5, 4128)),
        case("many-rows", 32, SHORT, &linear("y", "x", "q8_0", 1301, 32)),
        case("views", 64, SHORT, views),
        case("heads", 96, SHORT, heads),
    ]
}

fn attention() -> Vec<CaseSpec> {
    let one_cache = "%c0 = cache(heads=2, dim=20)
        %c1 = write(%x, to=%c0)
        %first = attention(%x, %c1, %c1, value_dim=20, scale=0.2, bidirectional=true)
        %mixed = map(sub(%x, %first))
        %c2 = write(%mixed, to=%c1)
        %y = attention(%x, %c2, %c2, value_dim=20, scale=0.2, bidirectional=true)";
    let relative = r#"@buckets = param("buckets", width=128)
        %k = slice(%x, start=3, width=20)
        %c0 = cache(heads=2, dim=10)
        %c1 = write(%k, to=%c0)
        %y = attention(%x, %c1, %c1, value_dim=10, scale=0.3, bidirectional=true,
            relative_bias=@buckets)"#;
    // The sizes are the query heads, the KV heads, and the head sizes of keys and of values.
    let layer = |name, steps, sizes: [usize; 4], pairs: &str, window: &str, options: &str| {
        let [heads, kv_heads, dim, value_dim] = sizes;
        let body = [
            angles((dim / 2).min(16)),
            "%n = norm(%x, by=(rms, eps=1e-5))\n".into(),
            linear("q", "n", "f16", heads * dim, 40),
            linear("k", "n", "f32", kv_heads * dim, 40),
            linear("v", "n", "f16", kv_heads * value_dim, 40),
            format!(
                r#"@sinks = param("sinks", width={heads})
                @bias = param("bias", width={keys})
                %kb = map(add(%k, @bias))
                %qr = rope(%q, by=(%angles, head={dim}, pairs={pairs}))
                %kr = rope(%kb, by=(%angles, head={dim}, pairs={pairs}))
                %k0 = cache(heads={kv_heads}, dim={dim}, window={window})
                %v0 = cache(heads={kv_heads}, dim={value_dim}, window={window})
                %k1 = write(%kr, to=%k0)
                %v1 = write(%v, to=%v0)
                {spans}%y = attention(%qr, %k1, %v1, value_dim={value_dim}, scale=0.3{options})"#,
                keys = kv_heads * dim,
                spans = if options.contains("%spans") {
                    "%spans = input(spans) "
                } else {
                    ""
                }
            ),
        ];
        case(name, 40, steps, &body.concat())
    };
    // This case has two KV cache groups. The second uses one cache for both keys and values, as in
    // MLA.
    let latent = linear("q", "x", "f32", 11 * 40, 40)
        + r#"%a0 = cache(heads=2, dim=20, window=sliding(3))
        %a1 = write(%x, to=%a0)
        %near = attention(%x, %a1, %a1, value_dim=20, scale=1.0)
        %n = norm(%near, by=(rms, eps=1e-5))
        %b0 = cache(heads=1, dim=40)
        %b1 = write(%n, to=%b0)
        %y = attention(%q, %b1, %b1, value_dim=27, scale=0.5)"#;
    let whole = &[[71, 9]];
    vec![
        layer("grouped", LONG, [3, 1, 32, 32], "adjacent", "all()", ""),
        layer(
            "odd-heads",
            SHORT,
            [6, 2, 22, 13],
            "halves",
            "all()",
            ", soft_cap=2.0",
        ),
        layer("wide-heads", SHORT, [2, 2, 256, 144], "halves", "all()", ""),
        layer(
            "sliding",
            LONG,
            [2, 2, 16, 16],
            "halves",
            "sliding(70)",
            ", sinks=@sinks",
        ),
        layer(
            "chunked",
            LONG,
            [2, 1, 8, 8],
            "adjacent",
            "chunked(100)",
            "",
        ),
        layer(
            "encoder",
            whole,
            [3, 3, 16, 16],
            "halves",
            "all()",
            ", bidirectional=true",
        ),
        layer(
            "local-encoder",
            whole,
            [2, 1, 16, 16],
            "halves",
            "sliding(10)",
            ", bidirectional=true",
        ),
        layer(
            "picture-spans",
            AROUND_SPANS,
            [4, 2, 16, 16],
            "halves",
            "sliding(30)",
            ", spans=%spans",
        ),
        layer(
            "window-encoder",
            &[[150, 97]],
            [2, 2, 24, 24],
            "halves",
            "all()",
            ", bidirectional=true, spans=%spans",
        ),
        layer(
            "alibi",
            LONG,
            [6, 2, 16, 16],
            "halves",
            "all()",
            ", alibi=8.0",
        ),
        case("relative-bias", 40, &[[150, 9]], relative),
        case("one-cache-encoder", 40, whole, one_cache),
        case("latent", 40, SHORT, &latent),
    ]
}

fn experts() -> Vec<CaseSpec> {
    let moe = |name, format: &str, count: usize, top: usize, options: &str| {
        let body = "%n = norm(%x, by=(rms, eps=1e-5))\n".to_owned()
            + &linear("logits", "n", "f32", count, 64)
            + &format!(
                r#"@choice = param("small.choice", width={count})
                @gate = weight("small.both", "{format}", stack={count}, rows=32, cols=64, view=(start=0, len=32, period=64))
                @up = weight("small.both", "{format}", stack={count}, rows=32, cols=64, view=(start=32, len=32, period=64))
                @down = weight("small.down", "{format}", stack={count}, rows=37, cols=32)
                @biases = weight("biases", "f32", rows={count}, cols=32)
                %experts, %weights = route(%logits, top={top}, {options})
                %gate = matmul(%n, stack=experts(%experts), by=[([@gate])])
                %up = matmul(%n, stack=experts(%experts), by=[([@up])])
                %bias = gather(@biases, %experts)
                %h = map(mul(sigmoid(%gate), add(%up, %bias)))
                %down = matmul(%h, stack=experts(%experts), by=[([@down])])
                %weighted = map(mul(%down, %weights))
                %sum = sum(%weighted, rows={top})
                %y = map(mul(%sum, 2.5))"#
            );
        case(name, 64, SHORT, &body)
    };
    let grouped = "gating=sigmoid, bias=@choice, groups=(count=4, top=2, best=2), normalize=true";
    // Some of the table's numbers are out of range, and some tokens have an expert twice.
    let mut given = moe(
        "given-experts",
        "f16",
        9,
        3,
        "gating=sqrt_softplus, normalize=true, given=%given",
    );
    given.text = given.text.replace(
        "%experts, ",
        r#"@chosen = weight("chosen", "i32", rows=101, cols=3)
        %given = gather(@chosen, %tokens)
        %experts, "#,
    );
    vec![
        given,
        moe(
            "root-gating",
            "f16",
            6,
            2,
            "gating=sqrt_softplus, bias=@choice",
        ),
        moe("top-3-of-7", "q4_0", 7, 3, "gating=softmax, normalize=true"),
        moe("top-1-of-2", "f16", 2, 1, "gating=sigmoid"),
        moe("grouped-experts", "bf16", 12, 4, grouped),
        moe(
            "many-experts",
            "f16",
            300,
            2,
            "gating=softmax, groups=(count=3, top=1, best=1)",
        ),
    ]
}

fn recurrences() -> Vec<CaseSpec> {
    let conv = r#"@taps = param("taps", width=148)
        @bias = param("bias", width=37)
        %s0 = slot(width=111)
        %c, %s1 = conv(%x, taps=@taps, slot=%s0)
        %y = map(silu(add(%c, @bias)))"#;
    // Six heads of 9 by 21, over two key heads.
    let (shape, width) = ("heads=6, key_heads=2, key_dim=9, value_dim=21", 162);
    let gates = linear("g", "x", "f32", 6, width) + "%s0 = slot(width=1134)\n";
    let scan = format!(
        r#"{gates}@a = param("negative.a", width=6)
        @d = param("d", width=6)
        %dt = map(softplus(%g))
        %y, %s1 = ssm_scan(%x, dt=%dt, a=@a, d=@d, slot=%s0, shape=({shape}))"#
    );
    let delta = |cyclic: bool| {
        format!(
            "{gates}%decay = map(mul(softplus(%g), -0.2))
            %beta = map(sigmoid(%g))
            %y, %s1 = delta_rule(%x, decay=%decay, beta=%beta, slot=%s0,
                shape=({shape}, cyclic={cyclic}), eps=1e-6)"
        )
    };
    let by_channel =
        linear("f", "x", "f32", 54, width) + &delta(false).replace("softplus(%g)", "softplus(%f)");
    // 21 channels, each with a state of 9.
    let mamba1 = r#"%g = slice(%x, start=5, width=21)
        @a = param("negative.a", width=189)
        @d = param("d", width=21)
        %dt = map(softplus(mul(%g, 7.0)))
        %s0 = slot(width=189)
        %y, %s1 = ssm_scan(%x, dt=%dt, a=@a, d=@d, slot=%s0,
            shape=(heads=21, key_heads=1, key_dim=9, value_dim=1))"#;
    let dilated = conv
        .replace("width=111", "width=333")
        .replace("slot=%s0", "dilation=3, slot=%s0");
    // Rows that a step gives count as the token 9. The last product overflows.
    let ngrams = r#"@ngrams = weight("ngrams", "q8_0", rows=300, cols=32)
        %given = floats("embeddings", width=1)
        %is_token = input(is_token)
        %s0 = slot(width=2)
        %rows, %s1 = ngram_lookup(@ngrams, %tokens, %is_token, slot=%s0, hash=(
            multipliers=[16304757896083889, 4294967295, 18446744073709551557],
            offsets=[0, 53, 112, 173], sizes=[53, 59, 61, 127], boundary=5, media=9))
        %y = map(add(%rows, %given))"#;
    vec![
        case("dilated-conv", 37, SHORT, &dilated),
        case("selective-scan", 39, SHORT, mamba1),
        case("channel-delta-rule", width, SHORT, &by_channel),
        case("ngrams", 1, LONG, ngrams),
        case("conv", 37, SHORT, conv),
        case("ssm-scan", width, SHORT, &scan),
        case("delta-rule", width, SHORT, &delta(false)),
        case("cyclic-delta-rule", width, SHORT, &delta(true)),
    ]
}

fn streams() -> Vec<CaseSpec> {
    // Three streams of 37.
    let body = "%logits = slice(%x, start=1, width=9)
        %weights = slice(%x, start=20, width=3)
        %sharp = map(mul(%logits, 3.0))
        %carry = sinkhorn(%sharp, streams=3, iterations=3, eps=0.02)
        %carried = mix(%x, by=%carry, inputs=3, outputs=3)
        %sum = mix(%x, inputs=3)
        %spread = mix(%sum, by=%weights, outputs=3)
        %squares = map(mul(%x, %x))
        %means = mean(%squares, group=37)
        %y = map(div(add(%carried, %spread), sqrt(%means)))";
    let transforms = "%small = hadamard(%x, size=16)
        %large = hadamard(%x, size=256)
        %part = slice(%small, start=3, width=96)
        %odd = hadamard(%part, size=32)
        %y = concat(%large, %odd)";
    vec![
        case("streams", 111, SHORT, body),
        case("hadamard", 512, SHORT, transforms),
    ]
}
