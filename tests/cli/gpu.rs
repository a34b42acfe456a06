//! What only a GPU has: placement, tiers, tuning and counted steps.

use serde_json::Value;

use crate::support::{Reference, data, devices, kiln};

fn is_switched_off() -> bool {
    !devices().contains(&"gpu")
}

/// What loading says, and then what `bench` counts.
fn bench(name: &str, flags: &str) -> (String, Value) {
    let command = kiln("bench", data(&format!("zoo/{name}.gguf")));
    let (report, notes) = command
        .flags("--json -r 1 --device gpu")
        .flags(flags)
        .succeeds();
    (notes, serde_json::from_str(&report).unwrap())
}

#[test]
fn a_model_that_is_split_over_devices_gives_the_logits_of_transformers() {
    if is_switched_off() {
        return;
    }
    // Shared caches, recurrent state, and experts with biases and beside a dense part.
    for name in ["llama", "gemma4-moe", "granitehybrid-moe", "gpt-oss"] {
        let reference = Reference::named("zoo", name);
        for placement in [
            "gpu -ngl 1",
            "gpu --cpu-moe",
            "gpu:0,gpu:0 -ts 1,1 -ncmoe 1",
        ] {
            reference.check_logits(&format!("--batch 29 --device {placement}"));
        }
    }
}

#[test]
fn two_gpus_take_a_prompt_in_micro_batches_with_the_same_result() {
    if is_switched_off() {
        return;
    }
    let reference = Reference::named("zoo", "llama");
    let (one, two) = ("--device gpu:0", "--device gpu:0,gpu:0 -ts 1,1");
    let logits = |device| {
        let command = kiln("logits", &reference.model).flags("-c 1100 -ub 1024 --batch 1024");
        command.flags(device).array(&reference.tokens.repeat(22))
    };
    let kl = logits(one).mean_kl(&logits(two));
    assert!(kl <= reference.kl_limit, "KL {kl:.1e}");
    let command =
        kiln("bench", &reference.model).flags("--json -r 1 -p 1024 -ub 1024 -c 1024 -n 0");
    let report: Value = serde_json::from_str(&command.flags(two).succeeds().0).unwrap();
    assert!(
        report["submits_per_token"].as_f64() > Some(2.0 / 1024.0),
        "{report}"
    );
}

#[test]
fn a_long_prompt_streams_the_cpu_s_weights_with_the_same_result() {
    if is_switched_off() {
        return;
    }
    // Floats come from the file, and quantised weights from the CPU's own strips.
    for (folder, name) in [("zoo", "gpt-oss"), ("formats", "q4_k")] {
        let reference = Reference::named(folder, name);
        let logits = |flags| {
            let command = kiln("logits", &reference.model).flags("--device gpu --batch 100");
            command.flags(flags).array(&reference.tokens.repeat(4))
        };
        let kl = logits("").mean_kl(&logits("-ngl 1 --cpu-moe"));
        assert!(kl <= reference.kl_limit, "{name}: KL {kl:.1e}");
    }
    let streamed = |flags| bench("mixtral", flags).1["streamed_bytes_per_token"].as_f64();
    assert!(streamed("--cpu-moe -p 100 -n 0") > Some(0.0));
    assert_eq!(streamed("--cpu-moe -p 100 -n 0 --no-op-offload"), Some(0.0));
    assert_eq!(streamed("--cpu-moe -p 100 -n 2"), Some(0.0));
}

#[test]
fn loading_says_what_went_where() {
    if is_switched_off() {
        return;
    }
    let notes = |flags| bench("mixtral", &format!("-p 0 -n 1 {flags}")).0;
    assert!(notes("-ngl all").contains(": the whole model (1 MiB of weights, 1 of cache and"));
    assert!(notes("--cpu-moe").contains("CPU: the experts of 3 of 3 layers ("));
    assert!(notes("-ngl 1").contains(": layer 2, the output ("));
    assert!(notes("--vram-limit 1K").starts_with("CPU: the whole model"));
}

