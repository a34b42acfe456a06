//! Pictures and sounds inside JSON, as the APIs send them: in base64, and never by reference.

use base64::Engine as _;
use base64::alphabet::STANDARD;
use base64::engine::GeneralPurpose;
use base64::engine::general_purpose::PAD_INDIFFERENT;
use kiln_base::media::{Media, MediaKind};
use kiln_base::quoted;
use kiln_media::{Container, Format};
use serde_json::{Value, json};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    PAD_INDIFFERENT.with_decode_allow_trailing_bits(true),
);

/// The types of the parts that may hold a file, in OpenAI's, Anthropic's and vLLM's APIs.
const PART_TYPES: &str =
    "image image_url input_image audio audio_url input_audio file input_file document";
/// The fields of such a part in which its data may be, directly or in one of [`DATA_FIELDS`].
const HOLDER_FIELDS: [&str; 5] = ["image_url", "audio_url", "input_audio", "file", "source"];
const DATA_FIELDS: [&str; 4] = ["data", "file_data", "url", "file_url"];

const NEVER_FETCHED: &str =
    "a URL, a path or a file's id is never fetched or opened; send the data itself, in base64";

/// Whether a field of this name may hold a file's data.
pub fn is_media_field(name: &str) -> bool {
    HOLDER_FIELDS.contains(&name)
        || DATA_FIELDS.contains(&name)
        || ["images", "multimodal_data"].contains(&name)
}

/// Reads base64 or a data URL. The content decides the kind, because clients label every picture as
/// JPEG, and Ollama's send sound as a picture.
pub fn decode_media(text: &str) -> Result<Media, String> {
    let text = text.trim();
    let is_data_url = (text.get(..5)).is_some_and(|it| it.eq_ignore_ascii_case("data:"));
    let data = match text.split_once(',') {
        Some((_, data)) if is_data_url => data,
        _ => text,
    };
    let bytes = BASE64.decode(data).or_else(|_| {
        // It may be in lines, as `base64` prints it, or in the alphabet for URLs.
        let usual = data.bytes().filter_map(|byte| match byte {
            b'-' => Some(b'+'),
            b'_' => Some(b'/'),
            _ => (!byte.is_ascii_whitespace()).then_some(byte),
        });
        BASE64.decode(Vec::from_iter(usual))
    });
    let media = bytes
        .map_err(|_| "the data is not valid base64; encode the whole file".to_owned())
        .and_then(|bytes| match kiln_media::identify(&bytes) {
            Ok(Format::Picture) => Ok(Media::new(MediaKind::Image, bytes)),
            Ok(Format::Sound) => Ok(Media::new(MediaKind::Audio, bytes)),
            Err(error) => Err(error.to_string()),
        });
    // This is asked last, since a JPEG's base64 starts with a slash, as a path does.
    media.map_err(|fault| match !is_data_url && is_reference(text) {
        true => NEVER_FETCHED.into(),
        false => fault,
    })
}

fn is_reference(text: &str) -> bool {
    const LONGEST_PATH: usize = 4096;
    let start = &text[..text.floor_char_boundary(LONGEST_PATH)];
    let is_path = text.starts_with('/') || text.contains(['.', '\\']);
    start.contains(':') || start == text && is_path
}

fn is_media_type(part: &Value) -> bool {
    PART_TYPES.split(' ').any(|known| part["type"] == known)
}

fn holders(part: &Value) -> impl Iterator<Item = &Value> {
    HOLDER_FIELDS.iter().map(|name| &part[name]).chain([part])
}

/// The data of a part whose type has a file.
pub(super) fn data_in_part(part: &Value) -> Option<&str> {
    let places = holders(part).flat_map(|it| DATA_FIELDS.iter().map(|name| &it[name]).chain([it]));
    let mut texts = places.filter_map(Value::as_str);
    texts.find(|data| !data.is_empty() && is_media_type(part))
}

pub(super) fn media_in_part(part: &Value) -> Result<Media, String> {
    let unreadable = |fault| {
        let kind = quoted(part["type"].as_str().unwrap_or_default());
        format!("a part of the type {kind} {fault}; send text, a picture or a sound")
    };
    match data_in_part(part) {
        Some(data) => decode_media(data),
        None if !is_media_type(part) => Err(unreadable("cannot be read")),
        None if holders(part).any(|it| it["file_id"].is_string()) => Err(NEVER_FETCHED.into()),
        None => Err(unreadable("has no data")),
    }
}

/// Writes a file as a part of a message, in OpenAI's form.
pub(super) fn part_for(media: &Media) -> Value {
    let format = Container::of(&media.bytes).map_or("unknown", Container::name);
    let (format, data) = (format.to_ascii_lowercase(), BASE64.encode(&media.bytes));
    match media.kind {
        MediaKind::Image => {
            let url = format!("data:image/{format};base64,{data}");
            json!({"type": "image_url", "image_url": {"url": url}})
        }
        MediaKind::Audio => {
            json!({"type": "input_audio", "input_audio": {"data": data, "format": format}})
        }
    }
}
