//! Tests of the generated WGSL, which need no adapter.

use kiln_backend::{CacheType, CacheTypes, Capacity, Program, Schedules};
use kiln_base::parallel;
use kiln_ir::{Bounds, PAGE, passes};
use naga::back::{hlsl, msl};

use super::models;
use crate::lower::{LowerOptions, ScheduleChoice};
use crate::offline::{Shader, kernels, kernels_for};
use crate::target::{Class, GpuTarget, Matrices};
use crate::wgsl::{Template, WgslSource};
use crate::{TierChoice, check, lower};

fn compiled(text: &str, context: usize) -> (Program, Capacity) {
    let graph = passes::run(passes::FUSE, text.parse().unwrap()).unwrap();
    let capacity = Capacity {
        step: Bounds {
            tokens: 512,
            outputs: 1,
        },
        sequences: 1,
        cache_types: Default::default(),
        context,
        pages: vec![context / PAGE; graph.cache_groups().len()],
    };
    (Program::new(graph), capacity)
}

fn discrete(program: &Program, capacity: &Capacity) -> Vec<Shader> {
    kernels(program, capacity, Class::Discrete, TierChoice::Auto)
        .unwrap()
        .0
}

/// Checks that a kernel is within the target's limits, and that Metal and DirectX can be given it.
fn check_module(kernel: &Shader, target: &GpuTarget) {
    let (module, info) = kernel.validate(target).unwrap();
    let (mut bindings, mut bytes) = (0, 0);
    for (handle, global) in module.global_variables.iter() {
        match global.space {
            naga::AddressSpace::Storage { .. } => bindings += 1,
            naga::AddressSpace::WorkGroup if !info.get_entry_point(0)[handle].is_empty() => {
                let size = module.types[global.ty].inner.size(module.to_ctx());
                bytes += size.next_multiple_of(16) as usize;
            }
            _ => {}
        }
    }
    let (name, threads) = (&kernel.name, module.entry_points[0].workgroup_size[0]);
    assert!(
        bindings <= target.storage_buffers,
        "{name} has {bindings} bindings"
    );
    assert!(
        bytes <= target.workgroup_bytes,
        "{name} shares {bytes} bytes"
    );
    assert!(threads <= 256, "{name} has {threads} threads");

    let options = msl::Options {
        lang_version: (2, 4),
        ..Default::default()
    };
    msl::write_string(&module, &info, &options, &Default::default()).expect(name);
    // DirectX has no cooperative matrices, and its adapters do not offer them.
    if kernel.source.contains("wgpu_cooperative_matrix") {
        return;
    }
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_4,
        ..Default::default()
    };
    let (mut text, pipeline) = (String::new(), Default::default());
    let mut writer = hlsl::Writer::new(&mut text, &options, &pipeline);
    writer.write(&module, &info, None).expect(name);
}

fn check_modules(text: &str, cache_types: CacheTypes, target: GpuTarget, choice: ScheduleChoice) {
    let (program, capacity) = compiled(text, 4096);
    let capacity = Capacity {
        cache_types,
        ..capacity
    };
    let binding_bytes = GpuTarget::of(Class::Discrete).binding_bytes;
    let target = GpuTarget {
        binding_bytes,
        ..target
    };
    let (kernels, _) = kernels_for(&program, &capacity, &target, choice).unwrap();
    parallel::collect(kernels.iter(), |kernel| check_module(kernel, &target));
}

#[test]
fn every_module_is_within_its_limits_and_translates_to_msl_and_hlsl() {
    let texts = check::all_cases().into_iter().map(|case| case.text);
    for text in texts.chain([models::giant(1)]) {
        for class in [Class::Discrete, Class::Webgpu] {
            let defaults = ScheduleChoice::Tuned(&Schedules::new());
            check_modules(&text, CacheTypes::default(), GpuTarget::of(class), defaults);
        }
    }
}

#[test]
fn every_candidate_schedule_is_valid_on_every_class_of_device_and_shape_of_matrix() {
    let with = |class, size, subgroup| GpuTarget {
        matrices: Some(Matrices { size, subgroup }),
        ..GpuTarget::of(class)
    };
    let types = CacheTypes {
        keys: CacheType::Q8_0,
        values: CacheType::Q4_0,
    };
    for target in [
        with(Class::Discrete, 16, 32),
        with(Class::Integrated, 16, 64),
        with(Class::Apple, 8, 32),
        GpuTarget::of(Class::Webgpu),
    ] {
        for case in check::schedules()
            .into_iter()
            .chain([models::dense(1, &[])])
        {
            check_modules(&case.text, types, target, ScheduleChoice::Every);
        }
    }
}

#[test]
fn a_giant_model_fits_a_card_s_bindings_and_its_layers_share_modules() {
    let [one, (program, capacity)] =
        [1, 61].map(|layers| compiled(&models::giant(layers), 163_840));
    let count = discrete(&program, &capacity).len();
    assert_eq!(count, discrete(&one.0, &one.1).len());

    let options = LowerOptions {
        target: &GpuTarget::of(Class::Discrete),
        choice: ScheduleChoice::Tuned(&Schedules::new()),
        streamed: &[],
    };
    let blueprint = lower::lower(&program, &capacity, options).unwrap();
    assert_eq!(blueprint.bounds, capacity.step);
    assert!(blueprint.footprint().weights > 400_000_000_000);
    let sizes = blueprint
        .buffers
        .iter()
        .map(|buffer| buffer.size.at(capacity.step));
    assert!(sizes.max().unwrap() < 1 << 31);
}

#[test]
fn a_dense_layer_generates_these_modules() {
    let (program, capacity) = compiled(&models::dense(2, &[]).text, 4096);
    let kernels = discrete(&program, &capacity);
    let names: Vec<_> = kernels.iter().map(|kernel| &kernel.name[..]).collect();
    insta::assert_snapshot!("names", names.join("\n"));
    for wanted in [
        "gemv1-q4_0-q8_0-64x32",
        "gemm-f32-112x32",
        "attention-decode-8",
    ] {
        let kernel = kernels.iter().find(|kernel| kernel.name.ends_with(wanted));
        insta::assert_snapshot!(wanted, kernel.unwrap().source);
    }
}

#[test]
fn templates_select_unroll_and_take_a_suffix() {
    let text = "\
// A comment.
fn sum(v: Pair) {
    for (var i = 0u; i < N; i++) { // unroll
#if !WIDE
        narrow();
#elif ODD
#if UNDEFINED
#endif
#else
        add(v.N, N + OUTER, i);
#endif
    }
}";
    let (mut outer, mut inner) = (WgslSource::default(), WgslSource::default());
    inner
        .flag("ODD", false)
        .int("N", 2)
        .include(Template { name: "sum", text });
    outer.flag("WIDE", true).int("OUTER", 1).nest("a", inner);
    let expected = "\
const OUTER = 1u;
const N_a = 2u;

// shaders/sum.wgsl
fn sum_a(v: Pair) {
    {
        const i = 0u;
        add(v.N, N_a + OUTER, i);
    }
    {
        const i = 1u;
        add(v.N, N_a + OUTER, i);
    }
}";
    assert_eq!(outer.render().trim_end(), expected);
}
