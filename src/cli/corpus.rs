//! The text that `kiln perplexity` and `kiln imatrix` run a model over.

use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kiln_base::Result;
use kiln_formats::gguf::Metadata;
use kiln_text::EncodeOptions;

use super::Outcome;
use super::options::TokenizerArgs;
use crate::cli::evaluate;

/// The help of `-c` in these commands, where it sets the chunk length.
pub const CHUNK_HELP: &str = "The tokens in a chunk; 0 is the trained length [default: 512]";
const TEMPLATE: &str = "{wide_bar} {pos} / {len} chunks, {msg}{eta} left";

#[derive(clap::Args)]
pub struct CorpusArgs {
    /// The text, in UTF-8 or UTF-16
    #[arg(short, long)]
    pub file: PathBuf,
    /// The most chunks to read [default: all]
    #[arg(long, value_name = "N", value_parser = chunk_count, allow_negative_numbers = true)]
    chunks: Option<usize>,
    /// Turn the text of a control token into that token
    #[arg(long)]
    parse_special: bool,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
}

pub struct Corpus {
    tokens: Vec<u32>,
    bos: Option<u32>,
    most_chunks: usize,
}

fn chunk_count(text: &str) -> Result<usize, &'static str> {
    match text.parse() {
        Ok(count @ 1..) => Ok(count),
        _ if text == "-1" => Ok(usize::MAX),
        _ => Err("use a number from 1, or -1 for all"),
    }
}

impl CorpusArgs {
    pub fn load(&self, metadata: &Metadata) -> Outcome<Corpus> {
        let text = super::prompt::read_file(&self.file)?;
        // llama.cpp drops the final newline too, and the two have to see the same tokens.
        let text = text.strip_suffix('\n').unwrap_or(&text);
        let tokenizer = self.tokenizer.load(metadata)?;
        let options = EncodeOptions {
            add_special: true,
            parse_special: self.parse_special,
        };
        Ok(Corpus {
            tokens: tokenizer.encode(text.as_bytes(), options)?,
            bos: tokenizer.bos(),
            most_chunks: self.chunks.unwrap_or(usize::MAX),
        })
    }
}

impl Corpus {
    /// Passes on each chunk, with the progress bar. Returns how many there were.
    pub fn read(
        mut self,
        len: usize,
        mut each: impl FnMut(&[u32], &ProgressBar) -> Result<()>,
    ) -> Result<usize> {
        let mut chunks = evaluate::chunks(&mut self.tokens, len, self.bos)?;
        chunks.truncate(self.most_chunks);
        let bar = ProgressBar::new(chunks.len() as u64)
            .with_style(ProgressStyle::with_template(TEMPLATE).expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        bar.wrap_iter(chunks.iter())
            .try_for_each(|chunk| each(chunk, &bar))?;
        Ok(chunks.len())
    }
}
