//! `kiln imatrix`

use std::path::PathBuf;

use kiln_base::files;
use kiln_engine::models::Output;
use kiln_store::quantize::imatrix::Imatrix;

use super::corpus::{CHUNK_HELP, CorpusArgs};
use super::device_args::DeviceArgs;
use super::options::ModelArg;
use super::{Failure, Outcome, output};
use crate::cli::evaluate::{self, Collector};

#[derive(clap::Args)]
#[command(mut_arg("ctx_size", |argument| argument.help(CHUNK_HELP)))]
pub struct ImatrixCommand {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    corpus: CorpusArgs,
    /// The file to write, for `kiln quantize --imatrix`
    #[arg(
        short,
        long,
        alias = "output-file",
        value_name = "FILE",
        default_value = "imatrix.gguf"
    )]
    output: PathBuf,
    /// Include the matrix that gives the logits
    #[arg(long)]
    process_output: bool,
    /// llama.cpp's flag for what Kiln does anyway.
    #[arg(long, hide = true)]
    no_ppl: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

impl ImatrixCommand {
    pub fn run(self) -> Outcome {
        if self.device.insists_on_a_gpu() {
            let fault = "importance is collected on the CPU; leave out --device";
            return Err(Failure::Usage(fault.into()));
        }
        self.check_output()?;
        // Stopping short of the logits saves the largest product, and leaves its matrix out.
        let last = if self.process_output {
            Output::Logits
        } else {
            Output::Embeddings
        };
        let model = self
            .model
            .compile(false)?
            .generative()?
            .with_signature(last)?;
        let corpus = self.corpus.load(&model.metadata)?;
        let sizes = evaluate::sizes(self.device.sizes());
        let mut collector = Collector::load(&model, &sizes, self.device.threads())?;
        corpus.read(collector.chunk_len(), |chunk, _| collector.read(chunk))?;
        let collected = collector.finish();
        collected.write(&self.output, &self.corpus.file)?;

        let counts = collected.tallies.values().flat_map(|tally| &tally.counts);
        if let unused @ 1.. = counts.filter(|&&count| count == 0.0).count() {
            note!(
                "warning: the text never reached {unused} of the experts' matrices; a longer one may"
            );
        }
        let (tensors, tokens) = (
            collected.tallies.len(),
            collected.chunks * collected.chunk_len,
        );
        output::print(format!(
            "{}: {tensors} tensors, {tokens} tokens",
            self.output.display()
        ))
    }

    /// Checks that the output can be written, before work that can take hours.
    fn check_output(&self) -> Outcome {
        files::refuse_to_replace([&*self.corpus.file], &self.output)?;
        if Imatrix::read(&self.output).is_err() {
            output::refuse_to_replace_a_model(&self.output)?;
        }
        kiln_formats::gguf::check_output(&self.output)?;
        Ok(())
    }
}
