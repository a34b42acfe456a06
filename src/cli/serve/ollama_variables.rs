//! The `OLLAMA_*` variables of `ollama serve`, which `--ollama` reads as flags that were not given.

use kiln_base::quoted;

use crate::cli::compat::{CommandLine, Setting};
use crate::cli::{Failure, Outcome};

pub const PORT: u16 = 11434;
const CONTEXT: &str = "OLLAMA_CONTEXT_LENGTH";

/// These are read elsewhere, or are for Ollama's command line, or ask for what Kiln does anyway.
const QUIET: &str = "CONTEXT_LENGTH MODELS REGISTRY GO_TEMPLATE NO_CLOUD NOHISTORY EDITOR \
                     FLASH_ATTENTION VULKAN NOPRUNE";

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    // As in Ollama, since Windows keeps the quotes that were typed around a value.
    let value = value.trim().trim_matches(['"', '\'']);
    (!value.is_empty()).then(|| value.into())
}

fn invalid(name: &str, value: &str, remedy: &str) -> Failure {
    Failure::Usage(format!("{name} cannot be {}; use {remedy}", quoted(value)))
}

/// The context for models that store none. Unlike `-c`, it yields to a model's and to a request's.
pub fn context() -> Outcome<Option<usize>> {
    let parse = |it: String| {
        it.parse()
            .map_err(|_| invalid(CONTEXT, &it, "a whole number"))
    };
    Ok(variable(CONTEXT)
        .map(parse)
        .transpose()?
        .filter(|&tokens| tokens > 0))
}

pub fn settings(line: &mut CommandLine) -> Outcome<Vec<Setting>> {
    let Some(("serve", matches)) = line.matches.subcommand() else {
        return Ok(Vec::new());
    };
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names = Vec::from_iter(names.filter(|_| matches.get_flag("ollama")));
    names.sort();
    let mut settings = Vec::new();
    for name in names {
        let Some((short, value)) = name.strip_prefix("OLLAMA_").zip(variable(&name)) else {
            continue;
        };
        let mut add = |flag: &str, value: &str| {
            settings.push(Setting {
                label: name.clone(),
                flag: flag.into(),
                value: value.into(),
            })
        };
        match short {
            "HOST" => {
                let (host, port) = address(&value);
                add("--host", host);
                add("--port", &port);
            }
            "KEEP_ALIVE" => {
                let seconds = kiln_server::parse_duration(&value);
                let seconds = seconds.ok_or_else(|| invalid(&name, &value, "a time such as 5m"))?;
                add("--sleep-idle-seconds", &seconds.to_string());
            }
            "KV_CACHE_TYPE" => {
                add("--cache-type-k", &value.to_lowercase());
                add("--cache-type-v", &value.to_lowercase());
            }
            "ORIGINS" => add("--cors-origins", &value),
            "MAX_QUEUE" => add("--max-queue", &value),
            // 0 leaves the choice to the program.
            "NUM_PARALLEL" | "MAX_LOADED_MODELS" | "DEBUG" if value == "0" => {}
            "NUM_PARALLEL" => add("--parallel", &value),
            "MAX_LOADED_MODELS" => add("--models-max", &value),
            "DEBUG" if value.eq_ignore_ascii_case("false") => {}
            "DEBUG" => add("--verbose", "1"),
            _ if QUIET.split_whitespace().any(|quiet| quiet == short) => {}
            _ => line.notices.push(format!(
                "warning: {} is not supported, and is ignored",
                name.escape_debug()
            )),
        }
    }
    Ok(settings)
}

/// Reads `[SCHEME://]HOST[:PORT][/PATH]`, any part of which may be missing.
fn address(text: &str) -> (&str, String) {
    let (default_port, rest) = match text.split_once("://") {
        Some(("http", rest)) => (80, rest),
        Some(("https", rest)) => (443, rest),
        other => (PORT, other.map_or(text, |(_, rest)| rest)),
    };
    let authority = rest.split('/').next().unwrap_or_default();
    let is_host = |(host, _): &(&str, &str)| host.ends_with(']') || !host.contains(':');
    match authority.rsplit_once(':').filter(is_host) {
        // As in Go, a port alone is on every interface.
        Some(("", port)) => ("0.0.0.0", port.into()),
        Some((host, port)) => (host.trim_matches(['[', ']']), port.into()),
        None if authority.is_empty() => ("127.0.0.1", default_port.to_string()),
        None => (authority.trim_matches(['[', ']']), default_port.to_string()),
    }
}

#[test]
fn an_address_has_ollamas_defaults() {
    let cases = [
        ("0.0.0.0", "0.0.0.0", "11434"),
        (":1234", "0.0.0.0", "1234"),
        ("http://box", "box", "80"),
        ("https://box:8443/ollama", "box", "8443"),
        ("[::1]:81", "::1", "81"),
        ("[::1]", "::1", "11434"),
        ("::", "::", "11434"),
    ];
    for (text, host, port) in cases {
        assert_eq!(address(text), (host, port.into()), "{text}");
    }
}
