//! A conversation with its settings, and its file: `docs/chat.md` describes that.

use std::path::Path;

use kiln_base::{Error, Result, files};
use kiln_text::{Message, sample};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const FORMAT: &str = "kiln-conversation";
/// Version 2 adds pictures and sounds. A conversation without any is still written as version 1, which
/// an earlier Kiln opens.
const VERSION: u64 = 2;
/// This holds the largest picture or sound, in base64.
const MAX_BYTES: usize = 512 << 20;

/// A conversation. Its settings are those that `/set` changed, and take precedence over the flags.
#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub sampling: sample::Settings,
    pub max_tokens: Option<usize>,
    pub template_arguments: Map<String, Value>,
}

/// The file's form. Messages are in OpenAI's form, and sampling settings have the names of a
/// request's fields.
#[derive(Serialize, Deserialize)]
struct SavedChat {
    #[serde(default)]
    format: String,
    #[serde(default)]
    version: u64,
    messages: Vec<Message>,
    #[serde(default)]
    sampling: sample::Settings,
    /// The most tokens of a reply, or -1 for no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    max_tokens: Option<i64>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    chat_template_kwargs: Map<String, Value>,
}

impl Chat {
    pub fn system(&self) -> Option<&str> {
        let first = self.messages.first().filter(|it| it.role == "system");
        first.map(|message| message.content.as_str())
    }

    /// Sets the system message. An empty text removes it.
    pub fn set_system(&mut self, text: &str) {
        let new = (!text.is_empty()).then(|| Message::new("system", text));
        self.messages.splice(..self.system().iter().len(), new);
    }

    pub fn load(path: &Path) -> Result<Self> {
        let refuse = |fault: String| Error::Input(format!("{} {fault}", path.display()));
        let other = |fault| {
            refuse(format!(
                "is not a conversation ({fault}); give one from /save"
            ))
        };
        let mut json: Value = serde_json::from_str(&read(path)?).map_err(other)?;
        if json["format"] == FORMAT && json["version"].as_u64().is_some_and(|it| it > VERSION) {
            return Err(refuse("needs a newer Kiln; update".into()));
        }
        // The settings go through `set`, so that an edited file may use any name that /set takes,
        // and no other.
        let mut sampling = sample::Settings::default();
        let given = json.get_mut("sampling").and_then(Value::as_object_mut);
        for (name, value) in given.map(std::mem::take).unwrap_or_default() {
            if !value.is_null() {
                (sampling.set(&name, &value.to_string()))
                    .map_err(|fault| refuse(format!("has a bad setting: {fault}")))?;
            }
        }
        let file: SavedChat = serde_json::from_value(json).map_err(other)?;
        Ok(Self {
            messages: file.messages,
            sampling,
            max_tokens: (file.max_tokens).map(|count| count.try_into().unwrap_or(usize::MAX)),
            template_arguments: file.chat_template_kwargs,
        })
    }

    /// Saves the conversation. It may replace a saved conversation, but no other file.
    pub fn save(&self, path: &Path) -> Result<()> {
        let is_conversation = || {
            let json = serde_json::from_str::<Value>(&read(path).unwrap_or_default());
            json.is_ok_and(|json| json["format"] == FORMAT)
        };
        if path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0) && !is_conversation() {
            let path = path.display();
            return Err(Error::Input(format!(
                "{path} is some other file; choose another name"
            )));
        }
        let has_media = self.messages.iter().any(|it| !it.media.is_empty());
        let file = SavedChat {
            format: FORMAT.into(),
            version: if has_media { VERSION } else { 1 },
            messages: self.messages.clone(),
            sampling: self.sampling.clone(),
            max_tokens: self.max_tokens.map(|count| count.try_into().unwrap_or(-1)),
            chat_template_kwargs: self.template_arguments.clone(),
        };
        let json = serde_json::to_string_pretty(&file);
        let json = json.map_err(|error| Error::io("write", path)(error.into()))? + "\n";
        if json.len() > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            return Err(Error::Input(format!(
                "the conversation takes over {limit} MiB, too much to load again; /undo a large file"
            )));
        }
        files::replace(path, |out| {
            (out.write_all(json.as_bytes())).map_err(Error::io("write", path))
        })
    }
}

fn read(path: &Path) -> Result<String> {
    match files::read_at_most(path, MAX_BYTES + 1)? {
        bytes if bytes.len() <= MAX_BYTES => kiln_base::encoding::decode_user_file(&bytes),
        _ => Err(Error::Input(format!(
            "{} is over {} MiB; give a conversation from /save",
            path.display(),
            MAX_BYTES >> 20
        ))),
    }
}

#[test]
fn a_file_names_its_settings_as_the_set_command_does() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |sampling: &str| {
        std::fs::write(
            &file,
            format!(r#"{{"messages": [], "sampling": {sampling}}}"#),
        )
        .unwrap();
        Chat::load(file.path()).map(|chat| chat.sampling)
    };
    let sampling = load(r#"{"temp": 0.1, "top_k": 3, "seed": null}"#).unwrap();
    assert_eq!((sampling.temperature, sampling.top_k), (Some(0.1), Some(3)));
    let error = load(r#"{"warmth": 1}"#).unwrap_err().to_string();
    assert!(error.contains("`warmth` is not a setting"), "{error}");
}
