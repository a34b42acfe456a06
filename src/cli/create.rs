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
        for line in &modelfile.curly_lines {
            note!(
                "warning: the curly quotes on line {line} are a part of the value; to quote it, use \""
            );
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
            let base = if blueprint.base.is_some() || Input::has_weights(&path(from)) {
                None
            } else if path(from).exists() || Path::new(from).exists() {
                // A file's name is sent nowhere. One that only the working folder has is reported
                // as missing beside the Modelfile.
                kiln_store::find_stored(from)?
            } else {
                Some(kiln_store::locate(from.as_ref(), false, &bars)?)
            };
            match base {
                Some(_) => blueprint.base = base,
                None => blueprint.inputs.push(Input::Path(path(from))),
            }
        }
        kiln_store::create(&name, blueprint, &bars)?;
        if kiln_store::is_model(self.name.as_ref()) && self.name != name.to_string() {
            let given = &self.name;
            note!("warning: here {given} means the model at that path; call the new one {name}");
        }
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
