//! A GGUF's header: through lowering to a few steps, or through its tokenizer and template.

use std::path::PathBuf;
use std::sync::Arc;

use kiln_base::Result;
use kiln_engine::compile::Compiled;
use kiln_formats::gguf::{Gguf, MAGIC, Metadata};
use kiln_text::{ChatTemplate, EncodeOptions, Reply, Tokenizer, fixtures, samples};

use super::{FILLER, Reached, data, put, steps, temporary_folder};

/// The setting that chooses the tokenizer and the template over the graph.
const TEXT: u8 = 0x80;
/// The magic, the version and the number of tensors.
const PREAMBLE_BYTES: usize = 16;

pub fn run(settings: u8, header: &[u8], reached: &mut Reached) -> Result<()> {
    let folder = temporary_folder();
    let gguf = Gguf::open(&put(folder.path(), "model", &[header, &FILLER].concat()))?;
    *reached = Reached::Parsed;
    match settings & TEXT {
        0 => steps::run(settings, &Compiled::new(gguf, true)?, reached),
        _ => text(&gguf.metadata, reached),
    }
}

fn text(metadata: &Metadata, reached: &mut Reached) -> Result<()> {
    let tokenizer = Arc::new(Tokenizer::new(metadata, None)?);
    let options = EncodeOptions {
        add_special: true,
        parse_special: true,
    };
    let prompt = ["<s> The  cafe\u{301}'s 1234 ﬁ 字🦀\n".as_bytes(), b"\xff\0"].concat();
    let mut reply = Reply::plain(&tokenizer);
    for token in tokenizer.encode(&prompt, options)? {
        reply.push(token);
    }
    *reached = Reached::Used;
    if let Some(template) = ChatTemplate::from_metadata(metadata)? {
        template.prepare(&tokenizer, &samples::question())?;
    }
    Ok(())
}

/// The vocabulary is most of a small model's metadata, and would draw most of the mutations.
pub fn drop_vocabulary(metadata: &mut Metadata) {
    let lists = [
        "tokens",
        "merges",
        "scores",
        "token_type",
        "precompiled_charsmap",
    ];
    metadata.retain(|key| !lists.contains(&key.trim_start_matches("tokenizer.ggml.")));
}

pub fn seeds(models: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let graphs = (0..TEXT).cycle().zip(models).map(|(settings, path)| {
        let mut gguf = Gguf::open(path).expect("a test model");
        let header = gguf.headers().collect::<Vec<_>>().concat();
        let tensors = &header[PREAMBLE_BYTES + gguf.metadata.encode().len()..];
        drop_vocabulary(&mut gguf.metadata);
        let parts = [&header[..PREAMBLE_BYTES], &gguf.metadata.encode(), tensors];
        (settings, parts.concat())
    });
    let template = std::fs::read_to_string(data("chat/template.jinja")).expect("a template");
    let texts = fixtures::KINDS.map(|kind| {
        let mut metadata = fixtures::metadata(kind);
        metadata.set("tokenizer.chat_template", &*template);
        let parts = [MAGIC, &3u32.to_le_bytes()[..], &[0; 8], &metadata.encode()];
        (TEXT, parts.concat())
    });
    graphs.chain(texts).collect()
}
