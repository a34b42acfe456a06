//! The files that give models their settings: a Modelfile with its Go template, and presets.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use kiln_base::Result;
use kiln_store::{Modelfile, Presets};
use kiln_text::{ChatTemplate, Tokenizer, fixtures, samples};

use super::Reached;

static TOKENIZER: LazyLock<Arc<Tokenizer>> =
    LazyLock::new(|| Arc::new(fixtures::with_control(&["<|im_start|>", "<|im_end|>"])));

pub fn run(_: u8, source: &[u8], reached: &mut Reached) -> Result<()> {
    let text = String::from_utf8_lossy(source);
    if Presets::parse(&text).is_ok() {
        *reached = Reached::Parsed;
    }
    let modelfile = Modelfile::parse(&text)?;
    *reached = Reached::Parsed;
    std::hint::black_box(modelfile.to_string());
    crate::load::check_settings(&modelfile.settings)?;
    if let Some(source) = &modelfile.settings.template {
        let (template, (mut chat, _)) = (ChatTemplate::go(source)?, samples::lettered("suctau"));
        template.fill_in(&TOKENIZER, "a", "b")?;
        chat.tools = samples::tools();
        template.prepare(&TOKENIZER, &chat)?;
        *reached = Reached::Used;
    }
    Ok(())
}

pub fn seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/modelfiles");
    let files = fs::read_dir(folder).expect("the tests' data");
    let mut seeds = Vec::from_iter(files.flatten().flat_map(|file| fs::read(file.path())));
    seeds.sort();
    seeds.push("version = 1\n[*]\nc = 8 ; all\n[a/b:Q8_0]\nmodel = m.gguf\n".into());
    (0..).zip(seeds).collect()
}
