//! What goes where as the GPU's memory shrinks.

use std::path::Path;

use kiln_backend::{Capacity, DeviceId, Placement};
use kiln_base::progress::Silent;
use kiln_base::{Cause, Error};
use kiln_formats::gguf::Gguf;
use kiln_ir::{Bounds, Op};

use super::{Fit, PlacementOptions};
use crate::compile::Compiled;

/// A mixture of three layers, on `gpus` of the test's adapter.
fn with_fit(gpus: usize, options: PlacementOptions, test: impl FnOnce(Fit)) {
    if std::env::var_os("KILN_SKIP_GPU_TESTS").is_some_and(|value| value == "1") {
        return;
    }
    let adapter = kiln_gpu::adapters()
        .into_iter()
        .next()
        .expect("no GPU: run scripts/test, or set KILN_SKIP_GPU_TESTS=1");
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/zoo/mixtral.gguf");
    let model = Compiled::new(Gguf::open(&path).unwrap(), true).unwrap();
    test(Fit {
        reserved: 0,
        cpu: &kiln_cpu::CpuDevice::new(kiln_cpu::CpuOptions::with_threads(1)),
        gpus: &Vec::from_iter((0..gpus).map(|_| kiln_gpu::GpuDevice::new(adapter.clone()))),
        progress: &Silent,
        weights: &model.weights().unwrap(),
        lowered: Default::default(),
        options: &options,
        program: &model.program,
        capacity: &Capacity {
            step: Bounds {
                tokens: 1,
                outputs: 1,
            },
            sequences: 1,
            context: 64,
            pages: vec![1],
            cache_types: Default::default(),
        },
    });
}

fn bytes_on_gpu(fit: &Fit, placement: &Placement) -> usize {
    fit.needs(placement).unwrap()[0].total()
}

fn fitting() -> PlacementOptions {
    PlacementOptions {
        fits: true,
        ..PlacementOptions::default()
    }
}

#[test]
fn the_table_leaves_first_then_experts_and_only_then_attention() {
    with_fit(1, fitting(), |fit| {
        let (mut limit, mut on_cpu) = (usize::MAX, Vec::new());
        while limit > 0 {
            let options = &PlacementOptions {
                limit: Some(limit - 1),
                ..fitting()
            };
            let placement = Fit {
                options,
                lowered: Default::default(),
                ..fit
            }
            .load_with(|p| Ok(p.clone()))
            .unwrap();
            assert!(bytes_on_gpu(&fit, &placement) < limit);
            limit = bytes_on_gpu(&fit, &placement);
            on_cpu.push(fit.layers().describe(&placement, DeviceId::Cpu));
        }
        let expected = [
            "",
            "the embeddings",
            "the embeddings, the experts of 1 of 3 layers",
            "the embeddings, the experts of 2 of 3 layers",
            "the embeddings, the experts of 3 of 3 layers",
            "the embeddings, layer 0, the experts of 2 of 3 layers",
            "the embeddings, layers 0 to 1, the experts of 1 of 3 layers",
            "the embeddings, layers 0 to 2",
            "the whole model",
        ];
        assert_eq!(on_cpu, expected);
    });
}

#[test]
fn a_failed_allocation_is_tried_again_with_less_unless_the_user_insisted() {
    let full = |fit: &Fit| {
        Error::from(Cause::GpuOutOfMemory {
            gpu: fit.gpus[0].adapter().name(),
            needs: "the model".into(),
            while_loading: true,
        })
    };
    with_fit(1, fitting(), |fit| {
        let mut tries = Vec::new();
        let outcome = fit.load_with(|placement| {
            tries.push(bytes_on_gpu(&fit, placement));
            (tries.last() == Some(&0))
                .then_some(())
                .ok_or_else(|| full(&fit))
        });
        assert!(outcome.is_ok() && tries.len() > 2, "{tries:?}");
        assert!(tries.is_sorted_by(|a, b| a > b), "{tries:?}");
        // More on the CPU is no cure for the CPU's own memory.
        let mut count = 0;
        let outcome = fit.load_with(|_| {
            count += 1;
            Err::<(), _>(Error::Device("no memory".into()))
        });
        assert!(outcome.is_err() && count == 1);
    });
    with_fit(1, PlacementOptions::default(), |fit| {
        assert!(fit.load_with(|_| Err::<(), _>(full(&fit))).is_err());
    });
}

#[test]
fn one_memory_is_counted_once_and_layers_follow_their_shares() {
    with_fit(2, fitting(), |fit| {
        let alone = Fit {
            gpus: &fit.gpus[..1],
            lowered: Default::default(),
            ..fit
        };
        // Other tests allocate meanwhile.
        assert!(fit.budgets()[0] < alone.budgets()[0] / 4 * 3);
        for (shares, expected) in [
            ([1.0, 3.0], [0, 1, 1]),
            ([1.0, 0.0], [0, 0, 0]),
            ([0.0, 5.0], [1, 1, 1]),
        ] {
            let options = &PlacementOptions {
                shares: shares.into(),
                ..fitting()
            };
            let placement = Fit {
                options,
                lowered: Default::default(),
                ..fit
            }
            .load_with(|p| Ok(p.clone()))
            .unwrap();
            let nodes = fit.program.graph.nodes().iter().zip(placement.devices);
            let attention = nodes.filter(|(node, _)| matches!(node.op, Op::Attention(_)));
            assert!(
                attention
                    .map(|(_, device)| device)
                    .eq(expected.map(DeviceId::Gpu))
            );
        }
    });
}

#[test]
fn weights_stream_to_a_gpu_that_has_a_share_and_never_push_attention_off_it() {
    with_fit(2, fitting(), |fit| {
        let step = Bounds {
            tokens: 64,
            outputs: 1,
        };
        let capacity = &Capacity {
            step,
            ..fit.capacity.clone()
        };
        let place = |options: PlacementOptions| {
            let options = &PlacementOptions {
                shares: vec![0.0, 1.0],
                cpu_experts: 3,
                ..options
            };
            Fit {
                options,
                capacity,
                lowered: Default::default(),
                ..fit
            }
            .load_with(|p| Ok(p.clone()))
            .unwrap()
        };
        let roomy = place(fitting());
        assert!(roomy.offload_device == DeviceId::Gpu(1) && roomy.streamed.contains(&true));

        let plain = place(PlacementOptions {
            never_streams: true,
            ..fitting()
        });
        let limit = Some(
            Fit {
                capacity,
                lowered: Default::default(),
                ..fit
            }
            .needs(&plain)
            .unwrap()[1]
                .total(),
        );
        let layers = fit.layers();
        assert_eq!(
            layers.on_gpus(&place(PlacementOptions { limit, ..fitting() })),
            4
        );
    });
}
