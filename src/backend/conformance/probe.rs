//! One small graph with each kind of kernel that a model has, for checking a device before the model
//! runs on it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use kiln_formats::quant::Format;
use kiln_ir::{Graph, Op, Stack, Type, Value};

use super::{ConformanceCase, Tolerance, VOCABULARY, case};
use crate::{CacheType, CacheTypes};

/// The width of the probe's input, which is that of the largest head, and enough for a router to be
/// split along K.
const WIDTH: usize = 1024;
/// The columns of its dense weights, which are enough for a GEMV to have several subgroups.
const COLUMNS: usize = 2048;
/// The columns of its other weights: one block of the largest format.
const BLOCK: usize = 256;

/// Each format is several kernels to compile, so only the most used are checked.
const MAX_FORMATS: usize = 3;
const MAX_EXPERT_FORMATS: usize = 2;
const MAX_HEAD_SIZES: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    body: String,
    cache_types: CacheTypes,
}

/// The kinds of kernel in some graphs.
#[derive(Default)]
struct Kinds<'a> {
    /// For each format, the weights that dense matmuls have in it.
    dense: BTreeMap<&'a str, usize>,
    experts: BTreeSet<&'a str>,
    embeddings: Option<&'a str>,
    /// The head sizes of keys and of values.
    heads: Vec<[usize; 2]>,
    has_conv: bool,
    has_scan: bool,
    /// Mamba 1's scan and Kimi's delta rule, whose states decay row by row.
    has_selective_scan: bool,
    has_channel_delta_rule: bool,
    has_delta_rule: bool,
    has_pool: bool,
    has_streams: bool,
    has_sparse_attention: bool,
}

impl Probe {
    /// Rounding to f16 and to int8 stays well within this, and a faulty kernel is far outside it.
    pub const TOLERANCE: Tolerance = Tolerance {
        float: 0.1,
        quantised: 0.1,
    };

    /// A step for each variant of a matmul, and then one that is deep enough for split attention.
    pub const STEPS: &[[usize; 2]] = &[[1, 0], [3, 2], [127, 0], [1, 0]];

    pub fn new<'a>(graphs: impl IntoIterator<Item = &'a Graph>, cache_types: CacheTypes) -> Self {
        let mut kinds = Kinds::default();
        graphs.into_iter().for_each(|graph| kinds.add(graph));
        let mut text = Text::default();
        text.matmuls(&kinds.dense);
        text.experts(&kinds.experts);
        kinds
            .embeddings
            .into_iter()
            .for_each(|format| text.embeddings(format));
        for &sizes in kinds.heads.iter().take(MAX_HEAD_SIZES) {
            text.attention(sizes, cache_types);
        }
        if cache_types != CacheTypes::default() {
            text.add("rotated", "%rotated = hadamard(%x, size=128)");
        }
        text.recurrences(&kinds);
        if kinds.has_sparse_attention {
            text.sparse_attention();
        }
        if kinds.has_streams {
            text.streams();
        }
        Self {
            body: text.finish(),
            cache_types,
        }
    }

    /// Text that differs between any two probes that are not the same.
    pub fn identity(&self) -> String {
        format!("{:?}\n{}", self.cache_types, self.body)
    }

    pub fn case(&self, steps: &'static [[usize; 2]]) -> ConformanceCase {
        let mut case = ConformanceCase::new(case("probe", WIDTH, steps, &self.body));
        case.capacity.cache_types = self.cache_types;
        case
    }
}

impl<'a> Kinds<'a> {
    fn add(&mut self, graph: &'a Graph) {
        for node in graph.nodes() {
            match &node.op {
                Op::MatMul(op) => {
                    let weights = op.branches.iter().flat_map(|branch| &branch.weights);
                    for (format, size) in weights.filter_map(|&weight| describe(graph, weight)) {
                        match op.stack {
                            Stack::Experts(_) => _ = self.experts.insert(format),
                            _ => *self.dense.entry(format).or_default() += size,
                        }
                    }
                }
                Op::Gather(op) => {
                    self.embeddings = self.embeddings.or(describe(graph, op.table).map(|it| it.0));
                }
                Op::Attention(op) => {
                    let Type::Cache { dim, .. } = graph[op.keys] else {
                        continue;
                    };
                    let sizes = [dim, op.value_dim];
                    if !self.heads.contains(&sizes) {
                        self.heads.push(sizes);
                    }
                }
                Op::Conv(_) => self.has_conv = true,
                Op::SsmScan(op) if op.decays_by_row(graph) => self.has_selective_scan = true,
                Op::DeltaRule(op) if op.decays_by_row(graph) => self.has_channel_delta_rule = true,
                Op::Pool(_) => self.has_pool = true,
                Op::Mix(_) => self.has_streams = true,
                Op::SsmScan(_) => self.has_scan = true,
                Op::DeltaRule(_) => self.has_delta_rule = true,
                Op::SparseAttention(_) => self.has_sparse_attention = true,
                _ => {}
            }
        }
    }
}

