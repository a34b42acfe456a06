//! Declared inputs, outputs and layers.

use super::random::tensor;
use crate::passes::{self, FUSE, SIMPLIFY};
use crate::*;

const TWO_HEADS: &str = r#"%tokens = input(tokens)
    @table = weight("0", "f32", rows=8, cols=8)
    %looked_up = gather(@table, %tokens)
    %is_token = input(is_token)
    %given = floats("embeddings", width=8)
    %x = map(add(mul(%looked_up, %is_token), %given))
    layer 0
    %cache = cache(heads=1, dim=8)
    %keys = write(%x, to=%cache)
    %y = attention(%x, %keys, %keys, value_dim=8, scale=1.0)
    layer output
    %normed = norm(%y, by=(rms, eps=0.1))
    %scores = matmul(%normed, by=[([@table])])
    %rows = input(outputs)
    %logits = select(%scores, %rows)
    %hidden = select(%normed, %rows)
    return(logits=%logits, hidden=%hidden)"#;

fn run(graph: &Graph, step: &Step) -> Vec<f32> {
    Interpreter::new(graph, 4, tensor).run(step)
}

#[test]
fn a_row_of_floats_stands_in_for_a_token() {
    let graph: Graph = TWO_HEADS.parse().unwrap();
    let with_row = Step {
        floats: vec![FloatRows {
            input: "embeddings".into(),
            tokens: 1..2,
            numbers: tensor("0")[5 * 8..][..8].to_vec(),
        }],
        ..Step::first(vec![1, 0, 2], 3, 1)
    };
    let expected = run(&graph, &Step::first(vec![1, 5, 2], 3, 1));
    assert_eq!(run(&graph, &with_row), expected);
    assert_ne!(run(&graph, &Step::first(vec![1, 0, 2], 3, 1)), expected);
}

#[test]
fn specializing_removes_what_is_not_asked_for_and_keeps_the_rest() {
    let graph: Graph = TWO_HEADS.parse().unwrap();
    let hidden = passes::specialize(&graph, &[], &["hidden"]).unwrap();
    let names: Vec<_> = hidden.nodes().iter().map(|node| node.op.name()).collect();
    assert!(
        !["floats", "map", "matmul"]
            .iter()
            .any(|name| names.contains(name)),
        "{names:?}"
    );
    let step = Step::first(vec![1, 5, 2], 2, 1);
    let second = Step {
        wanted: OutputSet::NONE.with(1),
        ..step.clone()
    };
    assert_eq!(run(&hidden, &step), run(&graph, &second));
    assert!(passes::specialize(&graph, &["other"], &["hidden"]).is_err());
    assert!(passes::specialize(&graph, &[], &["other"]).is_err());
}

#[test]
fn fused_nodes_keep_their_layers_and_know_which_outputs_need_them() {
    let graph = passes::run(SIMPLIFY.iter().chain(FUSE), TWO_HEADS.parse().unwrap()).unwrap();
    let kernels = graph.nodes().iter().zip(graph.demand());
    let kernels = kernels.filter(|(node, _)| !node.op.is_leaf());
    let actual = kernels.map(|(node, demand)| (node.op.name(), node.layer, demand));
    let [both, neither] = [2, 0].map(OutputSet::all);
    let demand = |outputs, without_rows| Demand {
        outputs,
        without_rows,
    };
    let expected = [
        ("gather", Layer::Input, demand(both, both)),
        ("write", Layer::Block(0), demand(both, both)),
        ("attention", Layer::Block(0), demand(both, neither)),
        ("select", Layer::Output, demand(both, neither)),
        ("norm", Layer::Output, demand(both, neither)),
        ("matmul", Layer::Output, demand(OutputSet::FIRST, neither)),
    ];
    assert_eq!(actual.collect::<Vec<_>>(), expected);
}

#[test]
fn a_draft_head_shares_weights_and_caches_with_its_model_and_nothing_else() {
    let head = r#"layer draft
        %again = gather(@table, %tokens)
        %seen = attention(%again, %keys, %keys, value_dim=8, scale=1.0)
        %guess = select(%seen, %rows)
        return(logits=%logits, state=%normed, draft=%guess)"#;
    let text = TWO_HEADS.replace("return(logits=%logits, hidden=%hidden)", head);
    let graph = passes::run(SIMPLIFY.iter().chain(FUSE), text.parse().unwrap()).unwrap();
    assert_eq!(graph.to_string().parse::<Graph>().unwrap(), graph);
    let kernels = |wanted, rows| {
        let nodes = graph.nodes().iter().zip(graph.demand());
        let run = nodes.filter(|(node, it)| !node.op.is_leaf() && it.includes(wanted, rows));
        Vec::from_iter(run.map(|(node, _)| node.op.name()))
    };
    let [model, head] = [false, true].map(|is_draft| graph.outputs_of(is_draft));
    assert_eq!(kernels(head, 1), ["gather", "attention", "select"]);
    assert_eq!(kernels(model, 0), ["gather", "write", "attention", "norm"]);
    assert_eq!(kernels(OutputSet::FIRST, 0), ["gather", "write"]);

    for (from, to, expected) in [
        ("attention(%again", "attention(%x", "crosses"),
        ("%seen =", "%w = write(%again, to=%keys) %seen =", "crosses"),
        ("%seen =", "%s = slot(width=8) %seen =", "recurrent state"),
        ("logits=%logits, state=%normed, ", "", "is a draft"),
    ] {
        let graph = text.replace(from, to).parse::<Graph>();
        let error = graph.and_then(|it| it.verify()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn each_frequency_turns_with_its_own_axis() {
    let text =
        "%a = angles([1.0, 0.5, 0.25], axes=[2, 0, 1]) %o = input(outputs) %y = select(%a, %o)";
    let step = Step {
        positions: vec![[2, 12, 5]],
        ..Step::first(vec![0], 1, 0)
    };
    let angles = [5.0f64, 1.0, 3.0];
    let expected = [angles.map(f64::cos), angles.map(f64::sin)].concat();
    let expected: Vec<_> = expected.into_iter().map(|x| x as f32).collect();
    assert_eq!(run(&text.parse().unwrap(), &step), expected);
    assert!(text.replace("2, 0, 1", "3, 0, 1").parse::<Graph>().is_err());
}

#[test]
fn a_wrong_declaration_is_refused() {
    for (from, to, expected) in [
        ("hidden=%hidden", "logits=%hidden", "is taken"),
        ("logits=%logits", "logits=%normed", "not f32[outputs"),
        ("hidden=%hidden", "hidden=%given", "not f32[outputs"),
        ("hidden=%hidden", "%hidden", "not a word"),
        ("=%hidden)", "=%hidden) %z = map(%y)", "follows `return`"),
        ("layer 0", "layer 70000", "number of a layer"),
        (
            "layer 0",
            r#"%again = floats("embeddings", width=4)"#,
            "two widths",
        ),
    ] {
        let error = TWO_HEADS.replace(from, to).parse::<Graph>().unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
