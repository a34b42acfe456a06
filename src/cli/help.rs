//! What `--help` has beyond the flags: the commands in groups, and examples of each.

use std::fmt::Write;

/// A command's name, and its examples.
type CommandExamples = (&'static str, &'static [&'static str]);

#[rustfmt::skip]
const GROUPS: &[(&str, &[CommandExamples])] = &[
    ("Use a model", &[
        ("run", &[
            r#"run HuggingFaceTB/SmolLM2-135M-Instruct -p "What is the capital of France?""#,
            r#"run model.gguf --raw -p "Once upon a time" -n 64"#,
            r#"run model.gguf -f review.txt -sys "Is this praise?" --regex "Yes|No""#,
        ]),
        ("chat", &["chat model.gguf", r#"chat model.gguf -sys "Answer in French." -c 8192"#]),
        ("serve", &["serve model.gguf", "serve --ollama --allow-pull", "serve model.gguf -np 16 --api-key secret"]),
        ("batch", &["batch requests.jsonl -o results.jsonl", "batch requests.jsonl -o results.jsonl -m model.gguf -np 16"]),
        ("embed", &[
            r#"embed sentence-transformers/all-MiniLM-L6-v2 -p "A sentence""#,
            "embed sentence-transformers/all-MiniLM-L6-v2 -f lines.txt -o vectors.npy",
        ]),
    ]),
    ("Get models", &[
        ("pull", &["pull HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M", "pull llama3.2"]),
        ("list", &["list --json"]),
        ("create", &["create pirate -f Modelfile"]),
        ("cp", &["cp llama3.2 assistant"]),
        ("show", &["show llama3.2", "show llama3.2 --modelfile"]),
        ("rm", &["rm HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M"]),
    ]),
    ("Prepare a model", &[
        ("convert", &["convert checkpoint/ -o model-f16.gguf --type F16"]),
        ("quantize", &["quantize model-f16.gguf model-q4.gguf Q4_K_M"]),
        ("imatrix", &["imatrix model-f16.gguf -f text.txt -o imatrix.gguf"]),
        ("compile", &["compile model.gguf -o model.kiln --pack"]),
    ]),
    ("Measure and look inside", &[
        ("bench", &["bench model.gguf -p 128 -n 32", "bench --synthetic llama-1b --profile"]),
        ("perplexity", &["perplexity model-q4.gguf -f text.txt --kl-against model-f16.gguf"]),
        ("inspect", &["inspect model.gguf", "inspect model.kiln --verify"]),
        ("tokenize", &[r#"tokenize model.gguf -p "Hello, world""#]),
        ("logits", &["logits model.gguf --tokens 1,2,3 -o logits.npy"]),
        ("ir", &["ir model.gguf --after narrow", "ir model.gguf --emit memory"]),
    ]),
    ("This computer", &[
        ("devices", &["devices --json"]),
        ("completions", &["completions bash", "completions powershell"]),
    ]),
];

pub fn decorate(mut kiln: clap::Command) -> clap::Command {
    let styles = kiln.get_styles().clone();
    let (header, literal) = (styles.get_header(), styles.get_literal());
    let examples = |lines: &[&str]| {
        let lines: String = lines
            .iter()
            .map(|line| format!("\n  kiln {line}"))
            .collect();
        format!("{header}Examples:{header:#}{lines}")
    };
    let mut overview = String::new();
    for (title, commands) in GROUPS {
        let _ = writeln!(overview, "\n{header}{title}:{header:#}");
        for &(name, lines) in *commands {
            // A Cargo feature may have left this command out of the build.
            if let Some(about) = kiln
                .find_subcommand(name)
                .and_then(clap::Command::get_about)
            {
                let _ = writeln!(overview, "  {literal}{name:12}{literal:#} {about}");
                kiln = kiln.mut_subcommand(name, |command| command.after_help(examples(lines)));
            }
        }
    }
    let first = GROUPS[0].1.iter().take(2).map(|(_, lines)| lines[0]);
    let first = examples(&first.collect::<Vec<_>>());
    kiln.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n{overview}\n{header}Options:{header:#}\n{{options}}\n\n\
         {first}\n\n`kiln COMMAND --help` has each command's flags and examples.\n"
    ))
}

#[test]
fn every_command_has_a_group_and_examples_that_parse() {
    let kiln = super::command();
    for command in kiln.get_subcommands() {
        let mut entries = GROUPS.iter().flat_map(|(_, commands)| *commands);
        let (_, lines) = entries
            .find(|(name, _)| *name == command.get_name())
            .unwrap();
        for line in *lines {
            let words = line
                .split('"')
                .enumerate()
                .flat_map(|(index, part)| match index % 2 {
                    0 => part.split_whitespace().collect(),
                    _ => vec![part],
                });
            let arguments = ["kiln"].into_iter().chain(words).map(Into::into);
            let arguments = super::compat::translate(arguments, &kiln)
                .ok()
                .expect(line)
                .arguments;
            let matches = kiln.clone().try_get_matches_from(arguments).expect(line);
            assert_eq!(matches.subcommand_name(), Some(command.get_name()));
        }
    }
}
