//! Quantised caches, saved state, shares and profiles.

use std::time::Instant;

use CacheType::{F16, Q4_0, Q8_0};
use half::f16;
use kiln_backend::conformance::{
    self, CaseSpec, ConformanceCase, RunStep, SHORT, Tolerance, cases,
};
use kiln_backend::{Backend, CacheType, CacheTypes, DeviceId, Place, Placement, Split};
use kiln_cpu::{CpuDevice, CpuOptions, InstructionSet};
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

/// What a cache makes of a block.
fn round(ty: CacheType, block: &mut [f32]) {
    let larger = |a: f32, &b: &f32| if b.abs() > a.abs() { b } else { a };
    let extreme = block.iter().fold(0.0, larger);
    let (step, highest) = match ty {
        F16 => return,
        Q8_0 => (extreme.abs() / 127.0, 127.0),
        Q4_0 => {
            let fit = |top: f32| {
                let code = |x: f32| f64::from((x * top / extreme).round().clamp(-8.0, 7.0));
                let pairs = block.iter().map(|&x| (f64::from(x), code(x)));
                let step = pairs.clone().map(|(x, code)| x * code).sum::<f64>()
                    / pairs.clone().map(|(_, code)| code * code).sum::<f64>();
                let error: f64 = pairs.map(|(x, code)| (x - step * code).powi(2)).sum();
                (error, step as f32)
            };
            let fits = CacheType::Q4_0_EXTREMES.map(fit).into_iter();
            (fits.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1, 7.0)
        }
    };
    for x in block {
        *x = (*x / step).round().clamp(-highest - 1.0, highest) * f16::from_f32(step).to_f32();
    }
}

/// Keys and values come straight from tables, so the interpreter can be given them rounded.
#[test]
fn a_quantised_cache_acts_as_keys_and_values_that_were_rounded() {
    let shapes = [(64, 64, "v"), (22, 13, "v"), (80, 48, "v"), (72, 40, "k")];
    for (index, (dim, value_dim, values)) in shapes.into_iter().chain(shapes).enumerate() {
        let attention = match index < shapes.len() {
            true => format!("attention(%q, %k1, %{values}1"),
            false => format!("sparse_attention(%q, [(%k1, %{values}1)]"),
        };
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
            %y = {attention}, value_dim={value_dim}, scale=0.2)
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
        let expected = case.feed(SHORT, |step| plain.run(step).unwrap());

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
                    Place::Page { group, .. } | Place::DraftPage { group, .. } => Place::Page {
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
            old.run(step).unwrap()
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

/// Two backends on one device, with the first attention and all before it on one of them.
fn split(case: &ConformanceCase) -> (Placement, [Box<dyn Backend>; 2]) {
    let program = case.program(true);
    let nodes = program.graph.nodes();
    let cut = nodes
        .iter()
        .position(|node| matches!(node.op, Op::Attention(_)))
        .unwrap()
        + 1;
    let placement = Placement {
        devices: (0..nodes.len())
            .map(|node| STAGES[usize::from(node >= cut)])
            .collect(),
        streamed: vec![false; nodes.len()],
        offload_device: STAGES[1],
        long_step: usize::MAX,
    };
    let device = CpuDevice::new(CpuOptions::with_threads(2));
    let stages = STAGES.map(|id| {
        let share = placement.share(&program, id).unwrap();
        Box::new(
            device
                .load(&share, &case.weights(&share), &case.capacity)
                .unwrap(),
        ) as _
    });
    (placement, stages)
}

const STAGES: [DeviceId; 2] = [DeviceId::Cpu, DeviceId::Gpu(0)];

#[test]
fn any_two_backends_as_stages_give_what_the_whole_program_gives() {
    let case = cases_with(&["sliding(3)"]).next().unwrap();
    let mut whole = load(&case);
    let expected = case.feed(SHORT, |step| whole.run(step).unwrap());
    let (placement, mut stages) = split(&case);
    let page_bytes = stages.each_mut().map(|stage| {
        [0, 1].map(|group| {
            let mut bytes = Vec::new();
            (stage.save(Place::Page { group, page: 0 }, &mut bytes)).unwrap();
            bytes.len()
        })
    });
    assert_eq!(page_bytes, [[2 * 40 * PAGE, 0], [0, 2 * 40 * PAGE]]);
    let mut split = Split::new(
        &case.program(true),
        &placement,
        STAGES.into_iter().zip(stages).collect(),
    );
    assert!(case.feed(SHORT, |step| split.run(step).unwrap()) == expected);
}

#[test]
fn a_step_runs_only_the_kernels_of_the_outputs_that_it_wants() {
    let case = ConformanceCase::new(conformance::two_outputs());
    let (mut cpu, (placement, stages)) = (load(&case), split(&case));
    let mut split = Split::new(
        &case.program(true),
        &placement,
        STAGES.into_iter().zip(stages).collect(),
    );
    case.check_each_set_of_outputs(&mut split);
    cpu.start_timing(Instant::now()).unwrap();
    case.check_each_set_of_outputs(&mut *cpu);
    let timings = cpu.take_timings();
    let count = |name: &str| {
        timings
            .iter()
            .filter(|it| it.kernel.starts_with(name))
            .count()
    };
    // Of the three steps one wants only the early output, but each has to write the cache.
    assert_eq!(["write", "attention", "matmul"].map(count), [3, 2, 2]);
}

#[test]
fn graphs_on_one_device_share_their_repacked_weights() {
    let case = cases_with(&["rows=1301"]).next().unwrap();
    let device = CpuDevice::new(CpuOptions::with_threads(1));
    let programs = [true, false].map(|fuse| case.program(fuse));
    let weights = case.weights(&programs[0]);
    let resident = || device.resident_bytes(&weights, &programs[0].graph);
    let loaded = programs
        .each_ref()
        .map(|it| device.load(it, &case.weights(it), &case.capacity).unwrap());
    let weight = programs[0]
        .graph
        .nodes()
        .iter()
        .find_map(|node| match &node.op {
            Op::Weight(weight) if weight.rows == 1301 => Some(weight),
            _ => None,
        });
    let [first, second] = loaded
        .each_ref()
        .map(|cpu| cpu.strips(weight.unwrap()).unwrap().bytes.as_ptr());
    assert!(first == second && resident() >= 1301 * 34);
    drop(loaded);
    assert_eq!(resident(), 0);
}

#[test]
fn a_profile_counts_a_products_bytes_and_multiply_adds() {
    let case = cases_with(&["rows=1301"]).next().unwrap();
    let mut cpu = load(&case);
    let peaks = cpu.measure_peaks().unwrap();
    cpu.start_timing(Instant::now()).unwrap();
    assert!(peaks[0].bytes > 0.0 && peaks[0].multiply_adds > 0.0);
    case.feed(&[[2, 1]], |step| cpu.run(step).unwrap());
    let timings = cpu.take_timings();
    let product = timings.iter().find(|t| t.kernel == "matmul q8_0:1301x32");
    let product = product.unwrap();
    assert_eq!(product.multiply_adds, 3 * 1301 * 32);
    assert!((1301 * 34..1333 * 34).contains(&product.bytes));
    assert!(cpu.take_timings().is_empty());
}
