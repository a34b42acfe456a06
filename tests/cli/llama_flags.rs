//! llama.cpp's command lines and variables, and what the command does with its surroundings.

use serde_json::Value;

use crate::support::{Kiln, data, kiln};

fn run() -> Kiln {
    kiln("run", data("zoo/llama.gguf")).flags("--device cpu --raw -n 6 --temp 0 -p hello")
}

#[test]
fn flags_that_cannot_change_the_answer_get_a_notice_and_do_not() {
    let flags = "--prio 2 --fit on -fa off --no-mmap --mlock -sm layer -mg 0 --swa_full -devd cpu --special";
    let (text, notices) = run()
        .flags(flags)
        .flags("--top_p 0.5 --ctx_size=64 -ot exps=CPU,a{1,2}=CUDA0")
        .succeeds();
    assert_eq!(text, run().stdout());
    for flag in flags.split(' ').filter(|word| word.starts_with('-')) {
        assert!(notices.contains(flag), "{flag}: {notices}");
    }
    assert!(notices.contains("context 64"), "{notices}");
}

#[test]
fn a_cache_type_that_is_missing_takes_the_next_wider() {
    let scores = |flags| run().flags("--n-probs 1").flags(flags).succeeds();
    let (wider, notices) = scores("-ctk q4_1 --cache-type-v=Q5_1");
    assert!(wider == scores("-ctk q8_0 -ctv q8_0").0 && wider != scores("").0);
    assert!(notices.contains("no q4_1 cache"), "{notices}");
}

#[test]
fn all_refused_flags_are_reported_in_one_line() {
    for flag in [
        "-hff is",
        "--escape is",
        "-zzz is",
        "known: --control-vector",
    ] {
        run()
            .flags("-hff a.gguf --escape -zzz --control-vector x")
            .fails(2, flag);
    }
}

#[test]
fn a_variable_stands_for_a_flag_that_is_not_given() {
    let (text, notices) = kiln("run", "--raw")
        .flags("-p hello --temp 0 -n 6")
        .env("LLAMA_ARG_MODEL", data("zoo/llama.gguf"))
        .env("LLAMA_ARG_N_PREDICT", "1")
        .env("LLAMA_ARG_CTX_SIZE", "77")
        .env("LLAMA_ARG_DEVICE", "none")
        .env("LLAMA_ARG_PORT", "1")
        .env("LLAMA_ARG_RPC", "x")
        .succeeds();
    assert_eq!(text, run().env("LLAMA_ARG_MODEL", "missing.gguf").stdout());
    assert!(
        notices.contains("context 77") && notices.contains("LLAMA_ARG_RPC"),
        "{notices}"
    );
    run().env("LLAMA_ARG_TOP_K", "many").fails(2, "LLAMA_ARG_");
}

#[test]
fn offline_nothing_is_downloaded() {
    kiln("run", "owner/absent")
        .flags("-p hello --offline")
        .fails(1, "offline");
}

#[test]
fn bench_runs_each_combination_of_its_lists() {
    let bench = kiln("bench", data("zoo/llama.gguf")).flags("--device cpu -r 1 -fa 0,1 -o json");
    let rows: Vec<Value> =
        serde_json::from_str(&bench.flags("-p 4-8*2 -n 2 -d 0,3 -t 1,2").stdout()).unwrap();
    let settings = |row: &Value| {
        ["n_threads", "n_depth", "n_prompt", "n_gen"].map(|name| row[name].as_u64().unwrap())
    };
    let mut expected = Vec::new();
    for (threads, depth) in [(1, 0), (1, 3), (2, 0), (2, 3)] {
        expected.extend([
            [threads, depth, 4, 0],
            [threads, depth, 8, 0],
            [threads, depth, 0, 2],
        ]);
    }
    assert_eq!(Vec::from_iter(rows.iter().map(settings)), expected);
    assert!(rows.iter().all(|row| row["avg_ts"].as_f64() > Some(0.0)));
}

#[test]
fn stdin_joins_the_prompt_only_when_asked_to() {
    let (alone, notices) = run().input("world").succeeds();
    assert!(
        alone == run().stdout() && notices.contains("-f -"),
        "{notices}"
    );
    let (joined, notices) = run().flags("-f - --n-probs 1").input("world\n").succeeds();
    assert_eq!(
        joined,
        run().flags("--n-probs 1 -p").arg("world\n\nhello").stdout()
    );
    assert!(!notices.contains("-f -") && !run().input("").succeeds().1.contains("-f -"));
}

#[test]
fn a_model_s_control_characters_do_not_reach_a_notice() {
    let (_, notices) = run()
        .arg("-ot")
        .arg("\x1b]0;x\x07=CPU")
        .arg("--override-kv")
        .arg("\x1bc=int:1")
        .succeeds();
    assert!(
        notices.contains("no effect") && !notices.contains(['\x1b', '\x07']),
        "{notices:?}"
    );
}

#[cfg(unix)]
#[test]
fn a_signal_leaves_no_temporary_file() {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    for signal in [libc::SIGTERM, libc::SIGHUP] {
        let folder = tempfile::tempdir().unwrap();
        // Writing these embeddings takes far longer than the test waits.
        let mut embed =
            kiln("embed", data("zoo/llama.gguf")).flags("--device cpu -t 1 -f /dev/stdin -o");
        embed = embed
            .arg(folder.path().join("out.npy"))
            .input(format!("{}\n", "a ".repeat(60)).repeat(20_000));
        // The child would inherit a signal that is ignored, as under `nohup`.
        // SAFETY: `signal` is async-signal-safe.
        unsafe {
            embed.0.pre_exec(move || {
                libc::signal(signal, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = embed.0.spawn().unwrap();
        while folder.path().read_dir().unwrap().count() == 0 {
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        // SAFETY: it takes no pointer, and the child has not been waited for.
        unsafe { libc::kill(child.id() as i32, signal) };
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
