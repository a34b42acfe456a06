//! Generates the header, and builds and runs C and C++ programs against both libraries.

#[cfg(unix)]
#[path = "../../tests/cli/library/adapter.rs"]
mod adapter;

use std::{env, fs};

#[test]
fn the_header_is_what_the_code_generates() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/lib.rs");
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("INSTA_UPDATE").is_some_and(|value| value == "always") {
        fs::write("include/kiln.h", &generated).unwrap();
    }
    let is_current = fs::read("include/kiln.h").unwrap() == generated;
    assert!(is_current, "run this test with INSTA_UPDATE=always");
}

/// The flags are those of GCC and Clang.
#[cfg(unix)]
mod programs {
    use std::env;
    use std::path::{Path, PathBuf};
    use std::process::Command;

    const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

    fn stdout(command: &mut Command) -> String {
        let output = command.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{command:?}: {stderr}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The program, ready to be run with the store that the other tests have.
    fn build(source: &str, is_static: bool) -> Command {
        let libraries: PathBuf = env::current_exe().unwrap().parent().unwrap().into();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let program = folder.join(Path::new(source).file_stem().unwrap());
        let (compiler, standard) = match source.ends_with(".c") {
            true => ("cc", "-std=c11"),
            false => ("c++", "-std=c++17"),
        };
        let mut compile = Command::new(compiler);
        compile.args([
            standard,
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Werror",
            "-Iinclude",
            source,
        ]);
        if is_static {
            compile.arg(libraries.join("libkiln_c.a"));
            compile.args(native_libraries().split(' '));
        } else {
            let folder = libraries.display();
            compile.args([
                format!("-L{folder}"),
                format!("-Wl,-rpath,{folder}"),
                "-lkiln_c".into(),
            ]);
        }
        stdout(compile.args(["-pthread", "-lm", "-o"]).arg(&program));
        let mut command = Command::new(program);
        command.env("KILN_HOME", folder.join("home"));
        command
    }

    fn native_libraries() -> &'static str {
        match cfg!(target_vendor = "apple") {
            true => {
                "-framework Metal -framework QuartzCore -framework CoreGraphics -framework Foundation -framework CoreFoundation -framework IOKit -framework Security -lobjc"
            }
            false => "-ldl",
        }
    }

    #[test]
    fn the_c_example_answers_through_the_static_library() {
        let mut hello = build("examples/hello.c", true);
        let answer = stdout(hello.args([MODEL, "What is the capital of France?"]));
        assert!(
            answer.starts_with("The capital of France is Paris."),
            "{answer}"
        );
    }

    #[test]
    fn the_cpp_example_answers_from_several_threads_through_the_shared_library() {
        let mut poll = build("examples/poll.cpp", false);
        let answers = stdout(poll.args([
            MODEL,
            "Is Paris in France?",
            "Is ice cold?",
            "Can dogs fly?",
        ]));
        let is_answer = |line: &&str| ["Yes", "No"].contains(line);
        assert_eq!(answers.lines().filter(is_answer).count(), 3, "{answers}");
    }

    #[test]
    fn every_function_keeps_its_contract() {
        let models = [
            "../tests/data/zoo/llama.gguf",
            "../tests/data/zoo/bert.gguf",
        ];
        let adapter = Path::new(env!("CARGO_TARGET_TMPDIR")).join("contract-adapter.gguf");
        crate::adapter::write(&adapter, models[0].as_ref(), "blk.0.attn_v.weight");
        let mut contract = build("tests/contract.c", false);
        contract.env("ADAPTER", adapter);
        contract.env("MEDIA", "../tests/data/media");
        contract.env(
            "RERANKER",
            "../tests/data/zoo-extra/xlm-roberta-reranker.gguf",
        );
        let version = stdout(contract.args(models));
        assert_eq!(version.trim(), env!("CARGO_PKG_VERSION"));
    }
}
