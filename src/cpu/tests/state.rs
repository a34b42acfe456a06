//! Quantised caches, saved state, shares and profiles.

use CacheType::{F16, Q4_0, Q8_0};
use half::f16;
use kiln_backend::conformance::{CaseSpec, ConformanceCase, SHORT, Tolerance, cases};
use kiln_backend::{Backend, CacheType, CacheTypes, Place};
use kiln_cpu::{Cpu, CpuOptions, InstructionSet};
use kiln_formats::quant::BLOCK;
use kiln_ir::{Graph, Interpreter, Op, PAGE, Step};

use super::{assert_invariant, on};

fn cases_with(containing: &[&str]) -> impl Iterator<Item = ConformanceCase> {
    let is_wanted = |case: &CaseSpec| containing.iter().any(|op| case.text.contains(op));
    cases()
        .into_iter()
        .filter(is_wanted)
        .map(ConformanceCase::new)
}

fn load(case: &ConformanceCase) -> Box<dyn Backend> {
    case.load(true, &on(InstructionSet::available()[0], 2))
}

/// What the weight format of the same name makes of a block.
fn round(ty: CacheType, block: &mut [f32]) {
    let larger = |a: f32, &b: &f32| if b.abs() > a.abs() { b } else { a };
    let extreme = block.iter().fold(0.0, larger);
    let (step, highest) = match ty {
        F16 => return,
        Q8_0 => (extreme.abs() / 127.0, 127.0),
        Q4_0 => (extreme / -8.0, 7.0),
    };
    for x in block {
        *x = (*x / step).round().min(highest) * f16::from_f32(step).to_f32();
    }
}

/// Keys and values come straight from tables, so the interpreter can be given them rounded.
#[test]
fn a_quantised_cache_acts_as_keys_and_values_that_were_rounded() {
    for (dim, value_dim, values) in [(64, 64, "v"), (22, 13, "v"), (80, 48, "v"), (72, 40, "k")] {
        let text = format!(
            r#"%tokens = input(tokens)
            @q = weight("q", "f32", rows=101, cols={})
            @k = weight("k", "f32", rows=101, cols={})
            @v = weight("v", "f32", rows=101, cols={})
            %q = gather(@q, %tokens)
            %k = gather(@k, %tokens)
            %v = gather(@v, %tokens)
            %k0 = cache(heads=2, dim={dim})
            %v0 = cache(heads=2, dim={value_dim})
            %k1 = write(%k, to=%k0)
            %v1 = write(%v, to=%v0)
            %y = attention(%q, %k1, %{values}1, value_dim={value_dim}, scale=0.2)
            %outputs = input(outputs)
            %result = select(%y, %outputs)"#,
            6 * dim,
            2 * dim,
            2 * value_dim
        );
        let graph: Graph = text.parse().unwrap();
        for (keys, values) in [(Q8_0, Q8_0), (Q4_0, Q4_0), (Q8_0, F16), (F16, Q4_0)] {
            let mut case = ConformanceCase::new(CaseSpec {
                name: format!("{dim} {keys:?}, {value_dim} {values:?}"),
                text: text.clone(),
                steps: &[[1, 0], [2, 1], [70, 5], [1, 1]],
            });
            case.capacity.cache_types = CacheTypes { keys, values };
            let weights = case.weights(&case.program(false));
            let rounded = |name: &str| {
                let weight = graph.nodes().iter().find_map(|node| match &node.op {
                    Op::Weight(weight) if weight.tensor == name => Some(weight),
                    _ => None,
                });
                let stored = weights.matrix(weight.unwrap());
                let cols = weight.unwrap().cols;
                let mut numbers = vec![0.0; 101 * cols];
                for (row, out) in numbers.chunks_mut(cols).enumerate() {
                    stored.row(0, row).decode(stored.format, out);
                }
                let (ty, head) = match name {
                    "k" => (keys, dim),
                    "v" => (values, value_dim),
                    _ => (F16, dim),
                };
                let blocks = numbers.chunks_mut(head).flat_map(|h| h.chunks_mut(BLOCK));
                blocks.for_each(|block| round(ty, block));
                numbers
            };
            let mut interpreter = Interpreter::new(&graph, case.capacity.context, rounded);
            let expected = case.feed(case.spec.steps, |step| interpreter.run(step));
            let tolerance = Tolerance {
                float: 3e-3,
                quantised: 0.0,
            };
            for tier in InstructionSet::available() {
                case.check(&expected, &tolerance, &on(tier, 2));
            }
        }
    }
}

#[test]
fn a_quantised_cache_is_the_same_however_it_is_filled() {
    for mut case in cases_with(&["attention("]) {
        for (keys, values) in [(Q8_0, Q4_0), (Q4_0, Q8_0)] {
            case.capacity.cache_types = CacheTypes { keys, values };
            assert_invariant(&case);
        }
    }
}

