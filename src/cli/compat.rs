//! llama.cpp's flags: its single-dash spellings, and what to do about those that Kiln lacks.

use std::ffi::OsString;

use super::{Failure, Outcome};

/// clap would read these as several one-letter flags.
const SPELLINGS: &[(&str, &str)] = &[
    ("-hf", "--hf-repo"),
    ("-hfr", "--hf-repo"),
    ("-dev", "--device"),
    ("-ngl", "--gpu-layers"),
    ("-ub", "--ubatch-size"),
    ("-fa", "--flash-attn"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-sys", "--system-prompt"),
    ("-st", "--single-turn"),
    ("-no-cnv", "--raw"),
];

const REFUSED: &[(&[&str], &str)] = &[
    (
        &["-cnv", "--conversation", "-i", "--interactive"],
        "`kiln run` answers one prompt",
    ),
    (
        &["--mlock", "--no-mmap", "--numa"],
        "Kiln places the weights in memory itself; leave it out",
    ),
    (
        &["-tb", "--threads-batch"],
        "-t sets the threads for prompts too",
    ),
    (
        &[
            "-mg",
            "--main-gpu",
            "-sm",
            "--split-mode",
            "-ts",
            "--tensor-split",
        ],
        "choose one GPU with --device gpu:N",
    ),
    (
        &["-hff", "--hf-file"],
        "choose a file by its tag, as in owner/repo:Q4_K_M",
    ),
    (&["-hft", "--hf-token"], "set HF_TOKEN"),
    (
        &["-mu", "--model-url"],
        "download the file and give its path",
    ),
    (
        &["--rope-scaling", "--rope-freq-base", "--rope-freq-scale"],
        "RoPE follows the model's file",
    ),
    (
        &["--chat-template"],
        "use the model's own template, or --raw with a prompt that you format",
    ),
    (
        &["--kl-divergence", "--kl-divergence-base"],
        "give the reference model itself, with --kl-against MODEL",
    ),
    (
        &["--keep-split"],
        "`kiln quantize` joins the parts into one file; leave it out",
    ),
    (&["--mmproj"], "Kiln runs text models only"),
];

pub fn translate(
    arguments: impl Iterator<Item = OsString>,
    kiln: &clap::Command,
) -> Outcome<Vec<OsString>> {
    let mut arguments: Vec<_> = arguments.collect();
    let Some(command) = arguments.get(1).and_then(|name| kiln.find_subcommand(name)) else {
        return Ok(arguments);
    };
    let takes_any_text = |flag: &str| {
        let mut options = command
            .get_arguments()
            .filter(|o| o.is_allow_hyphen_values_set());
        options.any(|option| {
            let (long, short) = (option.get_long(), option.get_short());
            long.is_some_and(|long| flag == format!("--{long}"))
                || short.is_some_and(|short| flag == format!("-{short}"))
        })
    };
    let mut is_value = false;
    for argument in arguments[2..]
        .iter_mut()
        .take_while(|argument| *argument != "--")
    {
        if std::mem::take(&mut is_value) {
            continue;
        }
        let mut flag = argument.to_str().unwrap_or_default().to_owned();
        if let Some((_, alternative)) = REFUSED.iter().find(|(flags, _)| flags.contains(&&*flag)) {
            return Err(Failure::Usage(format!(
                "{flag} is not supported: {alternative}"
            )));
        }
        if let Some(&(_, long)) = SPELLINGS.iter().find(|(short, _)| *short == flag) {
            (*argument, flag) = (long.into(), long.into());
        }
        is_value = takes_any_text(&flag);
    }
    Ok(arguments)
}
