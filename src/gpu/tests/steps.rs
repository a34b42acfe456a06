//! What a step costs, and how it fails.

use kiln_backend::conformance::{self, ConformanceCase, RunStep};
use kiln_backend::{Backend, Counters, Place};
use kiln_base::Result;
use kiln_ir::{Sequence, Step};

use super::{adapter, binding_at_most, core, models};
use crate::blueprint::BufferId;
use crate::check::case;
use crate::{Adapter, Gpu, GpuDevice, GpuLoadOptions};

const LAYERS: usize = 3;

fn dense() -> ConformanceCase {
    ConformanceCase::new(models::dense(LAYERS, &[[200, 0], [1, 0]]))
}

fn load(adapter: &Adapter, case: &ConformanceCase) -> Result<Gpu> {
    let program = case.program(true);
    Gpu::load(
        adapter,
        &program,
        &case.weights(&program),
        &case.capacity,
        GpuLoadOptions::default(),
    )
}

/// The results of the trial's steps, and the counters after each.
fn run(gpu: &mut Gpu, case: &ConformanceCase) -> (Vec<f32>, Vec<Counters>) {
    let mut counters = Vec::new();
    let [rows, _] = case.feed(case.spec.steps, |step| {
        let rows = gpu.run(step).unwrap();
        counters.extend(gpu.counters());
        rows
    });
    (rows, counters)
}

fn one_token() -> Step {
    Step::first(vec![1], 1, 1)
}

#[test]
fn a_decode_step_is_one_submission_of_six_dispatches_a_layer_or_seven_in_core_webgpu() {
    let Some(adapter) = adapter() else { return };
    let case = dense();
    for (adapter, per_layer) in [(core(&adapter), 7), (adapter, 6)] {
        let (_, counters) = run(&mut load(&adapter, &case).unwrap(), &case);
        let [before, after] = counters[..] else {
            panic!("there are two steps")
        };
        // Besides the layers: the gather, the output matrix, and the choice of its rows.
        assert_eq!(
            (after.dispatches - before.dispatches) as usize,
            per_layer * LAYERS + 3
        );
        assert_eq!(after.submits - before.submits, 1);
    }
}

#[test]
fn a_long_prefill_is_cut_into_submissions_with_the_same_result() {
    let Some(adapter) = adapter() else { return };
    let case = dense();
    let mut gpu = load(&adapter, &case).unwrap();
    let (whole, counters) = run(&mut gpu, &case);
    assert_eq!(counters[0].submits, 1);

    let uncut = counters[0].dispatches;
    gpu.pace.submission_work = 1;
    gpu.counters = Counters::default();
    let (cut, counters) = run(&mut gpu, &case);
    // Even dispatches are cut, down to single workgroups.
    assert!(counters[0].submits > 10 * LAYERS as u64);
    assert!(counters[0].dispatches > 2 * uncut);
    assert_eq!(counters[1].submits - counters[0].submits, 1);
    assert!(cut == whole);
}

#[test]
fn tied_embeddings_are_stored_once_and_weights_stay_quantised() {
    let Some(adapter) = adapter() else { return };
    // The table is padded to whole strips, and a layer has one gain.
    let table = 112 * 32 * 4;
    let layer = (5 * 32 + 16) * 18 + 16 * 34 + 32 * 4;
    let counters = load(&adapter, &dense()).unwrap().counters().unwrap();
    assert_eq!(counters.weight_bytes as usize, table + LAYERS * layer);
}

#[test]
fn buffers_past_an_integrated_gpu_s_own_heap_are_of_a_kind_that_the_host_s_can_hold() {
    let mut room = Some(1000);
    let usages = [600, 600, 400].map(|bytes| crate::load::usage(BufferId(1), bytes, &mut room));
    assert_eq!(
        usages.map(|it| it.contains(wgpu::BufferUsages::MAP_WRITE)),
        [false, true, false]
    );

    let Some(adapter) = adapter() else { return };
    let adapter = Adapter {
        uses_host_heap: true,
        ..adapter
    };
    let device = crate::device::DeviceHandle::open(&adapter, String::new()).unwrap();
    let buffer = device.buffer(600, usages[1]).unwrap();
    device.queue.write_buffer(&buffer, 0, &[1; 600]);
    device.queue.submit([]);
    device.wait().unwrap();
}

