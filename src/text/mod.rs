//! From conversations and text to token ids, and from token ids back to text.

mod pair;
mod stop;
mod template;
mod tokenizer;
mod user_file;

pub use pair::PairFormat;
pub use stop::StopStrings;
pub use template::{ChatTemplate, Message};
pub use tokenizer::{EncodeOptions, Tokenizer};
pub use user_file::{decode_user_file, utf16};