/// Returns a weight's format and size. Loading the model says what is wrong with an unknown format.
fn describe(graph: &Graph, weight: Value) -> Option<(&'static str, usize)> {
    let Op::Weight(weight) = graph.op_of(weight) else {
        return None;
    };
    Some((
        Format::from_name(&weight.format)?.name,
        weight.rows * weight.cols,
    ))
}

/// The probe's text. Each part starts from `%x`, so that errors do not add up, and gives a result of
/// about the same size as the others'.
#[derive(Default)]
struct Text {
    lines: String,
    results: Vec<String>,
}

impl Text {
    fn add(&mut self, result: &str, lines: &str) {
        let _ = writeln!(self.lines, "{lines}");
        self.results.push(format!("%{result}"));
    }

    /// A matmul of floats and a norm feed a matmul in each format, which may thus get its input as
    /// int8. The first is gated, which also gives it the widest tiles.
    fn matmuls(&mut self, formats: &BTreeMap<&str, usize>) {
        self.lines += &format!(
            r#"@gain = param("positive.gain", width={COLUMNS})
            @link = weight("small.link", "f32", rows={COLUMNS}, cols=32)
            %seed = slice(%x, start=0, width=32)
            %link = matmul(%seed, by=[([@link])])
            %wide = norm(%link, by=(rms, eps=1e-5), then=(map=add($0, %link)))
            "#
        );
        let mut formats: Vec<_> = formats.iter().collect();
        formats.sort_by_key(|(_, weights)| std::cmp::Reverse(**weights));
        // A router is f32, and is checked as one.
        let used = formats
            .iter()
            .enumerate()
            .filter(|(index, it)| *index == 0 || *it.0 != "f32");
        for (n, (format, _)) in used.take(MAX_FORMATS) {
            let (weights, product) = match n {
                0 => ("@w0, @up0".into(), "sub($0, $1)"),
                _ => (format!("@w{n}"), "$0"),
            };
            for name in weights.split(", ") {
                let _ = writeln!(
                    self.lines,
                    r#"{name} = weight("{name}", "{format}", rows=16, cols={COLUMNS})"#
                );
            }
            // With the same norm they would be merged, and share the arithmetic that all allow.
            let lines = format!(
                "%normed{n} = norm(%wide, by=(rms, eps=0.0001{n}, gain=@gain))
                %product{n} = matmul(%normed{n}, by=[([{weights}], then=(map=tanh(mul({product}, 0.04))))])"
            );
            self.add(&format!("product{n}"), &lines);
        }
    }

    /// The router reads exact numbers, since a rounded logit could choose another expert.
    fn experts(&mut self, formats: &BTreeSet<&str>) {
        if formats.is_empty() {
            return;
        }
        self.lines += &format!(
            r#"@router = weight("small.router", "f32", rows=4, cols={WIDTH})
            %block = slice(%x, start=0, width={BLOCK})
            %logits = matmul(%x, by=[([@router])])
            %chosen, %gates = route(%logits, top=2, gating=softmax, normalize=true)
            "#
        );
        for (n, format) in formats.iter().take(MAX_EXPERT_FORMATS).enumerate() {
            let lines = format!(
                r#"@experts{n} = weight("experts{n}", "{format}", stack=4, rows=16, cols={BLOCK})
                %each{n} = matmul(%block, stack=experts(%chosen), by=[([@experts{n}], then=(map=mul($0, %gates)))])
                %mixture{n} = sum(%each{n}, rows=2, then=(map=tanh(mul($0, 0.3))))"#
            );
            self.add(&format!("mixture{n}"), &lines);
        }
    }

    fn embeddings(&mut self, format: &str) {
        let lines = format!(
            r#"@embeddings = weight("embeddings", "{format}", rows={VOCABULARY}, cols={BLOCK})
            %embedded = gather(@embeddings, %tokens)"#
        );
        self.add("embedded", &lines);
    }

    /// The keys and values are numbers that their cache's type holds exactly. Each block of `%x`
    /// holds multiples of 1/127 and a ±1, and each block of its eighths has a -1.
    fn attention(&mut self, [dim, value_dim]: [usize; 2], types: CacheTypes) {
        let n = self.results.len();
        let pairs = vec![0.7; (dim / 2).clamp(1, 2)];
        let rope = format!(", then=(rope=(%angles{n}, head={dim}, pairs=halves))");
        let mut lines = format!(
            r#"%angles{n} = angles({pairs:?})
            @q{n} = weight("q{n}", "f32", rows={}, cols=32)
            %q{n} = matmul(%seed, by=[([@q{n}]{})])
            "#,
            2 * dim,
            if dim > 1 { &rope } else { "" },
        );
        for (name, width, ty) in [("k", dim, types.keys), ("v", value_dim, types.values)] {
            let _ = writeln!(lines, "%raw_{name}{n} = slice(%x, start=0, width={width})");
            let mut source = format!("%raw_{name}{n}");
            if ty == CacheType::Q4_0 {
                let eighths = format!(
                    "div(min(floor(sub(8.01, mul(mul({source}, {source}), 16.0))), 7.0), 8.0)"
                );
                source = format!("%eighths_{name}{n}");
                let _ = writeln!(lines, "{source} = map({eighths})");
            }
            let _ = writeln!(lines, "%empty_{name}{n} = cache(heads=1, dim={width})");
            let _ = writeln!(lines, "%{name}{n} = write({source}, to=%empty_{name}{n})");
        }
        let scale = 2.0 / (dim as f32).sqrt();
        lines += &format!(
            "%attended{n} = attention(%q{n}, %k{n}, %v{n}, value_dim={value_dim}, scale={scale:?})"
        );
        self.add(&format!("attended{n}"), &lines);
    }