#[test]
fn bounds_shrink_until_activations_can_be_bound() {
    let Some(adapter) = adapter() else { return };
    let logits = 101 * 4;
    let gpu = load(&binding_at_most(&adapter, 40 * logits), &dense()).unwrap();
    assert_eq!(
        (gpu.limits().bounds.tokens, gpu.limits().bounds.outputs),
        (40, 40)
    );

    let error = load(&binding_at_most(&adapter, 1024), &dense())
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("binds at most 1024") && error.contains("the CPU"),
        "{error}"
    );
}

#[test]
fn a_step_that_points_outside_its_buffers_is_refused() {
    let Some(adapter) = adapter() else { return };
    let mut gpu = load(&adapter, &dense()).unwrap();
    let faults: [fn(&mut Step); 6] = [
        |step| step.outputs[0] = 1,
        |step| step.tokens.push(1),
        |step| step.pages.clear(),
        |step| step.sequences[0].slot = 3,
        |step| step.sequences[0].position = usize::MAX,
        |step| step.sequences.clear(),
    ];
    for fault in faults {
        let mut step = one_token();
        fault(&mut step);
        assert!(gpu.run(&step).is_err(), "{step:?}");
    }
    assert_eq!(gpu.run(&one_token()).unwrap().len(), 101);
    let unwanted = Step {
        outputs: Vec::new(),
        ..one_token()
    };
    assert!(gpu.run(&unwanted).unwrap().is_empty());
}

#[test]
fn a_lost_device_is_an_error_and_never_the_last_result() {
    let Some(adapter) = adapter() else { return };
    let mut gpu = load(&adapter, &dense()).unwrap();
    gpu.run(&one_token()).unwrap();
    gpu.device.raw.destroy();
    for _ in 0..2 {
        let error = gpu.run(&one_token()).unwrap_err().to_string();
        assert!(
            error.contains("the CPU") && !error.contains('\n'),
            "{error}"
        );
    }
}

#[test]
fn the_next_token_is_recorded_ahead_and_only_its_best_logits_come_back() {
    let Some(adapter) = adapter() else { return };
    // The cache gains a page, and attention a split, among the single tokens.
    let case = ConformanceCase::new(models::dense(
        1,
        &[[126, 0], [1, 0], [1, 0], [1, 0], [1, 0]],
    ));
    let mut gpu = load(&adapter, &case).unwrap();
    let results = [true, false].map(|is_ahead| {
        let mut all = Vec::new();
        gpu.counters = Counters::default();
        case.feed(case.spec.steps, |step| {
            gpu.prepared.take_if(|_| !is_ahead);
            let outputs = vec![step.tokens.len() as u32 - 1];
            let step = Step {
                outputs,
                ..step.clone()
            };
            all.extend(gpu.run_top_k(&step, 5).unwrap().unwrap());
            Vec::new()
        });
        (all, gpu.counters)
    });
    assert_eq!(results[0].0, results[1].0);
    assert_eq!(results.each_ref().map(|r| r.1.recorded_ahead), [4, 0]);
    assert_eq!(results[0].1.readback_bytes, 5 * (5 * 8 + 32));
}

#[test]
fn a_nan_is_among_the_best_so_that_the_sampler_sees_it() {
    let Some(adapter) = adapter() else { return };
    let case = ConformanceCase::new(case("nan", 300, &[[1, 0]], "%y = map(log(add(%x, 0.99)))"));
    let mut gpu = load(&adapter, &case).unwrap();
    let top = gpu.run_top_k(&one_token(), 1).unwrap().unwrap();
    let first = gpu
        .read(gpu.graph.outputs()[0].value)
        .unwrap()
        .iter()
        .position(|x| x.is_nan());
    assert_eq!(Some(top[0].index as usize), first);
    assert!(top.len() == 1 && top[0].number.is_nan());
}

#[test]
fn the_norms_of_queries_and_keys_are_one_dispatch() {
    let Some(adapter) = adapter() else { return };
    let body = r#"@gain = param("gain", width=16)
        @w = weight("w", "f32", rows=64, cols=32)
        @u = weight("u", "f32", rows=32, cols=32)
        %q = matmul(%x, by=[([@w])])
        %k = matmul(%x, by=[([@u])])
        %qn = norm(%q, by=(rms, eps=1e-5, group=16, gain=@gain))
        %kn = norm(%k, by=(rms, eps=1e-5, group=16, gain=@gain))
        %k0 = cache(heads=2, dim=16)
        %k1 = write(%kn, to=%k0)
        %y = attention(%qn, %k1, %k1, value_dim=16, scale=0.2)"#;
    let case = ConformanceCase::new(case("qk-norm", 32, &[[1, 0]], body));
    let (_, counters) = run(&mut load(&adapter, &case).unwrap(), &case);
    // The gather, the products, the norms, attention, and the choice of rows.
    assert_eq!(counters[0].dispatches, 5);
}

