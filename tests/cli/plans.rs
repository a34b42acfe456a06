use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Reference, data, devices, kiln};

/// A copy of the tiny Llama in `folder/models`, and its plan in `folder/plans`.
fn compiled(folder: &Path) -> (PathBuf, PathBuf) {
    let (model, plan) = (
        folder.join("models/tiny.gguf"),
        folder.join("plans/tiny.kiln"),
    );
    for path in [&model, &plan] {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
    }
    fs::write(&model, fs::read(data("zoo/llama.gguf")).unwrap()).unwrap();
    kiln("compile", &model).arg("-o").arg(&plan).succeeds();
    (model, plan)
}

fn run(plan: &Path) -> crate::support::Kiln {
    kiln("run", plan).flags("--device cpu -p hello -n 4 --temp 0")
}

#[test]
fn a_plan_gives_exactly_the_logits_and_the_text_of_its_gguf() {
    let folder = tempfile::tempdir().unwrap();
    let (model, plan) = compiled(folder.path());
    for device in devices() {
        let logits = |path| {
            kiln("logits", path)
                .arg("--device")
                .arg(device)
                .array(&[1, 50, 300, 7])
        };
        assert_eq!(logits(&plan), logits(&model));
    }
    assert_eq!(run(&plan).stdout(), run(&model).stdout());
}

#[test]
fn a_plan_follows_its_gguf_and_names_it_when_it_is_gone() {
    let folder = tempfile::tempdir().unwrap();
    compiled(&folder.path().join("old"));
    let moved = folder.path().join("new");
    fs::rename(folder.path().join("old"), &moved).unwrap();
    let plan = moved.join("plans/tiny.kiln");
    run(&plan).succeeds();

    fs::rename(moved.join("models/tiny.gguf"), moved.join("tiny.gguf")).unwrap();
    run(&plan).fails(1, "put tiny.gguf beside the plan");
    fs::rename(moved.join("tiny.gguf"), moved.join("plans/tiny.gguf")).unwrap();
    run(&plan).succeeds();
}

#[test]
fn a_changed_gguf_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let (model, plan) = compiled(folder.path());
    let original = fs::read(&model).unwrap();
    let flip = |at: usize| {
        let mut bytes = original.clone();
        bytes[at] ^= 1;
        fs::write(&model, bytes).unwrap();
    };
    flip(original.len() - 40);
    run(&plan).fails(1, "has changed since the plan was made");
    // Between the samples, only a full check sees it.
    flip(original.len() / 2);
    run(&plan).succeeds();
    kiln("inspect", &plan)
        .arg("--verify")
        .fails(1, "has changed");
}

#[test]
fn a_truncated_or_damaged_plan_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (_, plan) = compiled(folder.path());
    let whole = fs::read(&plan).unwrap();
    for at in (12..whole.len()).step_by(whole.len() / 25) {
        fs::write(&plan, &whole[..at]).unwrap();
        run(&plan).fails(1, "truncated");
        let mut damaged = whole.clone();
        damaged[at] ^= 0x10;
        fs::write(&plan, damaged).unwrap();
        run(&plan).fails(1, "kiln compile");
    }
}

/// Replaces text inside the plan's sections by text of the same length, with right checksums.
pub fn edit(plan: &Path, from: &str, to: &str) {
    let mut bytes = fs::read(plan).unwrap();
    let found = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(from.as_bytes()));
    for at in found.collect::<Vec<_>>() {
        bytes[at..at + from.len()].copy_from_slice(to.as_bytes());
    }
    let mut start = 16;
    for _ in 0..bytes[12] {
        let end =
            start + 16 + usize::from_le_bytes(bytes[start + 8..start + 16].try_into().unwrap());
        let crc = crc32fast::hash(&bytes[start..end]);
        bytes[end..end + 4].copy_from_slice(&crc.to_le_bytes());
        start = end + 4;
    }
    fs::write(plan, bytes).unwrap();
}

#[test]
fn a_plan_with_right_checksums_is_still_verified() {
    let edits = [
        ("rows=384", "rows=999", "does not fit its weights"),
        ("head=16", "head=17", "cannot rotate"),
        (
            "\"buffers\":[0,1",
            "\"buffers\":[0,0",
            "cannot use buffer 0",
        ),
        ("OPTS", "NEWS", "needs a newer Kiln"),
    ];
    for (from, to, expected) in edits {
        let folder = tempfile::tempdir().unwrap();
        let (_, plan) = compiled(folder.path());
        edit(&plan, from, to);
        run(&plan).fails(1, expected);
    }
}

#[test]
fn a_plan_from_another_version_is_scheduled_again() {
    let folder = tempfile::tempdir().unwrap();
    let (_, plan) = compiled(folder.path());
    let (text, notes) = run(&plan).succeeds();
    assert!(!notes.contains("another version"));
    edit(&plan, "\"key\":\"kiln", "\"key\":\"oven");
    let (same_text, notes) = run(&plan).succeeds();
    assert!(notes.contains("another version") && same_text == text);
}

#[test]
fn a_plan_that_was_tuned_for_another_gpu_gets_this_device_s_schedules() {
    let tuned = Reference {
        model: data("plans/tuned-1.kiln"),
        ..Reference::named("zoo", "llama")
    };
    for &device in devices() {
        tuned.check_logits(&format!("--device {device}"));
        let run = kiln("run", &tuned.model).flags("-p hello -n 1 -c 256 --device");
        let (_, notes) = run.arg(device).succeeds();
        // A later version drops the tuning with the rest of the section.
        let is_told = notes.contains("tuned for another GPU") || notes.contains("another version");
        assert!(is_told || device == "cpu", "{notes}");
    }
}

#[test]
fn a_plan_of_each_format_version_opens_with_its_layers_and_its_hidden_state() {
    let gguf = data("zoo/llama.gguf");
    for name in ["version-1", "version-2"] {
        let model = data(&format!("plans/{name}.kiln"));
        for (command, flags) in [("ir", "--emit text"), ("embed", "--device cpu -p hello")] {
            let [actual, expected] =
                [&model, &gguf].map(|it| kiln(command, it).flags(flags).stdout());
            assert_eq!(actual, expected, "{name}");
        }
        Reference {
            model,
            ..Reference::named("zoo", "llama")
        }
        .check_logits("--device cpu");
    }
    let model = data("plans/packed-2.kiln");
    Reference {
        model,
        ..Reference::named("formats", "q4_k")
    }
    .check_logits("--device cpu");
}

#[test]
fn a_plan_of_a_later_format_version_asks_for_a_newer_kiln() {
    let folder = tempfile::tempdir().unwrap();
    let (_, plan) = compiled(folder.path());
    edit(&plan, "KILNPLAN\x02", "KILNPLAN\x03");
    run(&plan).fails(1, "needs a newer Kiln");
}
