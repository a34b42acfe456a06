use std::fs;
use std::path::Path;

use crate::support::{Array, Kiln, Reference, data, devices, kiln};
use crate::zoo::assert_close;

fn embed(model: &str) -> Kiln {
    kiln("embed", data(&format!("{model}.gguf")))
}

fn rows(command: Kiln) -> Vec<Vec<f32>> {
    let parse = |line| serde_json::from_str(line).unwrap();
    command.stdout().lines().map(parse).collect()
}

fn with_file(command: Kiln, folder: &Path, bytes: impl AsRef<[u8]>) -> Kiln {
    let path = folder.join("texts.txt");
    fs::write(&path, bytes).unwrap();
    command.arg("-f").arg(path)
}

#[test]
fn the_lines_of_a_file_give_in_order_what_each_gives_alone() {
    let folder = tempfile::tempdir().unwrap();
    // With steps of 16 tokens, some of these share a step and one is longer than a step.
    let texts = [
        "a b",
        "c",
        "d e f g h i j k l m n o p q r s t u v w",
        "x y",
        "z",
    ];
    for (model, flags) in [
        ("zoo/bert", ""),
        ("zoo/bert", "--pooling cls"),
        ("zoo/qwen35", ""),
        ("zoo/granitehybrid", "--pooling mean"),
        ("zoo-extra/bert-cross-encoder", "--query q"),
    ] {
        let command = || embed(model).flags(flags);
        let alone = texts.map(|text| rows(command().flags("--device cpu").arg(text)).remove(0));
        for device in devices() {
            let command = command().flags(&format!("-ub 16 --device {device}"));
            let together = rows(with_file(command, folder.path(), texts.join("\n")));
            assert_close(&together.concat(), &alone.concat(), model);
        }
    }
}

#[test]
fn a_file_may_have_a_byte_order_mark_crlf_and_utf_16() {
    let folder = tempfile::tempdir().unwrap();
    let from = |bytes: &[u8]| {
        let command = embed("zoo/bert").flags("--device cpu");
        rows(with_file(command, folder.path(), bytes))
    };
    let (plain, saved) = (from(b"one\ntwo"), "\u{FEFF}one\r\ntwo\r\n");
    assert_eq!(plain.len(), 2);
    assert_eq!(from(saved.as_bytes()), plain);
    let utf16: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(from(&utf16), plain);
}

#[test]
fn embeddings_have_unit_length_and_a_file_gives_a_matrix() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.npy");
    let command = embed("zoo/bert").flags("--device cpu -o").arg(&out);
    with_file(command, folder.path(), "word\n".repeat(70)).succeeds();
    let array = Array::read(&out);
    assert_eq!(array.shape, [70, 64]);
    for row in array.numbers.chunks(64) {
        assert!((row.iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-5);
    }
}

#[test]
fn a_plan_embeds_as_its_model_does() {
    let folder = tempfile::tempdir().unwrap();
    let plan = folder.path().join("model.kiln");
    for name in ["bert", "qwen3"] {
        let Reference { model, tokens, .. } = Reference::named("zoo", name);
        kiln("compile", &model).arg("-o").arg(&plan).succeeds();
        let array = |path| kiln("embed", path).flags("--device cpu").array(&tokens);
        assert_eq!(array(&plan), array(&model));
    }
}

#[test]
fn a_model_that_is_put_to_the_wrong_use_gets_one_line() {
    let run = |command, model| kiln(command, data(model)).flags("--device cpu");
    (run("run", "zoo/bert.gguf").arg("hello")).fails(1, "use `kiln embed`");
    (run("run", "zoo-extra/qwen3-reranker.gguf").arg("hello")).fails(1, "--query");
    (embed("zoo/bert").flags("--query a b")).fails(1, "no classifier");
    (embed("zoo-extra/xlm-roberta-reranker").arg("a")).fails(2, "--query");
    embed("zoo/bert").fails(2, "-p TEXT");
}

#[test]
fn a_bad_line_is_named_before_anything_is_printed() {
    let folder = tempfile::tempdir().unwrap();
    let from = |text: &str| {
        let command = embed("zoo/bert").flags("--device cpu");
        with_file(command, folder.path(), text)
    };
    from(&format!("short\n{}", "x ".repeat(300))).fails(1, "line 2: ");
    from("").fails(1, "is empty");
}
