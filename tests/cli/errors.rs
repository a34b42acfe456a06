use std::fs;

use crate::support::{data, kiln};

#[test]
fn a_bad_model_gets_one_line() {
    let folder = tempfile::tempdir().unwrap();
    let (path, whole) = (
        folder.path().join("model.gguf"),
        fs::read(data("zoo/llama.gguf")).unwrap(),
    );
    let run = || kiln("run", &path).flags("--device cpu -p hello");
    run().fails(1, "model.gguf");

    fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    run().fails(1, "truncated");

    let replaced = |from: &str, to: &str| {
        let (mut bytes, from) = (whole.clone(), from.as_bytes());
        let at = bytes.windows(from.len()).position(|w| w == from).unwrap();
        bytes[at..at + from.len()].copy_from_slice(to.as_bytes());
        fs::write(&path, bytes).unwrap();
    };
    replaced("llama", "camel");
    run().fails(1, "`camel` is not supported");
    replaced("blk.1.ffn_down", "blk.1.ffn_dawn");
    run().fails(1, "blk.1.ffn_down.weight");
}

#[test]
fn bad_tokens_and_long_prompts_get_one_line_and_write_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (model, out) = (data("zoo/llama.gguf"), folder.path().join("out.npy"));
    let logits = |flags| {
        kiln("logits", &model)
            .flags("--device cpu")
            .flags(flags)
            .arg("-o")
            .arg(&out)
    };
    logits("--tokens 1,384").fails(1, "384 is out of range; use ids from 0 to 383");
    logits("--tokens 1,2,3 -c 2").fails(1, "3 tokens, and the context holds 2");
    logits("--tokens 1,x").fails(2, "--tokens");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);

    let run = kiln("run", &model)
        .flags("--device cpu -c 8 -p")
        .arg("a long prompt ".repeat(9));
    run.fails(1, "the context holds 8");
}

#[test]
fn a_full_context_ends_the_text_and_says_so() {
    let command = kiln("run", data("zoo/llama.gguf")).flags("--device cpu -c 9 --temp 0 hello");
    assert!(command.succeeds().1.contains("context of 9 tokens is full"));
}

#[test]
fn no_output_replaces_a_model() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (
        folder.path().join("model.gguf"),
        fs::read(data("zoo/llama.gguf")).unwrap(),
    );
    fs::write(&path, &bytes).unwrap();
    for (command, flags) in [("compile", ""), ("ir", ""), ("logits", "--tokens 1")] {
        kiln(command, &path)
            .flags(flags)
            .arg("-o")
            .arg(&path)
            .fails(1, "is a model");
    }
    assert!(fs::read(&path).unwrap() == bytes);
}

#[test]
fn flags_of_llama_cpp_are_accepted_or_refused_with_the_alternative() {
    let run = || {
        kiln("run", "-m")
            .arg(data("zoo/llama.gguf"))
            .flags("-n 2 --temp 0")
    };
    run()
        .flags("-p -ngl -ngl 0 -fa on --jinja -no-cnv -ub 3 -ctk f16 -s -1")
        .succeeds();
    run().flags("-p hello -hft secret").fails(2, "set HF_TOKEN");
    run().flags("-p hello --top-p 7").fails(2, "top-p");
    run().fails(2, "-p TEXT");
    run().arg("").fails(1, "the prompt is empty");
    run()
        .flags("-fa hello -t -1 --top-k -1 -c 9 -c 99 --no-warmup")
        .succeeds();
}

#[test]
fn no_output_replaces_a_plan_or_the_input() {
    let folder = tempfile::tempdir().unwrap();
    let (plan, texts) = (folder.path().join("m.kiln"), folder.path().join("texts"));
    for _ in 0..2 {
        kiln("compile", data("zoo/llama.gguf"))
            .arg("-o")
            .arg(&plan)
            .succeeds();
    }
    kiln("ir", &plan)
        .arg("-o")
        .arg(&plan)
        .fails(1, "is a model");
    fs::write(&texts, "one\rtwo\r").unwrap();
    let embed = || kiln("embed", &plan).flags("--device cpu -f").arg(&texts);
    embed().arg("-o").arg(&texts).fails(1, "texts");
    assert_eq!(embed().stdout().lines().count(), 2);
}
