//! Copies the chat template, or several named ones, into the metadata.

use std::path::Path;

use kiln_base::Result;
use kiln_formats::gguf::{Metadata, StringArray};
use serde::Deserialize;

use crate::convert::checkpoint::{CHAT_TEMPLATE, PROCESSOR_TEMPLATE};
use crate::convert::config::Config;
use crate::convert::text_file;

const KEY: &str = "tokenizer.chat_template";

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Many(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

pub fn describe(folder: &Path, settings: &Config, metadata: &mut Metadata) -> Result<()> {
    let file = folder.join(CHAT_TEMPLATE);
    // As in transformers, the files win over the setting.
    let templates = if file.exists() {
        Some(Templates::One(text_file::read(&file)?))
    } else {
        let processor = Config::read_optional(&folder.join(PROCESSOR_TEMPLATE))?;
        match processor.get("chat_template")? {
            None => settings.get("chat_template")?,
            templates => templates,
        }
    };
    match templates {
        None => {}
        Some(Templates::One(template)) => metadata.set(KEY, &*template),
        Some(Templates::Many(templates)) => {
            let mut others = StringArray::default();
            for NamedTemplate { name, template } in templates {
                if name == "default" {
                    metadata.set(KEY, &*template);
                } else {
                    metadata.set(format!("{KEY}.{name}"), &*template);
                    others.push(name.as_bytes());
                }
            }
            metadata.set("tokenizer.chat_templates", others);
        }
    }
    Ok(())
}