#[test]
fn a_sequence_goes_on_alike_from_state_that_was_copied_or_saved() {
    let Some(adapter) = adapter() else { return };
    let is_wanted =
        |case: &conformance::CaseSpec| ["grouped", "delta-rule"].contains(&&case.name[..]);
    for case in conformance::cases()
        .into_iter()
        .filter(is_wanted)
        .map(ConformanceCase::new)
    {
        let [mut first, mut second] = [(); 2].map(|()| load(&adapter, &case).unwrap());
        let at = |position, place: usize| Step {
            tokens: vec![7 + position as u32],
            sequences: vec![Sequence {
                rows: 0..1,
                position,
                slot: place,
                tables: 0,
            }],
            pages: vec![place as u32],
            ..one_token()
        };
        let places = |index| {
            [
                Place::Page {
                    group: 0,
                    page: index as u32,
                },
                Place::Slot(index),
            ]
        };
        first.run(&at(0, 1)).unwrap();
        let mut saved = Vec::new();
        for (from, to) in places(1).into_iter().zip(places(2)) {
            first.save(from, &mut saved).unwrap();
            first.copy(from, to).unwrap();
        }
        let stale = second.run(&at(1, 2)).unwrap();
        let mut rest = &saved[..];
        for place in places(2) {
            second.restore(place, &mut rest).unwrap();
        }
        let expected = first.run(&at(1, 1)).unwrap();
        assert!(rest.is_empty() && stale != expected);
        assert!(first.run(&at(1, 2)).unwrap() == expected);
        assert!(second.run(&at(1, 2)).unwrap() == expected);
        let short = places(0).map(|place| second.restore(place, &mut &saved[1..]));
        assert!(short.iter().any(Result::is_err));
    }
}

#[test]
fn a_step_runs_and_fetches_only_the_outputs_that_it_wants() {
    let Some(adapter) = adapter() else { return };
    let case = ConformanceCase::new(conformance::two_outputs());
    let mut gpu = load(&adapter, &case).unwrap();
    case.check_each_set_of_outputs(&mut gpu);
    let [first, second] = [0, 1].map(|index| {
        gpu.counters = Counters::default();
        let wanted = kiln_ir::OutputSet::NONE.with(index);
        gpu.run(&Step {
            wanted,
            ..one_token()
        })
        .unwrap();
        gpu.counters
    });
    assert!(second.dispatches < first.dispatches);
    assert_eq!(
        [first, second].map(|it| it.readback_bytes),
        [101 * 4 + 32, 32 * 4 + 32]
    );
}

#[test]
fn graphs_on_one_device_share_their_weights_and_survive_one_that_fails_to_load() {
    let Some(adapter) = adapter() else { return };
    let (device, case) = (GpuDevice::new(adapter), dense());
    let (program, options) = (case.program(true), GpuLoadOptions::default());
    let load = || {
        let lowered = device
            .lower(program.clone(), &case.capacity, options)
            .unwrap();
        device
            .load(lowered, &case.weights(&program), options)
            .unwrap()
    };
    let (mut first, mut second) = (load(), load());
    assert!(first.device.raw == second.device.raw && first._resident.len() == 1 + 7 * LAYERS);
    assert!((first._resident.iter().zip(&second._resident)).all(|(a, b)| a.copy == b.copy));

    let connection = first.device.connection.clone();
    let loading = crate::device::DeviceHandle::on(connection, device.adapter(), String::new());
    assert!(
        loading
            .buffer(1 << 50, wgpu::BufferUsages::STORAGE)
            .is_err()
    );
    drop(loading);

    // Both are in flight at once, and the second outlives the one that uploaded its weights.
    let step = first.limits().check(one_token()).unwrap();
    first
        .submit(&step)
        .and_then(|()| second.submit(&step))
        .unwrap();
    let expected = first.wait().unwrap().first().rows().to_vec();
    drop(first);
    assert!(second.wait().unwrap().first().rows() == expected);
    let lowered = device
        .lower(program.clone(), &case.capacity, options)
        .unwrap();
    let resident = || device.shared_bytes(&lowered, &case.weights(&program));
    assert!(resident() > 0);
    drop(second);
    assert_eq!(resident(), 0);
}
