//! The flags that add LoRA adapters to a model.

use std::path::PathBuf;

use super::{Failure, Outcome};

#[derive(clap::Args, Clone, Default)]
pub struct LoraArgs {
    /// A LoRA adapter in GGUF; may be repeated
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    lora: Vec<PathBuf>,
    /// The same, with its strength
    #[arg(
        long,
        value_name = "FILE:SCALE",
        value_delimiter = ',',
        hide_short_help = true
    )]
    lora_scaled: Vec<String>,
    /// Load the adapters with a strength of 0, for requests to raise
    #[arg(long, hide_short_help = true)]
    lora_init_without_apply: bool,
}

/// Hides these flags from the help of a command that does not run its model.
pub fn hide(command: clap::Command) -> clap::Command {
    let hide = |command: clap::Command, id| command.mut_arg(id, |flag| flag.hide(true));
    ["lora", "lora_scaled", "lora_init_without_apply"]
        .into_iter()
        .fold(command, hide)
}

impl LoraArgs {
    /// Each adapter's file and scale.
    pub fn files(&self) -> Outcome<Vec<(PathBuf, f32)>> {
        let mut adapters: Vec<_> = self.lora.iter().map(|path| (path.clone(), 1.0)).collect();
        for given in &self.lora_scaled {
            let parts = given.rsplit_once(':');
            let parts = parts.and_then(|(path, scale)| Some((path, scale.parse::<f32>().ok()?)));
            let (path, scale) = parts
                .filter(|(_, scale)| scale.is_finite())
                .ok_or_else(|| {
                    Failure::Usage(
                        "give --lora-scaled a file and a number, as in a.gguf:0.5".into(),
                    )
                })?;
            adapters.push((path.into(), scale));
        }
        if self.lora_init_without_apply {
            adapters.iter_mut().for_each(|(_, scale)| *scale = 0.0);
        }
        Ok(adapters)
    }

    /// Refuses any adapter, for a command that concerns only the model's file.
    pub fn refuse(&self) -> Outcome {
        match self.lora.is_empty() && self.lora_scaled.is_empty() {
            true => Ok(()),
            false => Err(Failure::Usage(
                "an adapter is applied as the model runs; give it to `run`, `chat` or `serve`"
                    .into(),
            )),
        }
    }
}
