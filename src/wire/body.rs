//! A request's JSON, parsed within limits, and the ways to read its fields.

use std::fmt;
use std::marker::PhantomData;

use http::StatusCode;
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, SeqAccess};
use serde_json::Value;

use crate::{ApiError, ApiResult, mend_surrogates};

/// Text costs far more than its size once it is tokenized, so it has a lower limit than files.
const MAX_TEXT_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;
/// A parsed value takes tens of bytes, however short its text was.
const MAX_VALUES: usize = 1 << 21;

pub struct Body {
    fields: Value,
    /// What the front end tells a request that brings a chat template.
    pub(crate) template_remedy: String,
}

impl Body {
    /// Reads any JSON value. `reserve` is asked for the bytes of its tree before that is built.
    pub fn new(
        bytes: Vec<u8>,
        template_remedy: String,
        reserve: impl FnOnce(usize) -> ApiResult<()>,
    ) -> ApiResult<Self> {
        let mut bytes = to_utf8(bytes)?;
        mend_surrogates(&mut bytes);
        let (fields, ()) = parse(&bytes, reserve)?;
        if bytes.len() > MAX_TEXT_BYTES && text_bytes(&fields) > MAX_TEXT_BYTES {
            let limit = MAX_TEXT_BYTES >> 20;
            return Err(too_large(format!(
                "has over {limit} MiB of text; send less"
            )));
        }
        Ok(Self {
            fields,
            template_remedy,
        })
    }

    /// Requires an object, and removes its fields that are null.
    pub fn into_object(mut self) -> ApiResult<Self> {
        let fields =
            (self.fields.as_object_mut()).ok_or_else(|| malformed("is not a JSON object"))?;
        fields.retain(|_, value| !value.is_null());
        fields.values_mut().for_each(make_whole);
        let options = fields.get_mut("options").and_then(Value::as_object_mut);
        options
            .into_iter()
            .flat_map(|it| it.values_mut())
            .for_each(make_whole);
        Ok(self)
    }

    pub fn is_array(&self) -> bool {
        self.fields.is_array()
    }

    /// Unknown fields are ignored, so several types can each take their part of one body.
    pub fn parse<T: DeserializeOwned>(&self) -> ApiResult<T> {
        read("", &self.fields)
    }

    /// Reads an optional field. `path` may name a nested one, as in `options.seed`.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> ApiResult<Option<T>> {
        for parent in path.match_indices('.').map(|(end, _)| &path[..end]) {
            if !matches!(self.at(parent), Value::Null | Value::Object(_)) {
                return Err(ApiError::invalid(parent, "expected an object"));
            }
        }
        match self.at(path) {
            Value::Null => Ok(None),
            value => read(path, value).map(Some),
        }
    }

    pub fn require<T: DeserializeOwned>(&self, path: &str) -> ApiResult<T> {
        self.get(path)?.ok_or_else(|| missing(path))
    }

    pub fn flag(&self, path: &str) -> ApiResult<bool> {
        Ok(self.get(path)?.unwrap_or(false))
    }

    pub fn at(&self, path: &str) -> &Value {
        path.split('.')
            .fold(&self.fields, |value, name| &value[name])
    }

    /// Refuses fields that would change the answer and that Kiln cannot honour. Each row has their
    /// names and the remedy. Clients routinely send such fields switched off, which is accepted.
    pub fn refuse(&self, rows: &[(&str, &str)]) -> ApiResult<()> {
        let is_on = |name: &&str| match self.at(name) {
            Value::Null => false,
            Value::Bool(on) => *on,
            Value::Number(number) => number.as_f64() > Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(_) => true,
        };
        rows.iter().try_for_each(
            |(names, remedy)| match names.split_whitespace().find(is_on) {
                Some(name) => Err(ApiError::invalid(
                    name,
                    format!("{name} is not supported; {remedy}"),
                )),
                None => Ok(()),
            },
        )
    }
}

/// Parses JSON within the limits, and returns it with what `reserve` gave for the bytes of its tree.
pub fn parse<R>(json: &[u8], reserve: impl FnOnce(usize) -> ApiResult<R>) -> ApiResult<(Value, R)> {
    let reservation = reserve(count_values(json)? * size_of::<Value>())?;
    let value =
        serde_json::from_slice(json).map_err(|error| malformed(format!("is not JSON: {error}")))?;
    Ok((value, reservation))
}

/// Parses JSON that did not come as a body, within a body's limits on its depth and its values.
pub fn parse_bounded(mut json: Vec<u8>) -> Result<Value, String> {
    mend_surrogates(&mut json);
    count_values(&json).map_err(|error| error.message().to_owned())?;
    serde_json::from_slice(&json).map_err(|error| {
        let fault = error.to_string().replace(" line 1 column", " column");
        format!("it is not JSON: {fault}; put one whole object on each line")
    })
}

