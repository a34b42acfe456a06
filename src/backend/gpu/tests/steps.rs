//! What a step costs, and how it fails.

use kiln_ir::{Sequence, Step};

use super::{adapter, binding_at_most, cases, core};
use crate::backend::gpu::{Adapter, Gpu};
use crate::backend::tests::Trial;
use crate::backend::{Backend, Counters};
use crate::error::Result;

const LAYERS: usize = 3;

fn dense() -> Trial {
    Trial::new(cases::dense(LAYERS, &[[200, 0], [1, 0]]))
}

fn load(adapter: &Adapter, trial: &Trial) -> Result<Gpu> {
    let program = trial.program(true);
    Gpu::load(adapter, &program, &trial.weights(&program), &trial.capacity)
}

/// The results of the trial's steps, and the counters after each.
fn run(gpu: &mut Gpu, trial: &Trial) -> (Vec<f32>, Vec<Counters>) {
    let mut counters = Vec::new();
    let [rows, _] = trial.feed(trial.case.steps, |step| {
        let rows = gpu.run(step).unwrap().to_vec();
        counters.extend(gpu.counters());
        rows
    });
    (rows, counters)
}

fn one_token() -> Step {
    Step {
        tokens: vec![1],
        sequences: vec![Sequence {
            rows: 0..1,
            position: 0,
            slot: 0,
            tables: 0,
        }],
        outputs: vec![0],
        pages: vec![0],
        ..Step::default()
    }
}

#[test]
fn a_decode_step_is_one_submission_of_six_dispatches_a_layer_or_seven_in_core_webgpu() {
    let Some(adapter) = adapter() else { return };
    let trial = dense();
    for (adapter, per_layer) in [(core(&adapter), 7), (adapter, 6)] {
        let (_, counters) = run(&mut load(&adapter, &trial).unwrap(), &trial);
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
    let trial = dense();
    let mut gpu = load(&adapter, &trial).unwrap();
    let (whole, counters) = run(&mut gpu, &trial);
    assert_eq!(counters[0].submits, 1);

    gpu.submission_work = 1;
    let (cut, counters) = run(&mut gpu, &trial);
    assert!(counters[0].submits > 4 * LAYERS as u64);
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
fn bounds_shrink_until_activations_can_be_bound() {
    let Some(adapter) = adapter() else { return };
    let logits = 101 * 4;
    let gpu = load(&binding_at_most(&adapter, 40 * logits), &dense()).unwrap();
    assert_eq!((gpu.bounds().tokens, gpu.bounds().outputs), (40, 40));

    let error = load(&binding_at_most(&adapter, 1024), &dense())
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("binds at most 1024") && error.contains("--device cpu"),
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
            error.contains("--device cpu") && !error.contains('\n'),
            "{error}"
        );
    }
}
