//! llama.cpp's flags: its single-dash spellings, and what to do about those that Kiln lacks.

use std::ffi::OsString;

use super::{Failure, Outcome};

/// llama.cpp's single-dash flags and their long forms. clap would read each as several one-letter
/// flags.
const SPELLINGS: &[(&str, &str)] = &[
    ("-hf", "--hf-repo"),
    ("-hfr", "--hf-repo"),
    ("-dev", "--device"),
    ("-ngl", "--gpu-layers"),
    ("-ub", "--ubatch-size"),
    ("-fa", "--flash-attn"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-tb", "--threads-batch"),
    ("-ts", "--tensor-split"),
    ("-cmoe", "--cpu-moe"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-sys", "--system-prompt"),
    ("-jf", "--json-schema-file"),
    ("-rea", "--reasoning"),
    ("-sysf", "--system-prompt-file"),
    ("-md", "--model-draft"),
    ("-hfd", "--model-draft"),
    ("-cram", "--cache-ram"),
    ("-np", "--parallel"),
    ("-to", "--timeout"),
    ("-cb", "--cont-batching"),
    ("-kvu", "--kv-unified"),
    ("-st", "--single-turn"),
    ("-no-cnv", "--raw"),
];

/// Flags for what Kiln does anyway. They are dropped, unless a command has a use for one.
const IMPLIED: &str = "--jinja --single-turn --no-display-prompt --no-warmup --mmap --metrics \
                       --no-context-shift --no-escape --ids --simple-io --no-perf --perf";

/// Flags that Kiln refuses, each group with its remedy.
#[rustfmt::skip]
const REFUSED: &[(&str, &str)] = &[
    ("-cnv --conversation -i --interactive", "use `kiln chat`"),
    ("--mlock --no-mmap --numa", "Kiln lays the weights out as it loads them; leave it out"),
    ("-mg --main-gpu -sm --split-mode", "name the GPUs, as in --device gpu:1,gpu:0; they split by layer"),
    ("-ot --override-tensor -nkvo --no-kv-offload", "place layers with -ngl, and experts with --n-cpu-moe"),
    ("-fit --fit -fitt --fit-target", "-ngl auto fits the model, within --vram-limit if that is given"),
    ("-hff --hf-file", "choose a file by its tag, as in owner/repo:Q4_K_M"),
    ("-hft --hf-token", "set HF_TOKEN"),
    ("-mu --model-url", "download the file and give its path"),
    ("--rope-scaling --rope-freq-base --rope-freq-scale", "RoPE follows the model's file"),
    ("-e --escape", "a prompt is taken as it is; write real line breaks, or use -f FILE"),
    ("--adaptive-target --adaptive-decay", "use --min-p or --mirostat"),
    ("--lora-init-without-apply", "an adapter is compiled into the model; leave it out"),
    ("--kl-divergence --kl-divergence-base", "give the reference model itself, with --kl-against"),
    ("--keep-split", "`kiln quantize` joins the parts into one file; leave it out"),
    ("-mm --mmproj", "Kiln runs text models only"),
];

/// Rewrites a command line for clap: respells llama.cpp's flags, and drops or refuses the rest.
pub fn translate(
    mut arguments: impl Iterator<Item = OsString>,
    kiln: &clap::Command,
) -> Outcome<Vec<OsString>> {
    let mut out = Vec::from_iter(arguments.next());
    let mut arguments = arguments.peekable();
    // Global flags may come before the command's name.
    let is_flag = |it: &OsString| it != "--" && it.as_encoded_bytes().starts_with(b"-");
    while let Some(flag) = arguments.next_if(is_flag) {
        let option = flag.to_str().and_then(|flag| find_option(kiln, flag));
        let has_value = option.is_some_and(|option| option.get_action().takes_values());
        out.push(flag);
        out.extend(arguments.next_if(|_| has_value));
    }
    if let Some(command) = arguments.peek().and_then(|name| kiln.find_subcommand(name)) {
        out.extend(arguments.next());
        while let Some(argument) = arguments.next_if(|argument| argument != "--") {
            let given = argument.to_str().unwrap_or_default();
            let spelling = SPELLINGS.iter().find(|(short, _)| *short == given);
            let flag = spelling.map_or(given, |(_, long)| long);
            let is_in = |flags: &str| flags.split_whitespace().any(|known| known == flag);
            let refuse = |remedy| {
                Err(Failure::Usage(format!(
                    "{given} is not supported: {remedy}"
                )))
            };
            if let Some(option) = find_option(command, flag) {
                out.push(flag.into());
                out.extend(arguments.next_if(|_| option.is_allow_hyphen_values_set()));
            } else if flag == "--flash-attn" {
                let setting = arguments
                    .next_if(|next| ["on", "auto", "1", "off", "0"].iter().any(|s| next == s));
                if setting.is_some_and(|setting| setting == "off" || setting == "0") {
                    return refuse("attention always runs that way; leave it out");
                }
            } else if let Some((_, remedy)) = REFUSED.iter().find(|(flags, _)| is_in(flags)) {
                return refuse(remedy);
            } else if is_in(IMPLIED) {
                continue;
            } else if is_single_dash_word(given) {
                return refuse("leave it out, or see --help");
            } else {
                out.push(argument);
            }
        }
    }
    Ok(out.into_iter().chain(arguments).collect())
}

fn find_option<'a>(command: &'a clap::Command, flag: &str) -> Option<&'a clap::Arg> {
    command.get_arguments().find(|option| {
        let aliases = option.get_all_aliases().into_iter().flatten();
        let mut longs = option.get_long().into_iter().chain(aliases);
        longs.any(|long| flag.strip_prefix("--") == Some(long))
            || option
                .get_short()
                .is_some_and(|short| flag == format!("-{short}"))
    })
}

/// Whether it looks like `-md`, which unlike `-t4` cannot be meant as a flag and its value.
fn is_single_dash_word(argument: &str) -> bool {
    let word = argument.strip_prefix('-').unwrap_or_default();
    word.len() > 1
        && !word.starts_with('-')
        && word.bytes().all(|b| b.is_ascii_lowercase() || b == b'-')
}
