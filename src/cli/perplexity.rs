//! `kiln perplexity`

use std::ffi::OsString;

use kiln_base::Error;
use kiln_engine::compile::Compiled;
use kiln_engine::runtime::{Runtime, Sizes};

use super::corpus::{CHUNK_HELP, CorpusArgs};
use super::device_args::DeviceArgs;
use super::options::ModelArg;
use super::{Outcome, output};
use crate::cli::evaluate::{self, Report, Scorer};

#[derive(clap::Args)]
#[command(mut_arg("ctx_size", |argument| argument.help(CHUNK_HELP)))]
pub struct PerplexityCommand {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    corpus: CorpusArgs,
    /// Also run this model, usually the unquantised one, and measure the distance from it
    #[arg(long, value_name = "MODEL")]
    kl_against: Option<OsString>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

impl PerplexityCommand {
    pub fn run(self) -> Outcome {
        let model = self.model.compile(!self.device.no_fuse)?.generative()?;
        let reference = self.reference(&model)?;
        let corpus = self.corpus.load(&model.metadata)?;

        let sizes = evaluate::sizes(self.device.sizes());
        let devices = self.device.open([&model].into_iter().chain(&reference))?;
        let bars = super::progress::Bars::default();
        let runtime = Runtime::load(&model, &devices, &sizes, &bars)?;
        let chunk_len = runtime.context();
        let sizes = Sizes {
            context: Some(chunk_len),
            ..sizes
        };
        let reference = reference
            .map(|model| Runtime::load(&model, &devices, &sizes, &bars))
            .transpose()?;

        let mut scorer = Scorer::new(runtime, reference, self.device.threads())?;
        let chunks = corpus.read(chunk_len, |chunk, bar| {
            scorer.read(chunk)?;
            bar.set_message(format!("perplexity {:.4}, ", scorer.perplexity().value));
            Ok(())
        })?;
        match self.json {
            true => output::print(format_args!("{:#}", serde_json::json!(scorer.report()))),
            false => output::print(table(&scorer.report(), chunks, chunk_len)),
        }
    }

    fn reference(&self, model: &Compiled) -> Outcome<Option<Compiled>> {
        let Some(name) = &self.kl_against else {
            return Ok(None);
        };
        let reference = ModelArg::named(name)
            .compile(!self.device.no_fuse)?
            .generative()?;
        let [ours, theirs] =
            [model, &reference].map(|it| it.metadata.value("tokenizer.ggml.tokens"));
        if ours != theirs {
            let name = name.display();
            let fault = format!("{name} has another vocabulary; compare files of one model");
            return Err(Error::Input(fault).into());
        }
        let mut formats = reference.gguf.tensors().iter().map(|tensor| tensor.format);
        if let Some(format) = formats.find(|format| format.block_len > 1) {
            note!(
                "warning: {} runs as {}, so the KL leaves out what that cost; give an F16 GGUF",
                name.display(),
                format.name.to_uppercase()
            );
        }
        Ok(Some(reference))
    }
}

fn table(report: &Report, chunks: usize, chunk_len: usize) -> String {
    let Report {
        tokens,
        perplexity,
        comparison,
    } = report;
    let mut table = format!(
        "scored          {tokens} tokens, from {chunks} x {chunk_len}\n\
         perplexity      {perplexity:.4}\n"
    );
    if let Some(it) = comparison {
        table += &format!(
            "of reference    {:.4}\n\
             KL divergence   {:.6}\n\
             99th percentile {:.6}\n\
             same top token  {:.2}%\n",
            it.reference_perplexity,
            it.kl,
            it.kl_99th_percentile,
            100.0 * it.same_top_token
        );
    }
    table
}
