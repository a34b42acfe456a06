use std::path::Path;

use crate::support::{Kiln, Reference, data, kiln};

fn quantize(input: &Path, output: &Path, flags: &str) -> Kiln {
    kiln("quantize", input).arg(output).flags(flags)
}

#[test]
fn a_quantised_model_runs_and_fewer_bits_cost_more() {
    let (folder, original) = (
        tempfile::tempdir().unwrap(),
        Reference::named("formats", "f16"),
    );
    let output = folder.path().join("out.gguf");
    let divergences = ["q8_0", "Q5_K_S", "IQ4_XS", "Q3_K_S"].map(|recipe| {
        quantize(&original.model, &output, recipe).succeeds();
        let logits = kiln("logits", &output)
            .flags("--device cpu")
            .array(&original.tokens);
        original.expected.mean_kl(&logits)
    });
    assert!(
        divergences.is_sorted() && divergences[0] < 0.01,
        "{divergences:?}"
    );
}

#[test]
fn flags_of_llama_quantize_choose_formats_and_a_dry_run_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.gguf");
    let counts = |flags: &str| {
        let table = quantize(&data("zoo/mixtral.gguf"), &output, flags)
            .arg("--dry-run")
            .stdout();
        let words = table
            .lines()
            .skip(1)
            .flat_map(|line| line.split_whitespace().take(2));
        words.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(counts("Q4_0 2"), "f32 10 q4_0 22 q8_0 1 all 33");
    assert_eq!(counts("Q4_0 --pure"), "f32 10 q4_0 23 all 33");
    assert_eq!(
        counts(
            "Q4_0 --leave-output-tensor --token-embedding-type q8_0 --tensor-type attn_[kv]=q5_1"
        ),
        "f16 1 f32 10 q4_0 15 q5_1 6 q8_0 1 all 33"
    );
    assert!(!output.exists());
}

#[test]
fn an_importance_matrix_is_used_and_recorded() {
    let folder = tempfile::tempdir().unwrap();
    let (model, output) = (data("zoo/mixtral.gguf"), folder.path().join("out.gguf"));
    let command = quantize(&model, &output, "Q4_0 --imatrix");
    let (_, notices) = command.arg(data("calibration/mixtral.dat")).succeeds();
    assert!(!notices.contains("lacks"), "{notices}");
    assert!(
        kiln("inspect", &output)
            .arg("--json")
            .stdout()
            .contains("mixtral.dat")
    );
    quantize(&model, &output, "Q4_0 --imatrix")
        .arg(&model)
        .fails(1, "not a whole importance matrix");
}

#[test]
fn a_quantised_input_needs_consent_and_a_wrong_type_gets_the_list() {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (data("formats/q8_0.gguf"), folder.path().join("out.gguf"));
    quantize(&input, &output, "Q4_0").fails(1, "--allow-requantize");
    quantize(&input, &output, "Q4_X").fails(2, "Q4_K_M, Q4_K_S");
    quantize("owner/repo".as_ref(), &output, "Q4_0").fails(1, "owner/repo:F16");
    quantize(folder.path(), &output, "Q4_0").fails(1, "kiln convert");
    assert!(!output.exists());
    quantize(&input, &output, "Q4_0 --allow-requantize").succeeds();
}

#[cfg(unix)]
#[test]
fn the_input_is_not_replaced_under_any_name() {
    let folder = tempfile::tempdir().unwrap();
    let [input, dotted, soft, hard] =
        ["in.gguf", "./in.gguf", "soft", "hard"].map(|name| folder.path().join(name));
    std::fs::copy(data("formats/f16.gguf"), &input).unwrap();
    std::os::unix::fs::symlink(&input, &soft).unwrap();
    std::fs::hard_link(&input, &hard).unwrap();
    for (from, to) in [
        (&input, &dotted),
        (&input, &soft),
        (&soft, &input),
        (&input, &hard),
    ] {
        quantize(from, to, "Q8_0").fails(1, "would replace the input");
    }
    assert!(std::fs::read(input).unwrap() == std::fs::read(data("formats/f16.gguf")).unwrap());
}

/// A limit on the size of files stands in for a full disk. Unless its signal is ignored, it kills
/// the process in the middle of a write.
#[cfg(unix)]
#[test]
fn a_full_disk_or_a_kill_leaves_the_old_output_and_nothing_that_loads() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("out.gguf");
    std::fs::write(&output, "GGUF of old").unwrap();
    let limited = |setup: &str| {
        let script = format!("{setup}; ulimit -f 100; exec \"$@\"");
        let shell = Kiln(std::process::Command::new("sh"))
            .arg("-c")
            .arg(script)
            .arg("sh");
        let command = shell.arg(env!("CARGO_BIN_EXE_kiln")).arg("quantize");
        command
            .arg(data("formats/f16.gguf"))
            .arg(&output)
            .arg("Q8_0")
    };
    let files = || {
        std::fs::read_dir(folder.path())
            .unwrap()
            .map(|file| file.unwrap().path())
    };
    limited("trap '' XFSZ").fails(1, "free some disk space");
    assert_eq!(files().count(), 1);

    assert_eq!(limited("ulimit -c 0").output().status.code(), None);
    assert_eq!(std::fs::read(&output).unwrap(), b"GGUF of old");
    for leftover in files().filter(|path| *path != output) {
        assert!(leftover.extension().is_some_and(|it| it == "part"));
        kiln("inspect", leftover).fails(1, "truncated");
    }
}
