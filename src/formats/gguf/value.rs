//! Metadata values, kept in the types that the file gave them.

use serde_json::json;

/// GGUF's numeric types, by their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberType {
    U8 = 0,
    I8 = 1,
    U16 = 2,
    I16 = 3,
    U32 = 4,
    I32 = 5,
    F32 = 6,
    Bool = 7,
    U64 = 10,
    I64 = 11,
    F64 = 12,
}

pub(super) const STRING_ID: u32 = 8;
pub(super) const ARRAY_ID: u32 = 9;

impl NumberType {
    pub(super) fn from_id(id: u32) -> Option<Self> {
        use NumberType::*;
        let all = [U8, I8, U16, I16, U32, I32, F32, Bool, U64, I64, F64];
        all.into_iter().find(|&kind| kind as u32 == id)
    }

    pub(super) fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum MetadataValue {
    /// One number, little-endian and padded with zeros.
    Number(NumberType, [u8; 8]),
    Text(Vec<u8>),
    /// An array of little-endian numbers.
    Numbers(NumberType, Vec<u8>),
    StringArray(StringArray),
}

/// An array of strings in one allocation. They are bytes: tokens need not be UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StringArray {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl StringArray {
    pub fn push(&mut self, text: &[u8]) {
        self.bytes.extend_from_slice(text);
        self.ends.push(self.bytes.len());
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&[u8]> {
        let end = *self.ends.get(index)?;
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        Some(&self.bytes[start..end])
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len()).filter_map(|index| self.get(index))
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for StringArray {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut texts = Self::default();
        items.into_iter().for_each(|item| texts.push(item.as_ref()));
        texts
    }
}

impl MetadataValue {
    pub(super) fn number(kind: NumberType, bytes: &[u8]) -> Self {
        let mut padded = [0; 8];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self::Number(kind, padded)
    }

    pub fn is_bool(&self) -> bool {
        matches!(self, Self::Number(NumberType::Bool, _))
    }

    /// The length, if this is an array.
    pub fn array_len(&self) -> Option<usize> {
        match self {
            Self::Numbers(kind, bytes) => Some(bytes.len() / kind.bytes()),
            Self::StringArray(texts) => Some(texts.len()),
            Self::Number(..) | Self::Text(_) => None,
        }
    }

    /// Iterates over an array's elements. A value that is not an array has none.
    pub fn elements(&self) -> impl Iterator<Item = MetadataValue> {
        (0..self.array_len().unwrap_or(0)).filter_map(move |index| match self {
            Self::Numbers(kind, bytes) => {
                let size = kind.bytes();
                Some(Self::number(*kind, &bytes[index * size..][..size]))
            }
            Self::StringArray(texts) => Some(Self::Text(texts.get(index)?.to_vec())),
            Self::Number(..) | Self::Text(_) => None,
        })
    }

    /// Converts the value for display. A long array, such as the vocabulary, is shown by its
    /// length.
    pub fn to_json(&self) -> serde_json::Value {
        const MAX_ARRAY_LEN: usize = 256;
        match (self, self.array_len()) {
            (Self::Text(bytes), _) => String::from_utf8_lossy(bytes).into(),
            (_, Some(..=MAX_ARRAY_LEN)) => self.elements().map(|item| item.to_json()).collect(),
            (_, Some(length)) => json!({ "length": length }),
            _ if self.is_bool() => json!(bool::from_value(self)),
            _ => match i128::from_value(self) {
                Some(integer) => json!(integer),
                None => f32::from_value(self)
                    .and_then(|x| format!("{x:?}").parse().ok())
                    .unwrap_or_default(),
            },
        }
    }

    fn integer(&self) -> Option<i128> {
        let Self::Number(kind, bytes) = *self else {
            return None;
        };
        let unused = 64 - 8 * kind.bytes();
        match kind {
            NumberType::F32 | NumberType::F64 => None,
            NumberType::I8 | NumberType::I16 | NumberType::I32 | NumberType::I64 => {
                Some(((i64::from_le_bytes(bytes) << unused) >> unused).into())
            }
            _ => Some(u64::from_le_bytes(bytes).into()),
        }
    }
}

/// A Rust type that a value can be read as. Any integer type will do for another, if it fits.
pub trait FromValue<'a>: Sized {
    /// The name of the type in an error message, where it follows "is not".
    const EXPECTED: &'static str;
    fn from_value(value: &'a MetadataValue) -> Option<Self>;
}

macro_rules! integers {
    ($($type:ty: $expected:literal),*) => {$(
        impl FromValue<'_> for $type {
            const EXPECTED: &'static str = $expected;
            fn from_value(value: &MetadataValue) -> Option<Self> {
                value.integer()?.try_into().ok()
            }
        }
    )*};
}

integers!(u8: "a byte", u32: "a count", u64: "a count", usize: "a count", i32: "an integer", i128: "an integer");

impl FromValue<'_> for bool {
    const EXPECTED: &'static str = "true or false";
    fn from_value(value: &MetadataValue) -> Option<Self> {
        Some(value.integer()? != 0)
    }
}

impl FromValue<'_> for f32 {
    const EXPECTED: &'static str = "a number";
    fn from_value(value: &MetadataValue) -> Option<Self> {
        match *value {
            MetadataValue::Number(NumberType::F32, [a, b, c, d, ..]) => {
                Some(f32::from_le_bytes([a, b, c, d]))
            }
            MetadataValue::Number(NumberType::F64, bytes) => Some(f64::from_le_bytes(bytes) as f32),
            _ => Some(value.integer()? as f32),
        }
    }
}

impl<'a> FromValue<'a> for &'a str {
    const EXPECTED: &'static str = "UTF-8 text";
    fn from_value(value: &'a MetadataValue) -> Option<Self> {
        match value {
            MetadataValue::Text(bytes) => std::str::from_utf8(bytes).ok(),
            _ => None,
        }
    }
}

impl<'a> FromValue<'a> for &'a StringArray {
    const EXPECTED: &'static str = "an array of strings";
    fn from_value(value: &'a MetadataValue) -> Option<Self> {
        match value {
            MetadataValue::StringArray(texts) => Some(texts),
            _ => None,
        }
    }
}

impl<T: for<'a> FromValue<'a>> FromValue<'_> for Vec<T> {
    const EXPECTED: &'static str = "an array of the right type";
    fn from_value(value: &MetadataValue) -> Option<Self> {
        value.array_len()?;
        value.elements().map(|item| T::from_value(&item)).collect()
    }
}

macro_rules! numbers {
    ($($type:ty: $kind:ident),*) => {$(
        impl From<$type> for MetadataValue {
            fn from(number: $type) -> Self {
                Self::number(NumberType::$kind, &number.to_le_bytes())
            }
        }

        impl From<&[$type]> for MetadataValue {
            fn from(numbers: &[$type]) -> Self {
                let bytes = numbers.iter().flat_map(|n| n.to_le_bytes());
                Self::Numbers(NumberType::$kind, bytes.collect())
            }
        }
    )*};
}

numbers!(u8: U8, u16: U16, u32: U32, i32: I32, u64: U64, f32: F32);

impl From<bool> for MetadataValue {
    fn from(flag: bool) -> Self {
        Self::number(NumberType::Bool, &[flag.into()])
    }
}

impl From<&str> for MetadataValue {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<StringArray> for MetadataValue {
    fn from(texts: StringArray) -> Self {
        Self::StringArray(texts)
    }
}
