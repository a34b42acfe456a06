//! `kiln logits`

use std::path::PathBuf;

use kiln_base::{Error, files};
use kiln_engine::runtime::Feed;
use kiln_ir::Bounds;

use super::device_args::DeviceArgs;
use super::options::{ModelArg, batch_size};
use super::{Outcome, output};

#[derive(clap::Args)]
pub struct LogitsCommand {
    #[command(flatten)]
    model: ModelArg,
    /// Token ids, with commas between them
    #[arg(long, required = true, value_delimiter = ',', value_name = "IDS")]
    tokens: Vec<u32>,
    /// Feed this many tokens a step [default: 512]
    #[arg(long, value_name = "N", value_parser = batch_size())]
    batch: Option<usize>,
    /// The file to write: f32 [tokens, vocabulary]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
}

impl LogitsCommand {
    pub fn run(self) -> Outcome {
        output::refuse_to_replace_a_model(&self.output)?;
        let model = self.model.compile(!self.device.no_fuse)?.generative()?;
        let count = self.tokens.len();
        let mut sizes = self.device.sizes();
        let tokens = self.batch.unwrap_or(sizes.step.tokens);
        (sizes.step, sizes.longest) = (
            Bounds {
                tokens,
                outputs: tokens,
            },
            Some(count),
        );
        let mut runtime = self.device.load(&model, &sizes)?;

        let mut sequence = runtime.begin()?;
        let feed = Feed::new(&mut sequence, &self.tokens, count);
        Ok(files::replace(&self.output, |file| {
            let mut write = |bytes: &[u8]| {
                file.write_all(bytes)
                    .map_err(Error::io("write", &self.output))
            };
            write(&output::npy_header(&[count, runtime.width()]))?;
            runtime.feed(feed, |row| write(bytemuck::cast_slice(row)))
        })?)
    }
}
