//! `kiln create`

use std::path::{Path, PathBuf};

use kiln_base::{Error, files};
use kiln_store::quantize::Recipe;
use kiln_store::{Blueprint, Input, Modelfile, OllamaName};

use super::progress::Bars;
use super::{Outcome, output, prompt};

#[derive(clap::Args)]
pub struct CreateCommand {
    /// The new model's NAME[:TAG], which replaces any model of that name in Kiln's store
    #[arg(value_name = "NAME")]
    name: String,
    /// A Modelfile in Ollama's format
    #[arg(short, long, value_name = "FILE", default_value = "Modelfile")]
    file: PathBuf,
    /// Quantise the model, as to Q4_K_M [default: a GGUF as it is, and a checkpoint as F16]
    #[arg(short, long, value_name = "TYPE", value_parser = Recipe::from_name)]
    quantize: Option<Recipe>,
}

impl CreateCommand {
    pub fn run(self) -> Outcome {
        let (name, bars) = (OllamaName::for_new_model(&self.name)?, Bars::default());
        let in_file = |error| Error::Input(format!("{}: {error}", self.file.display()));
        let modelfile = Modelfile::parse(&prompt::read(&self.file)?).map_err(in_file)?;
        crate::load::check_settings(&modelfile.settings).map_err(in_file)?;
        for parameter in &modelfile.deprecated {
            note!("warning: like Ollama, Kiln leaves out the parameter {parameter}");
        }
        let path = |text: &String| self.path(text);
        let mut blueprint = Blueprint {
            adapters: modelfile
                .adapters
                .iter()
                .map(path)
                .map(Input::Path)
                .collect(),
            drafts: modelfile.drafts.iter().map(path).map(Input::Path).collect(),
            settings: modelfile.settings,
            quantize: self.quantize,
            ..Blueprint::default()
        };
        for from in &modelfile.from {
            // A file that only the working folder has is reported as missing beside the Modelfile.
            let is_path =
                path(from).exists() || Path::new(from).exists() || blueprint.base.is_some();
            match is_path {
                true => blueprint.inputs.push(Input::Path(path(from))),
                false => blueprint.base = Some(kiln_store::locate(from.as_ref(), false, &bars)?),
            }
        }
        kiln_store::create(&name, blueprint, &bars)?;
        output::print(format!("created {name}"))
    }

    /// A path in a Modelfile starts from the Modelfile's folder, or from the home folder.
    fn path(&self, text: &str) -> PathBuf {
        match (Path::new(text).strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => files::folder_of(&self.file).join(text),
        }
    }
}
