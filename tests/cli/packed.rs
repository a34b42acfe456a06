//! Packed plans, and models that run from their mapping.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Array, Reference, data, devices, kiln};

fn packed(model: &Path, folder: &Path, flags: &str) -> PathBuf {
    let plan = folder.join("packed.kiln");
    let compile = kiln("compile", model).arg("--pack").flags(flags);
    compile.arg("-o").arg(&plan).succeeds();
    plan
}

fn logits(model: &Path, flags: &str) -> Array {
    let logits = kiln("logits", model).flags("-c 64").flags(flags);
    logits.array(&[1, 50, 100, 7, 9])
}

/// Tied embeddings, fused projections, experts, and heads that are not whole strips.
fn models() -> impl Iterator<Item = PathBuf> {
    let names = "formats/q4_k formats/iq2_xs zoo/gemma zoo/gptneox zoo/gpt-oss zoo/deepseek-v2";
    (names.split(' ')).map(|name| data(&format!("{name}.gguf")))
}

#[test]
fn a_packed_plan_stands_alone_and_gives_exactly_the_logits_of_its_gguf() {
    for model in models() {
        let folder = tempfile::tempdir().unwrap();
        let copy = folder.path().join("model.gguf");
        fs::copy(&model, &copy).unwrap();
        let plan = packed(&copy, folder.path(), "");
        fs::remove_file(copy).unwrap();
        let expected = logits(&model, "--device cpu");
        assert_eq!(logits(&plan, "--device cpu"), expected, "{model:?}");
        assert_eq!(logits(&model, "--device cpu --no-repack"), expected);
        kiln("inspect", &plan).arg("--verify").succeeds();
    }
}

/// Its strips have 32 rows, which few processors and no GPU read as they are.
#[test]
fn a_packed_plan_of_the_first_release_opens_everywhere_and_can_be_packed_again() {
    let folder = tempfile::tempdir().unwrap();
    let plan = data("plans/packed-1.kiln");
    let again = packed(&plan, folder.path(), "--cpu-features portable");
    for model in [plan, again] {
        let reference = Reference {
            model,
            ..Reference::named("formats", "q4_k")
        };
        reference.check_logits("--device cpu --cpu-features portable");
        reference.check_logits("--device cpu --no-repack");
        for device in devices() {
            reference.check_logits(&format!("--device {device}"));
        }
    }
}

#[test]
fn a_damaged_packed_plan_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let plan = packed(&data("zoo/llama.gguf"), folder.path(), "");
    let whole = fs::read(&plan).unwrap();
    let run = || kiln("run", &plan).flags("--device cpu -p hello -n 1");
    for len in [100, whole.len() / 2, whole.len() - 1] {
        fs::write(&plan, &whole[..len]).unwrap();
        run().fails(1, "truncated");
    }
    let mut unfinished = whole.clone();
    unfinished[whole.len() / 2..].fill(0);
    fs::write(&plan, unfinished).unwrap();
    run().fails(1, "its weights have changed");

    let mut flipped = whole.clone();
    flipped[whole.len() - 9] ^= 1;
    fs::write(&plan, flipped).unwrap();
    let verify = kiln("inspect", &plan).arg("--verify");
    verify.fails(1, "its weights have changed");
    let again = kiln("compile", &plan).arg("-o").arg(&plan);
    again.fails(1, "again from its GGUF");

    for (from, to, expected) in [
        ("\"step\":8", "\"step\":4", "needs a newer Kiln"),
        ("\"offset\":0", "\"offset\":1", "unsound"),
        ("\"cols\":64", "\"cols\":-1", "unsound"),
        ("\"cols\":64", "\"cols\":32", "does not fit its weights"),
    ] {
        fs::write(&plan, &whole).unwrap();
        crate::plans::edit(&plan, from, to);
        run().fails(1, expected);
    }
}

#[test]
fn a_plan_whose_portable_graph_alone_misfits_its_weights_is_not_packed() {
    let folder = tempfile::tempdir().unwrap();
    let plan = folder.path().join("plain.kiln");
    kiln("compile", data("formats/q4_k.gguf"))
        .arg("-o")
        .arg(&plan)
        .succeeds();
    // The fused graph is in JSON, where the quotation marks are escaped.
    crate::plans::edit(&plan, "\"q4_k\", rows", "\"q5_k\", rows");
    kiln("compile", &plan)
        .flags("--pack -o")
        .arg(folder.path().join("packed.kiln"))
        .fails(1, "does not fit its weights");
}

/// The limit is below the room that Kiln leaves beside the weights, so none of them fit.
#[cfg(target_os = "linux")]
#[test]
fn weights_that_do_not_fit_in_memory_are_repacked_to_disk_once() {
    use crate::support::Kiln;

    let home = tempfile::tempdir().unwrap();
    let [model, out] = ["model.gguf", "out.npy"].map(|name| home.path().join(name));
    let logits = |limits: &str| {
        let shell = Kiln(std::process::Command::new("sh")).arg("-c");
        let shell = shell
            .arg(format!("trap '' XFSZ; {limits} exec \"$@\""))
            .arg("sh");
        let command = shell
            .arg(env!("CARGO_BIN_EXE_kiln"))
            .arg("logits")
            .arg(&model);
        let command = command
            .flags("--device cpu -t 1 -c 64 --tokens 9,8,7 -o")
            .arg(&out);
        let notes = command.env("KILN_HOME", home.path()).succeeds().1;
        (fs::read(&out).unwrap(), notes)
    };
    let packs = || {
        let entries = |folder: PathBuf| folder.read_dir().unwrap().map(|it| it.unwrap().path());
        let files = entries(home.path().join("packed")).flat_map(entries);
        Vec::from_iter(files.filter(|it| it.extension() == Some("pack".as_ref())))
    };
    // The second model takes the first one's place, and so does its pack.
    for name in ["zoo/mixtral.gguf", "formats/q4_k.gguf"] {
        fs::copy(data(name), &model).unwrap();
        let (expected, _) = logits("");
        let limited = |more: &str, note: Option<&str>| {
            let (actual, notes) = logits(&format!("ulimit -d 120000; {more}"));
            let is_noted = note.map_or(!notes.contains("repack"), |it| notes.contains(it));
            assert!(actual == expected && is_noted, "{name}: {notes}");
        };
        limited("ulimit -f 16;", Some("cannot be repacked to disk"));
        limited("", Some("once"));
        limited("", None);
        let [pack] = &packs()[..] else {
            panic!("{:?}", packs())
        };
        let whole = fs::read(pack).unwrap();
        for damaged in [
            &whole[..whole.len() / 2],
            &[&whole[..4096], &vec![1; whole.len()]].concat(),
            &[&whole[..whole.len() / 2], &vec![0; whole.len()]].concat(),
            &[],
        ] {
            fs::write(pack, damaged).unwrap();
            limited("", Some("once"));
            assert!(fs::read(pack).unwrap() == whole);
        }
    }
}