    /// The indexer reads `%x` as it is, so that no rounding changes a pick. Every cache has a
    /// stride, which keeps it f16.
    fn sparse_attention(&mut self) {
        let lines = "%picking = slice(%x, start=0, width=128)
            %summary = slice(%x, start=128, width=32)
            %no_index = cache(heads=1, dim=32, stride=2)
            %no_summaries = cache(heads=1, dim=32, stride=2)
            %index = write(%summary, to=%no_index)
            %summaries = write(%summary, to=%no_summaries)
            %picks = indexer(%picking, %index, scoring=lightning, block=2, top=9)
            %sparse = sparse_attention(%picking, [(%summaries, %summaries, block=2, picks=%picks)],
                value_dim=32, scale=0.4)";
        self.add("sparse", lines);
    }

    fn streams(&mut self) {
        let lines = "%streams = slice(%x, start=0, width=128)
            %affinities = slice(%x, start=128, width=16)
            %carry = sinkhorn(%affinities, streams=4, iterations=3, eps=0.02)
            %carried = mix(%streams, by=%carry, inputs=4, outputs=4)
            %means = mean(%streams, group=32)
            %connected = map(add(%carried, %means))";
        self.add("connected", lines);
    }

    fn recurrences(&mut self, kinds: &Kinds) {
        // Four heads of 64 by 8, over one key head.
        const SHAPE: &str = "shape=(heads=4, key_heads=1, key_dim=64, value_dim=8)";
        self.lines += "%mixed = slice(%x, start=0, width=160)
            %four = slice(%x, start=160, width=4)
            %rate = map(sigmoid(%four))
            ";
        if kinds.has_conv {
            let lines = r#"@taps = param("taps", width=128)
                %history = slot(width=96)
                %convolved, %later_history = conv(%seed, taps=@taps, slot=%history)"#;
            self.add("convolved", lines);
        }
        if kinds.has_scan {
            let lines = format!(
                r#"@a = param("negative.a", width=4)
                @d = param("d", width=4)
                %state = slot(width=2048)
                %raw_scan, %later_state = ssm_scan(%mixed, dt=%rate, a=@a, d=@d, slot=%state, {SHAPE})
                %scanned = map(tanh(mul(%raw_scan, 0.3)))"#
            );
            self.add("scanned", &lines);
        }
        if kinds.has_selective_scan {
            let lines = r#"@rates = param("negative.rates", width=512)
                @skip = param("skip", width=32)
                %channels = slice(%x, start=0, width=64)
                %steps = map(sigmoid(%seed))
                %rows = slot(width=512)
                %raw_selected, %later_rows = ssm_scan(%channels, dt=%steps, a=@rates, d=@skip, slot=%rows,
                    shape=(heads=32, key_heads=1, key_dim=16, value_dim=1))
                %selected = map(tanh(mul(%raw_selected, 0.5)))"#;
            self.add("selected", lines);
        }
        // There is a decay for each head, or for each of its channels.
        for (is_used, n) in [
            (kinds.has_delta_rule, 4),
            (kinds.has_channel_delta_rule, 256),
        ] {
            if is_used {
                let lines = format!(
                    "%raw_decay{n} = slice(%x, start=160, width={n})
                    %decay{n} = map(mul(sigmoid(%raw_decay{n}), -0.2))
                    %memory{n} = slot(width=2048)
                    %raw_delta{n}, %later_memory{n} = delta_rule(%mixed, decay=%decay{n}, beta=%rate,
                        slot=%memory{n}, {SHAPE}, eps=1e-6)
                    %recalled{n} = map(mul(%raw_delta{n}, 30.0))"
                );
                self.add(&format!("recalled{n}"), &lines);
            }
        }
        if kinds.has_pool {
            let lines = "%block_so_far = slot(width=96)
                %pooled, %later_block = pool(%seed, block=2, slot=%block_so_far)";
            self.add("pooled", lines);
        }
    }

    fn finish(mut self) -> String {
        let mut all = "%seed".to_owned();
        for (index, result) in self.results.iter().enumerate() {
            let _ = writeln!(self.lines, "%all{index} = concat({all}, {result})");
            all = format!("%all{index}");
        }
        format!("{}%y = map(mul({all}, 0.5))", self.lines)
    }
}
