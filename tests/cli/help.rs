//! Help, completions, and what reaches a pipe.

use crate::support::{data, kiln};

#[test]
fn help_has_groups_and_examples() {
    let overview = kiln("--help", "").stdout();
    for part in [
        "Use a model:\n  run ",
        "Get models:\n  pull ",
        "Examples:\n  kiln run ",
    ] {
        assert!(overview.contains(part), "{overview}");
    }
    assert!(
        kiln("quantize", "--help")
            .stdout()
            .contains("Examples:\n  kiln quantize ")
    );
}

#[test]
fn no_color_wins_over_a_demand_for_colour() {
    let help = || kiln("run", "--help").env("CLICOLOR_FORCE", "1");
    assert!(help().env("NO_COLOR", "").stdout().contains('\x1b'));
    assert!(!help().env("NO_COLOR", "1").stdout().contains('\x1b'));
}

#[test]
fn a_pipe_gets_no_progress_bar() {
    let folder = tempfile::tempdir().unwrap();
    let quantize = kiln("quantize", data("formats/f16.gguf")).arg(folder.path().join("q8.gguf"));
    let (stdout, stderr) = quantize.arg("Q8_0").succeeds();
    assert!(
        !(stdout + &stderr).contains(['\r', '\x1b', '█', '░']),
        "{stderr}"
    );
}

#[test]
fn every_shell_s_script_knows_the_flags() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        assert!(
            kiln("completions", shell).stdout().contains("cache-type-k"),
            "{shell}"
        );
    }
    kiln("completions", "dos").fails(2, "bash");
}

#[cfg(unix)]
#[test]
fn bash_completes_a_command_and_a_flag() {
    let script = kiln("completions", "bash").stdout();
    let complete = |words: &str| {
        let ask = format!(
            "{script}\nCOMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _kiln kiln ${{COMP_WORDS[COMP_CWORD]}} ${{COMP_WORDS[COMP_CWORD - 1]}}; echo $COMPREPLY"
        );
        crate::support::Kiln(std::process::Command::new("bash"))
            .input(ask)
            .stdout()
    };
    assert_eq!(complete("kiln quan"), "quantize\n");
    assert_eq!(
        complete("kiln run --system-prompt-f"),
        "--system-prompt-file\n"
    );
}
