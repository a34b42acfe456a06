//! Tests of the generated WGSL, which need no adapter.

use kiln_backend::{CacheType, CacheTypes, Capacity, Program, Schedules};
use kiln_base::parallel;
use kiln_ir::{Bounds, PAGE, Sequence, passes};
use naga::back::{hlsl, msl};

use super::models;
use crate::blueprint::StepExtent;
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
    assert!(
        threads as usize <= target.threads,
        "{name} has {threads} threads"
    );

    let options = msl::Options {
        lang_version: (2, 4),
        ..Default::default()
    };
    if target
        .matrices
        .is_none_or(|matrices| !matrices.loads_vectors)
    {
        msl::write_string(&module, &info, &options, &Default::default()).expect(name);
    }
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
    // naga names the function that makes a zero value after the type's structure, so an alias and
    // its type can each define it.
    let mut zeros: Vec<_> = text
        .lines()
        .filter(|line| line.contains(" ZeroValue") && line.ends_with("() {"))
        .collect();
    let count = zeros.len();
    zeros.sort_unstable();
    zeros.dedup();
    assert_eq!(
        zeros.len(),
        count,
        "{name} defines a function twice in HLSL"
    );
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
        matrices: Some(Matrices {
            size,
            subgroup,
            loads_vectors: class != Class::Apple,
        }),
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

/// Returns the names and the workgroups of the dispatches of one sequence's step.
fn dispatches(text: &str, target: &GpuTarget, tokens: usize, depth: usize) -> Vec<(String, usize)> {
    let (program, capacity) = compiled(text, 40_960);
    let options = LowerOptions {
        target,
        choice: ScheduleChoice::Tuned(&Schedules::new()),
        streamed: &[],
    };
    let blueprint = lower::lower(&program, &capacity, options).unwrap();
    let sequences = [Sequence {
        rows: 0..tokens,
        position: depth,
        slot: 0,
        tables: 0,
    }];
    let step = StepExtent::new(
        Bounds { tokens, outputs: 1 },
        &sequences,
        0,
        blueprint.split_rows,
    );
    let all = blueprint.dispatches.iter().map(|it| {
        (
            blueprint.modules[it.module].name.clone(),
            (it.grid)(&step).workgroups,
        )
    });
    all.filter(|it| it.1 > 0).collect()
}

#[test]
fn attention_at_depth_fills_a_discrete_card_in_steps_of_any_size() {
    let discrete = GpuTarget::of(Class::Discrete);
    // The heads of Llama 3 8B, Qwen 3 30B, Gemma 3 1B and Llama 2 7B.
    for [heads, kv_heads, dim] in [[32, 8, 128], [32, 4, 128], [4, 1, 256], [32, 32, 128]] {
        let text = models::attention(heads, kv_heads, dim);
        for (target, tokens) in [discrete, discrete.with_usual_matrices()]
            .iter()
            .flat_map(|it| [1, 2, 8, 9, 16, 64, 300, 512].map(|n| (it, n)))
        {
            let all = dispatches(&text, target, tokens, 32_768);
            let (_, workgroups) = all.iter().find(|it| it.0.starts_with("attention")).unwrap();
            assert!(
                *workgroups >= 256,
                "{heads}/{kv_heads} heads, {tokens} tokens: {all:?}"
            );
        }
    }
}

#[test]
fn a_mixture_s_decode_splits_its_router_and_needs_no_dispatch_to_round_or_to_sum() {
    let all = dispatches(&models::giant(2), &GpuTarget::of(Class::Discrete), 1, 1000);
    let find = |name: &str| {
        all.iter()
            .filter(|it| it.0.starts_with(name))
            .map(|it| it.1)
            .collect::<Vec<_>>()
    };
    assert_eq!(find("gemv1-f32-256x"), [14 * 16; 2]);
    let case = check::all_cases()
        .into_iter()
        .find(|case| case.name == "linked-mixture")
        .unwrap();
    let names = |tokens| {
        let all = dispatches(&case.text, &GpuTarget::of(Class::Discrete), tokens, 0).into_iter();
        all.map(|(name, _)| name.split('-').next().unwrap().to_owned())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        names(1),
        "gather slice gemv1 route gemv1 gemv1 gemv1 select"
    );
    assert!(names(64).contains(" sum "));
}

#[test]
fn all_features_of_a_discrete_card_include_matrices_of_16_for_products_and_attention() {
    let (program, capacity) = compiled(&models::dense(1, &[]).text, 4096);
    let (all, _) = kernels(&program, &capacity, Class::Discrete, TierChoice::All).unwrap();
    for name in ["gemm-q4_0", "attention-prefill"] {
        let kernel = all
            .iter()
            .find(|kernel| kernel.name.contains(name))
            .unwrap();
        assert!(kernel.source.contains("coop_mat16x16"), "{name}");
    }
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

/// Chrome 156 on SwiftShader zeroes `var x: T;` only once, and not in each round of a loop.
#[test]
fn a_variable_in_a_block_has_an_initializer_in_every_template_that_a_browser_gets() {
    let templates = kiln_shaders::ALL.iter();
    for template in templates.filter(|it| !it.name.contains("coop_matrices")) {
        for line in template
            .text
            .lines()
            .filter(|it| it.starts_with("        "))
        {
            let is_bare = line.trim_start().starts_with("var ") && !line.contains('=');
            assert!(!is_bare, "{}: {line}", template.name);
        }
    }
}