/// Every page and slot that the step's sequences have written.
fn places(step: &Step, groups: usize) -> Vec<Place> {
    let mut places = Vec::new();
    for sequence in &step.sequences {
        places.push(Place::Slot(sequence.slot));
        for group in 0..groups {
            let pages = step.page_table(sequence, group).iter();
            places.extend(pages.map(|&page| Place::Page { group, page }));
        }
    }
    places
}

#[test]
fn state_survives_a_copy_and_a_move_to_another_backend() {
    for mut case in cases_with(&["sliding(3)", "value_dim=13", "slot("]) {
        let groups = case.capacity.pages.len();
        let mut plain = load(&case);
        let expected = case.feed(SHORT, |step| plain.run(step).unwrap().to_vec());

        let spare_page = 1 << 14;
        case.capacity.pages.fill(spare_page as usize + 1);
        case.capacity.sequences = 4;
        let (mut old, mut written) = (load(&case), Vec::new());
        let actual = case.feed(SHORT, |step| {
            let mut new = load(&case);
            assert_eq!(new.state_layout(), old.state_layout());
            for &place in &written {
                let spare = match place {
                    Place::Slot(_) => Place::Slot(3),
                    Place::Page { group, .. } => Place::Page {
                        group,
                        page: spare_page,
                    },
                };
                let mut bytes = Vec::new();
                old.copy(place, spare).unwrap();
                old.save(spare, &mut bytes).unwrap();
                if let Some((_, mut short)) = bytes.split_last() {
                    assert!(new.restore(place, &mut short).is_err());
                }
                bytes.push(7);
                let mut rest = &bytes[..];
                new.restore(place, &mut rest).unwrap();
                assert_eq!(rest, [7]);
            }
            written.extend(places(step, groups));
            old = new;
            old.run(step).unwrap().to_vec()
        });
        assert!(actual == expected, "{}", case.spec.name);
    }
}

#[test]
fn caches_of_other_types_have_another_layout() {
    let mut case = cases_with(&["attention("]).next().unwrap();
    let before = load(&case).state_layout();
    case.capacity.cache_types.values = Q8_0;
    assert_ne!(load(&case).state_layout(), before);
}

#[test]
fn two_shares_give_what_the_whole_program_gives() {
    let case = cases_with(&["sliding(3)"]).next().unwrap();
    let mut whole = load(&case);
    let expected = case.feed(SHORT, |step| whole.run(step).unwrap().to_vec());

    let program = case.program(true);
    let nodes = program.graph.nodes();
    let is_attention = |node: &kiln_ir::Node| matches!(node.op, Op::Attention(_));
    let cut = nodes.iter().position(is_attention).unwrap() + 1;
    let [mut first, mut second] = [true, false].map(|is_first| {
        let share = program.share(|node| (node < cut) == is_first);
        let weights = case.weights(&share);
        Cpu::load(
            CpuOptions::with_threads(2),
            &share,
            &weights,
            &case.capacity,
        )
        .unwrap()
    });
    let actual = case.feed(SHORT, |step| {
        first.start(step).unwrap();
        second.start(step).unwrap();
        first.run_nodes(step, 0..cut);
        for &value in nodes[cut..].iter().flat_map(|node| &node.operands) {
            if program.graph.producer(value) < cut && program.allocation.buffer(value).is_some() {
                second.get_mut(value).copy_from_slice(first.get(value));
            }
        }
        second.run_nodes(step, cut..nodes.len());
        second.rows().unwrap().to_vec()
    });
    assert!(actual == expected);

    let page_bytes = |cpu: &mut Cpu| {
        [0, 1].map(|group| {
            let mut bytes = Vec::new();
            (cpu.save(Place::Page { group, page: 0 }, &mut bytes)).unwrap();
            bytes.len()
        })
    };
    assert_eq!(page_bytes(&mut first), [2 * 40 * PAGE, 0]);
    assert_eq!(page_bytes(&mut second), [0, 2 * 40 * PAGE]);
}

#[test]
fn a_profile_counts_a_products_bytes_and_multiply_adds() {
    let case = cases_with(&["rows=1301"]).next().unwrap();
    let mut cpu = load(&case);
    let peaks = cpu.start_profile().unwrap();
    assert!(peaks[0].bytes > 0.0 && peaks[0].multiply_adds > 0.0);
    case.feed(&[[2, 1]], |step| cpu.run(step).unwrap().to_vec());
    let timings = cpu.take_timings();
    let product = timings.iter().find(|t| t.kernel == "matmul q8_0:1301x32");
    let product = product.unwrap();
    assert_eq!(product.multiply_adds, 3 * 1301 * 32);
    assert!((1301 * 34..1333 * 34).contains(&product.bytes));
    assert!(cpu.take_timings().is_empty());
}
