//! `kiln show`

use std::ffi::OsString;
use std::fmt::Write;

use kiln_engine::models;
use kiln_formats::gguf::Metadata;
use kiln_store::{DamagedModel, ModelSettings, Modelfile};
use kiln_text::ChatTemplate;

use super::options::ModelArg;
use super::progress::Bars;
use super::{Outcome, output};
use crate::load::StoredModel;

/// A summary shows this many lines of a text.
const SUMMARY_LINES: usize = 2;

#[derive(clap::Args)]
pub struct ShowCommand {
    /// Any model that `kiln run` takes
    #[arg(value_name = "MODEL")]
    model: OsString,
    /// Print a Modelfile that makes the model again
    #[arg(long, group = "part")]
    modelfile: bool,
    /// Print only the chat template that is used
    #[arg(long, group = "part")]
    template: bool,
    /// Print only the system message
    #[arg(long, group = "part")]
    system: bool,
    /// Print only the parameters
    #[arg(long, group = "part")]
    parameters: bool,
    /// Print only the licence
    #[arg(long, group = "part")]
    license: bool,
}

impl ShowCommand {
    pub fn run(self) -> Outcome {
        let (model, bars) = (ModelArg::named(&self.model), Bars::default());
        let (stored, metadata) = match self.damaged() {
            Some(stored) => (stored, None),
            None => (model.source()?.locate(&bars)?, Some(model.metadata()?)),
        };
        let settings = stored.settings.clone().unwrap_or_default();
        output::print(if self.modelfile {
            Modelfile::of(&stored.files, settings).to_string()
        } else if let Some(metadata) = metadata.as_ref().filter(|_| self.template) {
            let template = stored.template(metadata, &bars)?;
            template.as_ref().map_or("", ChatTemplate::source).into()
        } else if self.template {
            settings.template.unwrap_or_default()
        } else if self.system {
            settings.system.unwrap_or_default()
        } else if self.parameters {
            parameters(&settings).join("\n")
        } else if self.license {
            settings.license.join("\n")
        } else {
            summary(&stored, &settings, metadata.as_ref())
        })
    }

    /// A model whose weights have changed is still shown, so that it can be created again.
    fn damaged(&self) -> Option<StoredModel> {
        let name = (self.model.to_str()).filter(|it| !kiln_store::is_model(it.as_ref()))?;
        let DamagedModel { model, error } = DamagedModel::find(name)?;
        note!("warning: {error}");
        Some(StoredModel {
            settings: model.record.as_ref().map(|it| it.settings.clone()),
            files: model,
        })
    }
}

fn parameters(settings: &ModelSettings) -> Vec<String> {
    let values = settings.parameter_values();
    values
        .map(|(name, value)| format!("{name:18} {value}"))
        .collect()
}

fn summary(stored: &StoredModel, settings: &ModelSettings, metadata: Option<&Metadata>) -> String {
    let (files, record) = (&stored.files, stored.files.record.as_ref());
    let renderer = settings.renderer.as_ref();
    let template = metadata.map(
        |metadata| match stored.template(metadata, &Bars::default()) {
            Ok(None) => "none",
            Ok(Some(it)) if it.is_assumed() => "none; a chat gets its family's",
            Ok(Some(it)) if Some(it.source()) == settings.template.as_deref() => "its Go template",
            Ok(Some(_)) if renderer.is_some_and(|it| ChatTemplate::has_renderer(it, metadata)) => {
                "built in"
            }
            Ok(Some(_)) => "Jinja, from its file or for its family",
            Err(_) => "one that cannot be used",
        },
    );
    let count = |files: &[_]| (!files.is_empty()).then(|| files.len().to_string());
    let facts = [
        ("name", record.map(|it| it.name.clone())),
        ("id", record.map(|it| it.id.chars().take(12).collect())),
        ("made from", settings.parent.clone()),
        (
            "architecture",
            metadata
                .and_then(|it| models::architecture(it).ok())
                .map(String::from),
        ),
        (
            "trained context",
            metadata
                .and_then(|it| models::trained_context(it).ok())
                .map(|it| it.to_string()),
        ),
        ("template", template.map(String::from)),
        ("renderer", renderer.cloned()),
        ("adapters", count(&files.adapters)),
        ("projectors", count(&files.projectors)),
        ("file", Some(files.path.display().to_string())),
    ];
    let facts = facts
        .into_iter()
        .filter_map(|(name, it)| Some(format!("{name:18} {}", it?)));
    let message = |it: &serde_json::Value| {
        format!(
            "{:18} {}",
            it["role"].as_str().unwrap_or_default(),
            it["content"]
        )
    };
    let sections: [(_, Vec<_>); 5] = [
        ("Model", facts.collect()),
        ("Parameters", parameters(settings)),
        (
            "System",
            beginning(settings.system.as_deref().unwrap_or_default()),
        ),
        ("Messages", settings.messages.iter().map(message).collect()),
        (
            "Licence",
            settings
                .license
                .iter()
                .flat_map(|it| beginning(it))
                .collect(),
        ),
    ];
    let mut text = String::new();
    for (title, lines) in sections.iter().filter(|(_, lines)| !lines.is_empty()) {
        let _ = writeln!(text, "{title}\n  {}", lines.join("\n  "));
    }
    text
}

fn beginning(text: &str) -> Vec<String> {
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let mut shown = Vec::from_iter(lines.by_ref().take(SUMMARY_LINES).map(String::from));
    shown.extend(lines.next().map(|_| "...".into()));
    shown
}
