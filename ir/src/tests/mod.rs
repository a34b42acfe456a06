mod interface;
mod random;

use fastrand::Rng;

use crate::passes::{self, FUSE, SIMPLIFY};
use crate::*;

const LAYER: &str = include_str!("layer.ir");

#[test]
fn each_pass_rewrites_a_layer() {
    let mut graph: Graph = LAYER.parse().unwrap();
    for pass in SIMPLIFY.iter().chain(FUSE) {
        let rewritten = pass.run(&graph).unwrap();
        assert_ne!(rewritten, graph, "{} did nothing", pass.name);
        graph = rewritten;
        insta::assert_snapshot!(pass.name, graph.to_string());
        assert_eq!(graph.to_string().parse::<Graph>().unwrap(), graph);
    }
    insta::assert_snapshot!("dot", graph.to_dot());
}

#[test]
fn a_fault_is_named_with_its_line_or_its_node() {
    let faults = [
        (
            "rows=32, cols=64",
            "rows=32, cols=32",
            "line 14: %11 = matmul of k: cannot multiply",
        ),
        ("width=32", "width=33", "line 16"),
        (
            "head=16, pairs=adjacent",
            "head=16, pairs=odd",
            "adjacent or halves",
        ),
        ("eps=1e-5", "eps=1e-5, colour=1", "`colour` is unknown"),
        ("%keys1, %values1", "%keys, %values1", "was already updated"),
        ("%v, to=%values", "%v, to=%keys", "was already updated"),
        ("%result = select(%logits, %outputs)", "", "the last value"),
        ("silu(%gate)", &"exp(".repeat(1000), "too large"),
    ];
    for (from, to, expected) in faults {
        let error = LAYER.replacen(from, to, 1).parse::<Graph>().unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn mangled_text_is_refused_or_survives_every_pass() {
    let (mut rng, mut accepted) = (Rng::with_seed(3), 0);
    let words: Vec<_> = LAYER
        .split_inclusive(['(', ')', ',', '=', ' ', '[', '\n'])
        .collect();
    let hostile = ["0,", "0)", "4294967295,", "4294967295)", "NaN,", "é"];
    for _ in 0..3000 {
        let mut mangled = words.clone();
        let replacement = if rng.bool() { &words[..] } else { &hostile };
        mangled[rng.usize(..words.len())] = rng.choice(replacement).unwrap();
        if let Ok(graph) = mangled.concat().parse() {
            Allocation::new(&passes::run(SIMPLIFY.iter().chain(FUSE), graph).unwrap());
            accepted += 1;
        }
    }
    assert!(accepted > 50);
}

#[test]
fn the_passes_keep_the_meaning_of_random_graphs() {
    let step = Step {
        tokens: vec![3, 0, 7, 7],
        sequences: vec![Sequence {
            rows: 0..4,
            position: 0,
            slot: 0,
            tables: 0,
        }],
        outputs: vec![1, 3],
        pages: vec![0],
        wanted: OutputSet::all(2),
        ..Step::default()
    };
    for seed in 0..300 {
        let graph = random::graph(seed);
        let expected = Interpreter::new(&graph, 4, random::tensor).run(&step);
        let graph = passes::run(SIMPLIFY.iter().chain(FUSE), graph).unwrap();
        assert_eq!(graph.to_string().parse::<Graph>().unwrap(), graph);
        let actual = Interpreter::new(&graph, 4, random::tensor).run(&step);
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.iter().zip(expected) {
            assert!(
                (actual - expected).abs() <= 1e-3 * expected.abs().max(1.0),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn values_alive_together_never_share_a_buffer() {
    let mut reused = 0;
    for seed in 0..300 {
        let plain = random::graph(seed);
        for graph in [passes::run(FUSE, plain.clone()).unwrap(), plain] {
            let allocation = Allocation::new(&graph);
            let bounds = Bounds {
                tokens: 1 + seed as usize,
                outputs: 9,
            };
            let sizes = allocation.sizes(&graph, bounds);
            // Plays the graph through, and sees that each operand is still in its buffer.
            let mut holds = vec![None; sizes.len()];
            for node in graph.nodes() {
                for &value in &node.results {
                    if let Some(buffer) = allocation.buffer(value) {
                        assert!(sizes[buffer] >= graph[value].rows().unwrap().elements(bounds));
                        reused += usize::from(holds[buffer].replace(value).is_some());
                    }
                }
                for &value in node.operands.iter().chain(&node.results) {
                    let buffer = allocation.buffer(value);
                    assert!(
                        buffer.is_none_or(|b| holds[b] == Some(value)),
                        "seed {seed}"
                    );
                }
            }
            for NamedOutput { value, .. } in graph.outputs() {
                assert_eq!(holds[allocation.buffer(*value).unwrap()], Some(*value));
            }
            let stored = Allocation::from_assignment(&graph, &allocation.assignment());
            assert_eq!(stored.unwrap(), allocation);
        }
    }
    assert!(reused > 1000);
}

#[test]
fn fusion_leaves_apart_what_one_kernel_cannot_do() {
    let different_heads = r#"@a = weight("a", "f32", stack=2, rows=4, cols=32)
        @b = weight("b", "f32", stack=4, rows=4, cols=16)
        %a = matmul(%x, stack=heads(), by=[([@a])])
        %b = matmul(%x, stack=heads(), by=[([@b])])
        %y = concat(%a, %b)"#;
    let cache_read_in_between = r#"@w = weight("w", "f32", rows=64, cols=64)
        %cache = cache(heads=1, dim=64)
        %a, %keys = matmul(%x, by=[([@w]), ([@w], then=(store=%cache))])
        %b = attention(%x, %keys, %keys, value_dim=64, scale=1.0)
        %y = map(add(%a, %b))"#;
    for body in [different_heads, cache_read_in_between] {
        let start = "%t = input(tokens)\r@e = weight(\"e\", \"f32\", rows=9, cols=64) # CR\r";
        let end = "%o = input(outputs) %result = select(%y, %o)";
        let graph: Graph = format!("{start}%x = gather(@e, %t) {body} {end}")
            .parse()
            .unwrap();
        let kernels = |graph: &Graph| graph.nodes().iter().filter(|n| !n.op.is_leaf()).count();
        assert_eq!(
            kernels(&passes::run(FUSE, graph.clone()).unwrap()),
            kernels(&graph)
        );
    }
}

#[test]
fn a_graph_of_many_caches_and_live_values_takes_near_linear_time() {
    const COUNT: usize = 60_000;
    let mut text = String::from("%x = input(float_positions)\n");
    for i in 0..COUNT {
        text += &format!("%c{i} = cache(heads=1, dim=1) %w{i} = write(%x, to=%c{i})\n");
        text += &format!("%a{i} = attention(%x, %w{i}, %w{i}, value_dim=1, scale=1.0)\n");
    }
    text.extend((0..COUNT).map(|i| format!("%m{i} = map(%a{i})\n")));
    let graph: Graph = (text + "%o = input(outputs) %y = select(%x, %o)")
        .parse()
        .unwrap();

    let started = std::time::Instant::now();
    let caches = (graph.nodes().iter()).filter(|node| matches!(node.op, Op::Cache(_)));
    let is_keys = |node: &&Node| graph.is_keys(node.results[0]) && graph.cache_groups().len() == 1;
    assert_eq!(caches.filter(is_keys).count(), COUNT);
    // One for each attention, one for the first map, and one for the result.
    let buffers = Allocation::new(&graph).assignment().into_iter().max();
    assert_eq!(buffers, Some(COUNT + 1));
    assert!(started.elapsed().as_secs() < 5);
}

#[test]
fn a_ninth_window_is_refused() {
    let cache = |size| format!("%{size} = cache(heads=1, dim=1, window=sliding({size}))\n");
    let error = String::from_iter((1..=9).map(cache)).parse::<Graph>();
    let error = error.unwrap_err().to_string();
    assert!(
        error.starts_with("line 9") && error.contains("over 8"),
        "{error}"
    );
}