/// Clients in languages with one type of number write `512.0` for a count.
fn make_whole(value: &mut Value) {
    let float = value.as_f64().filter(|_| value.is_f64());
    if let Some(number) = float.filter(|&it| it as i64 as f64 == it) {
        *value = (number as i64).into();
    }
}

pub fn malformed(fault: impl fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("the body {fault}"))
}

pub fn too_large(fault: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body {fault}"))
}

/// The bytes of all the strings, apart from those in the places where the APIs have files.
fn text_bytes(body: &Value) -> usize {
    fn count(value: &Value, may_have_files: bool, is_file: bool) -> usize {
        let field = |(name, value): (&String, _)| {
            let is_file = may_have_files && kiln_text::is_media_field(name);
            name.len() + count(value, may_have_files, is_file)
        };
        match value {
            Value::String(text) if !is_file => text.len(),
            Value::Array(items) => items
                .iter()
                .map(|it| count(it, may_have_files, is_file))
                .sum(),
            Value::Object(fields) => fields.iter().map(field).sum(),
            _ => 0,
        }
    }
    let field = |(name, value): (&String, _)| {
        let may_have_files = ["messages", "input", "prompt"].contains(&&**name);
        name.len() + count(value, may_have_files, name == "images")
    };
    match body {
        Value::Object(fields) => fields.iter().map(field).sum(),
        _ => count(body, false, false),
    }
}

/// Counts the values, and checks their number and depth before the parser allocates anything.
fn count_values(json: &[u8]) -> ApiResult<usize> {
    let (mut depth, mut values, mut in_string) = (0_usize, 1, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => {}
            b'[' | b'{' if depth == MAX_DEPTH => {
                return Err(malformed(format!("is nested more than {MAX_DEPTH} deep")));
            }
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
    }
    match values {
        ..=MAX_VALUES => Ok(values),
        _ => Err(malformed(format!(
            "has more than {MAX_VALUES} values; send less"
        ))),
    }
}

/// `curl -d @file` sends the file as it was saved, which may be in UTF-16 or have a BOM.
fn to_utf8(bytes: Vec<u8>) -> ApiResult<Vec<u8>> {
    match bytes[..] {
        [0xEF | 0xFE | 0xFF | 0, ..] | [_, 0, ..] => {
            let text = kiln_base::encoding::decode_user_file(&bytes)
                .map_err(|_| malformed("is not UTF-8"))?;
            Ok(text.into_bytes())
        }
        _ => Ok(bytes),
    }
}

fn missing(field: &str) -> ApiError {
    ApiError::invalid(field, format!("{field} is required"))
}

/// Deserializes the value at the path `root`, and names the field at fault in an error.
pub fn read<T: DeserializeOwned>(root: &str, value: &Value) -> ApiResult<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let join = |a: &str, b: &str| {
            let dot = if a.is_empty() || b.is_empty() || b.starts_with('[') {
                ""
            } else {
                "."
            };
            format!("{a}{dot}{b}")
        };
        let field = join(root, error.path().to_string().trim_matches('.'));
        let fault = error.inner().to_string();
        match fault.strip_prefix("missing field `") {
            Some(name) => missing(&join(&field, name.trim_end_matches('`'))),
            None => ApiError::invalid(field, abridge(&fault)),
        }
    })
}

/// Cuts the middle out of a long message, because serde quotes the whole of a wrong value before it
/// says what it expected.
fn abridge(fault: &str) -> String {
    const KEPT: usize = 160;
    let start = fault.floor_char_boundary(KEPT);
    match fault.ceil_char_boundary(fault.len().saturating_sub(KEPT)) {
        end if end > start => format!("{}...{}", &fault[..start], &fault[end..]),
        _ => fault.into(),
    }
}

/// The APIs' usual "a string or an array". Unlike an untagged enum, it keeps an error's path.
pub enum TextOr<T> {
    Text(String),
    List(Vec<T>),
}

impl<T> TextOr<T> {
    pub fn into_list(self, from_text: impl FnOnce(String) -> T) -> Vec<T> {
        match self {
            Self::Text(text) => vec![from_text(text)],
            Self::List(items) => items,
        }
    }
}

impl<T> Default for TextOr<T> {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = TextOr<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or an array")
            }

            fn visit_unit<E>(self) -> Result<Self::Value, E> {
                Ok(TextOr::default())
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(TextOr::Text(text.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(TextOr::List)
            }
        }
        deserializer.deserialize_any(Visitor(PhantomData))
    }
}
