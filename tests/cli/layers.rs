//! Imports point one way. Tests are free to import anything.

use std::fs;
use std::path::{Path, PathBuf};

/// Any module may use these.
const BASE: &str = "error files parallel progress";

/// Each module, with the others that it may use. They are all above it, so there is no cycle.
const LAYERS: &[(&str, &str)] = &[
    ("error", ""),
    ("files", ""),
    ("parallel", ""),
    ("progress", ""),
    ("quant", ""),
    ("gguf", "quant"),
    ("backend", "quant"),
    ("models", "gguf quant"),
    ("compile", "backend gguf models"),
    ("plan", "backend compile gguf quant"),
    ("runtime", "backend compile models"),
    ("text", "gguf"),
    ("sample", "backend gguf text"),
    ("quantize", "gguf quant"),
    ("convert", "gguf quant quantize text"),
    ("evaluate", "backend compile quantize runtime"),
    ("hub", ""),
    ("store", "convert gguf hub quantize sample"),
    (
        "engine",
        "backend compile gguf models plan runtime sample store text",
    ),
    (
        "api",
        "backend engine models plan runtime sample store text",
    ),
    (
        "server",
        "backend engine gguf models plan quantize sample store text",
    ),
    (
        "cli",
        "backend compile engine evaluate gguf models plan quant quantize runtime sample server store text",
    ),
];

/// Crates, and the only places that may name them.
const CONFINED: &[(&str, &str)] = &[
    ("wgpu", "backend/gpu api/builder.rs lib.rs"),
    ("naga", "backend/gpu"),
    ("clap", "cli"),
    ("rustyline", "cli"),
    ("tokio", "server"),
    ("axum", "server"),
    ("ureq", "hub"),
];

/// The files under `folder` that are not tests, each without its comments and its tests.
fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if ["tests", "fuzz", "fixture", "fixtures", "samples", "mock"]
            .map(AsRef::as_ref)
            .contains(&path.file_stem().unwrap())
        {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text
                .lines()
                .take_while(|line| !["mod tests {", "#[test]"].contains(line));
            let code: Vec<_> = lines
                .filter(|line| !line.trim().starts_with("//"))
                .collect();
            found.push((path.strip_prefix("src").unwrap().into(), code.join("\n")));
        }
    }
    found
}

/// The modules that `crate::a::b` and `crate::{a, b}` name.
fn imports(code: &str) -> impl Iterator<Item = &str> {
    let is_end = |c: char| !(c.is_alphanumeric() || c == '_');
    code.split("crate::").skip(1).flat_map(move |rest| {
        let paths = rest
            .strip_prefix('{')
            .map(|list| list.split('}').next().unwrap().split(','));
        let paths = paths.map_or(vec![rest], Iterator::collect);
        paths
            .into_iter()
            .filter_map(move |path| path.trim().split(is_end).next())
    })
}

fn has(list: &str, word: &str) -> bool {
    list.split(' ').any(|item| item == word)
}

#[test]
fn a_module_uses_only_those_that_it_may() {
    for (index, (name, allowed)) in LAYERS.iter().enumerate() {
        let is_above = |other| LAYERS[..index].iter().any(|layer| layer.0 == other);
        assert!(allowed.split_whitespace().all(is_above), "{name}");
    }
    let mut checked = 0;
    for (path, code) in sources(Path::new("src")) {
        let own = Path::new(path.iter().next().unwrap()).file_stem().unwrap();
        if own == "lib" || own == "main" {
            continue;
        }
        let layer = LAYERS.iter().find(|(name, _)| own == *name);
        let (own, allowed) = layer.unwrap_or_else(|| panic!("add {own:?} to LAYERS"));
        for used in imports(&code) {
            assert!(
                used == *own || has(BASE, used) || has(allowed, used),
                "{path:?} uses {used}"
            );
            checked += 1;
        }
    }
    assert!(checked > 500, "only {checked} imports were found");
}

#[test]
fn a_heavy_crate_stays_in_its_module() {
    let sources = sources(Path::new("src"));
    for (name, places) in CONFINED {
        let mut users = (sources
            .iter()
            .filter(|(_, code)| code.contains(&format!("{name}::"))))
        .peekable();
        assert!(users.peek().is_some(), "nothing uses {name}");
        for (path, _) in users {
            assert!(
                places.split(' ').any(|place| path.starts_with(place)),
                "{path:?} uses {name}"
            );
        }
    }
}