#[test]
fn flags_for_a_gpu_that_make_no_sense_are_refused() {
    let run = |flags| kiln("bench", data("zoo/llama.gguf")).flags(flags);
    run("--vram-limit 6X").fails(2, "such as 6G");
    run("--tensor-split 0,0").fails(2, "such as 3,1");
    run("--gpu-features f64").fails(2, "subgroups, f16, int8");
    run("--device gpu:0,cpu").fails(2, "gpu:0,gpu:1");
    run("-ctk q9_9").fails(2, "f16, q8_0 or q4_0");
    if !is_switched_off() {
        run("--device gpu -ts 1,1").fails(2, "--device gpu:0,gpu:1");
    }
}

#[test]
fn a_token_is_one_submission_that_reads_back_little_and_a_profile_has_every_kernel() {
    if is_switched_off() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    let flags = format!("-p 0 -n 4 --profile --trace {}", trace.display());
    let (_, report) = bench("qwen3", &flags);
    let number = |key: &str| report[key].as_f64().unwrap();
    assert_eq!(number("submits_per_token"), 1.0);
    assert!(number("readback_bytes_per_token") < 400.0);
    // Three layers with norms of Q and K; the gather, two selects, the output and its best.
    assert_eq!(number("dispatches_per_token"), 3.0 * 6.0 + 6.0);

    let kernels = report["profile"]["decode"].as_array().unwrap();
    let total = |key: &str| {
        kernels
            .iter()
            .map(|k| k[key].as_f64().unwrap())
            .sum::<f64>()
    };
    assert_eq!(total("calls"), 4.0 * number("dispatches_per_token"));
    assert!(total("seconds") > 0.0 && total("bytes") > 2.0 * number("weight_bytes"));
    let trace: Value = serde_json::from_slice(&std::fs::read(trace).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    assert_eq!(
        events.filter(|event| event["ph"] == "X").count() as f64,
        total("calls")
    );
}

#[test]
fn a_tuned_plan_gives_the_same_logits_and_says_when_it_is_for_another_gpu() {
    if is_switched_off() {
        return;
    }
    let (folder, reference) = (
        tempfile::tempdir().unwrap(),
        Reference::named("zoo", "llama"),
    );
    let (plan, home) = (folder.path().join("tuned.kiln"), folder.path().join("home"));
    let tune = kiln("compile", &reference.model).env("KILN_HOME", &home);
    let (summary, notes) = tune
        .flags("--tune --gpu-features subgroups -o")
        .arg(&plan)
        .succeeds();
    assert!(
        summary.contains("gemv1-") && summary.contains("gemm-"),
        "{summary}"
    );
    assert!(!notes.contains("warning"), "{notes}");
    let remembered = home
        .join("gpus")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let schedules = std::fs::read_to_string(remembered.path().join("schedules.json")).unwrap();
    assert!(schedules.contains("threads=") && schedules.contains("tile="));

    let tuned = Reference {
        model: plan.clone(),
        ..reference
    };
    tuned.check_logits("--device gpu --batch 19");
    // Lavapipe takes its subgroups' width from this, and a real GPU stays the one that was tuned.
    let elsewhere = kiln("bench", &plan).env("LP_NATIVE_VECTOR_WIDTH", "128");
    let (report, notes) = elsewhere
        .flags("--device gpu --gpu-features none -p 0 -n 1 -r 1")
        .succeeds();
    assert_eq!(
        notes.contains("tuned for another GPU"),
        report.contains("llvmpipe")
    );
}

#[test]
fn kernels_are_generated_for_a_gpu_that_is_not_here() {
    let wgsl = |flags| {
        let command = kiln("ir", data("formats/q4_k.gguf"));
        command.flags("--emit wgsl").flags(flags).stdout()
    };
    let uses = |flags| {
        ["subgroupShuffleXor", "dot4I8Packed", "enable f16"].map(|word| wgsl(flags).contains(word))
    };
    assert_eq!(uses("--target discrete"), [true, true, false]);
    assert_eq!(uses("--target apple"), [true, false, true]);
    assert_eq!(uses("--target webgpu"), [false, false, false]);
    assert_eq!(uses("--gpu-features f16"), [false, false, true]);
}

#[cfg(feature = "gpu")]
#[test]
fn the_kernels_of_a_quantised_cache_include_its_rotations() {
    let wgsl = |flags| {
        kiln("ir", data("zoo/llama.gguf"))
            .flags("--emit wgsl")
            .flags(flags)
            .stdout()
    };
    assert!(wgsl("-ctk q8_0").contains("hadamard") && !wgsl("").contains("hadamard"));
}
