//! `kiln embed`

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use kiln_base::{Error, Result, files};
use kiln_engine::models::Pooling;
use kiln_engine::runtime::Runtime;
use kiln_engine::{Embedder, Passage};
use kiln_formats::gguf::Metadata;
use kiln_text::{EncodeOptions, PairFormat};

use super::device_args::DeviceArgs;
use super::options::{ModelArg, TokenizerArgs};
use super::prompt::{self, PromptArgs, PromptInput};
use super::{Failure, Outcome, output};

#[derive(clap::Args)]
pub struct EmbedCommand {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    prompt: PromptArgs,
    /// A text as token ids, with commas between them
    #[arg(long, value_delimiter = ',', value_name = "IDS")]
    tokens: Vec<u32>,
    /// Score how well each text answers this, with a reranker
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(conflicts_with = "tokens")]
    query: Option<String>,
    /// How a text's tokens become one vector [default: as the model says]
    #[arg(long, value_parser = super::options::pooling())]
    pooling: Option<Pooling>,
    /// Do not scale each embedding to a length of 1
    #[arg(long)]
    no_normalize: bool,
    /// Write f32 [width], or [lines, width] for a file [default: print a JSON array a line]
    #[arg(short, long, value_name = "OUT.npy")]
    output: Option<PathBuf>,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

impl EmbedCommand {
    pub fn run(mut self) -> Outcome {
        let texts = self.texts()?;
        if let Some(path) = &self.output {
            output::refuse_to_replace_a_model(path)?;
            files::refuse_to_replace(self.prompt.file.as_deref(), path)?;
        }
        let model = self.model.compile(!self.device.no_fuse)?;
        let pooling = self.pooling(model.pooling()?)?;
        let model = model.with_signature(pooling.input())?;
        let passages = match texts {
            Some(texts) => self.encode(&texts, &model.metadata)?,
            None => vec![single(std::mem::take(&mut self.tokens))],
        };

        let (normalize, sizes) = (!self.no_normalize, self.device.sizes());
        let embedder = Embedder::new(&model, pooling, normalize, &passages, sizes);
        let mut runtime = self.device.load(&model, &embedder.sizes)?;
        // A bad line is reported before any work, and not after an hour of it.
        for (line, passage) in (1..).zip(&passages) {
            let on_line = |fault: Error| match self.prompt.file {
                Some(_) => Error::Input(format!(
                    "line {line}: {}",
                    fault.explain(super::remedy::with_flags)
                )),
                None => fault,
            };
            runtime.check(0, &passage.tokens).map_err(on_line)?;
        }
        // Without pooling, the result has a row for each token.
        let (width, is_pooled) = (runtime.width(), pooling != Pooling::None);
        let shape = match (is_pooled, &self.prompt.file) {
            (true, None) => vec![width],
            (true, Some(_)) => vec![passages.len(), width],
            (false, _) => vec![passages.iter().map(|it| it.tokens.len()).sum(), width],
        };
        let print = |result: &[f32]| match is_pooled {
            true => print(result),
            false => print(Vec::from_iter(result.chunks(width))),
        };
        Ok(match &self.output {
            Some(path) => save(path, &shape, &embedder, &mut runtime, &passages),
            None => embedder.run(&mut runtime, &passages, print),
        }?)
    }

    /// Returns the texts to embed, or `None` if the input is token ids.
    fn texts(&mut self) -> Outcome<Option<Vec<String>>> {
        match (
            self.prompt.take_optional(&mut self.model)?,
            &self.tokens[..],
        ) {
            (Some(PromptInput::Text(text)), []) => Ok(Some(vec![prompt::unicode(text)?])),
            (Some(PromptInput::File(path)), []) => Ok(Some(read_lines(&path)?)),
            (None, [_, ..]) => Ok(None),
            _ => Err(Failure::Usage(
                "give a model and one input: -p TEXT, -f FILE or --tokens IDS".into(),
            )),
        }
    }

    fn pooling(&self, own: Option<Pooling>) -> Outcome<Pooling> {
        let implied = self.query.is_some().then_some(Pooling::Rank);
        let fault = match (self.pooling.or(implied).or(own), &self.query) {
            (None, _) => "the model does not say how to pool; give --pooling mean, cls or last",
            (Some(Pooling::Rank), None) if self.tokens.is_empty() => {
                "a reranker scores texts against a query; give one with --query"
            }
            (Some(Pooling::None | Pooling::Mean | Pooling::Cls | Pooling::Last), Some(_)) => {
                "--query is only for ranking; leave out --pooling"
            }
            (Some(pooling), _) => return Ok(pooling),
        };
        Err(Failure::Usage(fault.into()))
    }

    fn encode(&self, texts: &[String], metadata: &Metadata) -> Outcome<Vec<Passage>> {
        let (tokenizer, format) = (self.tokenizer.load(metadata)?, PairFormat::of(metadata)?);
        let options = EncodeOptions {
            add_special: true,
            parse_special: false,
        };
        let encode = |text: &String| match &self.query {
            None => tokenizer.encode(text.as_bytes(), options).map(single),
            Some(query) => {
                let (tokens, second_text) = format.encode(&tokenizer, query, text)?;
                Ok(Passage {
                    tokens,
                    second_text,
                })
            }
        };
        Ok(texts.iter().map(encode).collect::<Result<_>>()?)
    }
}

fn save(
    path: &Path,
    shape: &[usize],
    embedder: &Embedder,
    runtime: &mut Runtime,
    passages: &[Passage],
) -> Result<()> {
    files::replace(path, |file| {
        let mut write = |bytes: &[u8]| file.write_all(bytes).map_err(Error::io("write", path));
        write(&output::npy_header(shape))?;
        embedder.run(runtime, passages, |row| {
            write(bytemuck::cast_slice(row)).map(ControlFlow::Continue)
        })
    })
}

fn single(tokens: Vec<u32>) -> Passage {
    Passage {
        tokens,
        second_text: None,
    }
}

/// A blank line is a text too, so that row `n` of the result is line `n` of the file.
fn read_lines(path: &Path) -> Result<Vec<String>> {
    let text = super::prompt::read_file(path)?;
    if text.is_empty() {
        let fault = format!("{} is empty; put one text on each line", path.display());
        return Err(Error::Input(fault));
    }
    // A file with no LF at all may end its lines with CR.
    let text = if text.contains('\n') {
        text
    } else {
        text.replace('\r', "\n")
    };
    Ok(text.lines().map(str::to_owned).collect())
}

fn print(row: impl std::fmt::Debug) -> Result<ControlFlow<()>> {
    Ok(match output::stream(&format!("{row:?}\n"))? {
        true => ControlFlow::Continue(()),
        false => ControlFlow::Break(()),
    })
}
