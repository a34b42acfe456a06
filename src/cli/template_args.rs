//! The flags that choose a chat template and steer it.

use std::path::PathBuf;

use kiln_text::{ChatTemplate, Conversation};
use serde_json::{Map, Value};

use super::grammar_args::text_or_file;
use super::{Failure, Outcome};

#[derive(clap::Args)]
#[command(next_help_heading = "Chat template")]
pub struct TemplateArgs {
    /// A Jinja template to use in place of the model's, or a name such as chatml or llama3
    #[arg(long, value_name = "JINJA", conflicts_with = "chat_template_file")]
    chat_template: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// Variables for the template, as in {"enable_thinking": false}
    #[arg(long, value_name = "JSON")]
    chat_template_kwargs: Option<String>,
    /// Whether the model thinks first, if its template has the choice (also -rea)
    #[arg(long, value_parser = ["on", "off", "auto"], value_name = "WHETHER")]
    reasoning: Option<String>,
    /// How hard it thinks, if its template has the choice: low, medium, high...
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// Close the reasoning after this many tokens; 0 is also --reasoning off [default: -1, no limit]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    reasoning_budget: Option<i64>,
    /// What the model is made to write before such an end
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        hide_short_help = true
    )]
    pub reasoning_budget_message: Option<String>,
    /// `none` leaves the reasoning in the text, with its tags
    #[arg(long, value_parser = ["auto", "deepseek", "none"], value_name = "FORMAT")]
    reasoning_format: Option<String>,
}

impl TemplateArgs {
    /// For a command that will use no template, so that a wrong one is no error.
    pub fn ignore(&mut self) {
        (self.chat_template, self.chat_template_file) = (None, None);
    }

    /// The source of the template to use in place of the model's, if any.
    pub fn template(&self) -> Outcome<Option<String>> {
        match text_or_file(&self.chat_template, self.chat_template_file.as_deref())?.as_deref() {
            None => Ok(None),
            Some(source) if source.contains("{{") => Ok(Some(source.into())),
            Some(name) => ChatTemplate::named(name.trim())
                .map(|it| Some(it.into()))
                .ok_or_else(|| {
                    let names = Vec::from_iter(ChatTemplate::names()).join(", ");
                    Failure::Usage(format!(
                        "the chat template is not Jinja; give its source, or one of {names}"
                    ))
                }),
        }
    }

    pub fn reasoning_budget(&self) -> Option<usize> {
        self.reasoning_budget?.try_into().ok()
    }

    /// Returns a conversation with the template's arguments and no messages.
    pub fn conversation(&self) -> Outcome<Conversation> {
        let json = self.chat_template_kwargs.as_deref().unwrap_or("{}");
        let mut arguments: Map<String, Value> = serde_json::from_str(json).map_err(|error| {
            Failure::Usage(format!(
                "give --chat-template-kwargs a JSON object: {error}"
            ))
        })?;
        let thinks = match (self.reasoning.as_deref(), self.reasoning_budget) {
            (Some("off"), _) | (_, Some(0)) => Some(false),
            (Some("on"), _) => Some(true),
            _ => None,
        };
        let effort = self.reasoning_effort.clone().filter(|e| e != "default");
        arguments.extend(thinks.map(|thinks| ("enable_thinking".into(), thinks.into())));
        arguments.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        Ok(Conversation {
            arguments,
            raw_reasoning: self.reasoning_format.as_deref() == Some("none"),
            ..Conversation::default()
        })
    }
}
