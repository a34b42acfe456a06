//! `kiln logits`

use std::path::PathBuf;
use std::sync::Arc;

use kiln_base::{Error, files};
use kiln_engine::media::{Encoder, PromptMedia};
use kiln_engine::runtime::Runtime;
use kiln_ir::Bounds;
use kiln_text::Part;

use super::device_args::DeviceArgs;
use super::media_args::{MediaArgs, ProjectorArgs};
use super::options::{ModelArg, TokenizerArgs, batch_size};
use super::progress::Bars;
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct LogitsCommand {
    #[command(flatten)]
    model: ModelArg,
    /// Token ids, with commas between them
    #[arg(
        long,
        required_unless_present = "prompt",
        value_delimiter = ',',
        value_name = "IDS"
    )]
    #[arg(conflicts_with_all = ["prompt", "image", "audio", "media"])]
    tokens: Vec<u32>,
    /// A text instead, in which each <__media__> stands for the next file
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Feed this many tokens a step [default: 512]
    #[arg(long, value_name = "N", value_parser = batch_size())]
    batch: Option<usize>,
    /// The file to write: f32 [positions, vocabulary]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    projector: ProjectorArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

impl LogitsCommand {
    pub fn run(self) -> Outcome {
        output::refuse_to_replace_a_model(&self.output)?;
        let (files, bars) = (self.media.read()?, Bars::default());
        let mut source = self.model.source()?;
        source.media = self.projector.options();
        source.media.is_needed = Some(!files.is_empty());
        let (model, stored) = source.compile_stored(!self.device.no_fuse, &bars)?;
        let mut model = model.generative()?;
        let reader = source.media.join(&mut model, &stored.files, &bars)?;

        let mut sizes = self.device.sizes();
        let (tokens, media) = match &self.prompt {
            Some(text) => {
                let reading = reader.reading(sizes.wanted_context(&model));
                let tokenizer = self.tokenizer.load(&model.metadata)?;
                let tokens = tokenizer.encode_parts(&Part::list(text, files)?, &reading)?;
                let media = reading.finish(&tokens);
                (tokens, media)
            }
            None => (self.tokens, PromptMedia::default()),
        };
        let spans = media.spans().map(|span| span.len());
        let step = spans.fold(self.batch.unwrap_or(sizes.step.tokens), usize::max);
        sizes.longest = Some(tokens.len());
        sizes.step = Bounds {
            tokens: step,
            outputs: step,
        };
        let projector = reader.projector();
        let devices = Arc::new(self.device.open_with(&model, projector.map(|it| &**it))?);
        let mut runtime = Runtime::load(&model, &devices, &sizes, &bars)?;
        if let Some(projector) = projector {
            Encoder::new(projector.clone(), devices).encode(&media)?;
        }

        let (mut sequence, feed) = (runtime.begin()?, media.feed(&tokens, 0));
        Ok(files::replace(&self.output, |file| {
            let mut write = |bytes: &[u8]| {
                file.write_all(bytes)
                    .map_err(Error::io("write", &self.output))
            };
            write(&output::npy_header(&[tokens.len(), runtime.width()]))?;
            let feed = feed.to(&mut sequence, tokens.len());
            runtime.feed(feed, |row| write(bytemuck::cast_slice(row)))
        })?)
    }
}
