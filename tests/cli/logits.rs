use crate::support::{Reference, devices, devices_for, kiln};

#[test]
fn every_weight_format_gives_the_logits_of_its_decoded_weights() {
    for reference in Reference::all("formats") {
        for device in devices_for(&reference.name, "q4_k iq2_s") {
            reference.check_logits(&format!("--device {device} --batch 64"));
            reference.check_logits(&format!("--device {device} --batch 1"));
        }
    }
}

#[test]
fn llama_gives_the_logits_of_transformers_with_and_without_fusion() {
    let reference = Reference::named("zoo", "llama");
    for device in devices() {
        for flags in ["--batch 64", "--batch 1", "--batch 7 --no-fuse"] {
            reference.check_logits(&format!("--device {device} {flags}"));
        }
    }
}

#[test]
fn auto_runs_on_a_machine_without_vulkan() {
    let Reference {
        model,
        tokens,
        expected,
        kl_limit,
        ..
    } = Reference::named("zoo", "llama");
    let command = kiln("logits", model)
        .env("VK_ICD_FILENAMES", "none")
        .env("VK_DRIVER_FILES", "none");
    assert!(expected.mean_kl(&command.array(&tokens)) <= kl_limit);
}
