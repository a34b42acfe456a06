//! Finds the GGUF for a tag. The hub does not know tags: they are words in the files' names.

use std::collections::{BTreeMap, BTreeSet};

/// The prefixes of the names of weight formats, each of which is followed by a digit.
const FORMAT_PREFIXES: [&str; 8] = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"];

/// The prefixes of the file names of draft models for speculative decoding.
const DRAFT_MODEL_PREFIXES: [&str; 4] = ["MTP-", "EAGLE3-", "DFLASH-", "DSPARK-"];

/// The word for multi-token prediction.
pub const MTP: &str = "MTP";

/// Stands for `/` in a tag, which names a folder of the store.
const FOLDER_SEPARATOR: &str = "--";

/// A repository's GGUF models, by their upper-case paths without part numbers or extension.
pub struct GgufIndex<'a>(BTreeMap<String, GgufModel<'a>>);

struct GgufModel<'a> {
    path: &'a str,
    /// For a split model, the prefix that the paths of its parts share, and their number.
    split: Option<(&'a str, u16)>,
    /// Whether it seems to be a draft head, which only its whole path selects.
    is_head: bool,
}

impl<'a> GgufIndex<'a> {
    pub fn among(paths: &'a [impl AsRef<str>]) -> Self {
        let models = paths.iter().map(AsRef::as_ref).filter_map(|path| {
            let stem = path.strip_suffix(".gguf")?;
            let split = split(stem);
            let key = split.map_or(stem, |(stem, _)| stem).to_ascii_uppercase();
            // Importance matrices are GGUFs too, but models made with one often have its name.
            let companion =
                key.contains("MMPROJ") || (key.contains("IMATRIX") && format(&key).is_none());
            let name = key.rsplit('/').next()?;
            let drafts = DRAFT_MODEL_PREFIXES
                .iter()
                .any(|start| name.starts_with(start));
            let is_head = is_draft_head(path);
            (!companion && !drafts).then_some((
                key,
                GgufModel {
                    path,
                    split,
                    is_head,
                },
            ))
        });
        let mut models = BTreeMap::from_iter(models);
        // With no model to draft for, they are models that include their heads.
        if models.values().all(|model| model.is_head) {
            models.values_mut().for_each(|model| model.is_head = false);
        }
        Self(models)
    }

    fn models(&self) -> impl Iterator<Item = (&String, &GgufModel<'a>)> {
        self.0.iter().filter(|(_, model)| !model.is_head)
    }

    /// The number of models, of which several may share a tag.
    pub fn count(&self) -> usize {
        self.models().count()
    }

    /// The path of one file of each model.
    pub fn paths(&self) -> impl Iterator<Item = &'a str> {
        self.models().map(|(_, model)| model.path)
    }

    /// The tags to offer: for each model, the format in its name, or else the last word.
    pub fn tags(&self) -> BTreeSet<&str> {
        let tags = self
            .models()
            .map(|(key, _)| format(key).or_else(|| words(key).next_back()));
        tags.flatten().collect()
    }

    /// The paths of every part of the model that has the upper-case `tag` in its name.
    pub fn find(&self, tag: &str) -> Option<Vec<String>> {
        let matches = self
            .models()
            .filter(|(key, _)| has_tag(key, tag) || (tag == "F16" && has_tag(key, "FP16")));
        let exact = (self.0.iter()).find(|(key, _)| key.replace('/', FOLDER_SEPARATOR) == tag);
        // The shortest is the plain one: `Q4_K_M` rather than `UD-Q4_K_M`.
        let (_, model) = exact.or_else(|| matches.min_by_key(|(key, _)| key.len()))?;
        Some(match model.split {
            None => vec![model.path.into()],
            Some((stem, count)) => {
                let part = |number| format!("{stem}-{number:05}-of-{count:05}.gguf");
                (1..=count).map(part).collect()
            }
        })
    }
}

/// The tag that selects the GGUF at this path and no other.
pub fn of_path(path: &str) -> Option<String> {
    let stem = path.strip_suffix(".gguf")?;
    let stem = split(stem).map_or(stem, |(stem, _)| stem);
    Some(stem.replace('/', FOLDER_SEPARATOR))
}

/// Whether `path` is named as a draft head is: `mtp-NAME`, or `MTP/NAME-MTP`. Outside such a
/// folder, `NAME-MTP` is a whole model that includes its head.
pub fn is_draft_head(path: &str) -> bool {
    let path = path.to_ascii_uppercase();
    let mut names = path.rsplit('/');
    let (name, folder) = (names.next().unwrap_or_default(), names.next());
    name.starts_with("MTP-") || folder == Some(MTP) && words(name).any(|word| word == MTP)
}

/// Whether `path` is a part of a split GGUF.
pub fn is_part(path: &str) -> bool {
    path.strip_suffix(".gguf").and_then(split).is_some()
}

/// The last format that `path` names, in upper case.
pub fn format_of(path: &str) -> Option<String> {
    format(&path.to_ascii_uppercase()).map(String::from)
}

/// Takes `STEM-00001-of-00003` apart into the stem and the count.
fn split(stem: &str) -> Option<(&str, u16)> {
    let number = |text: &str| {
        text.parse()
            .ok()
            .filter(|&n: &u16| n > 0 && text.len() == 5)
    };
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    number(index).and(number(count)).map(|count| (stem, count))
}

fn in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn words(key: &str) -> impl DoubleEndedIterator<Item = &str> {
    key.split(|c| !in_word(c)).filter(|word| !word.is_empty())
}

/// Whether the upper-case `text` starts as the name of a weight format does.
pub fn is_format(text: &str) -> bool {
    let mut rests = FORMAT_PREFIXES
        .iter()
        .filter_map(|prefix| text.strip_prefix(prefix));
    rests.any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

/// The last format that `key` names. An underscore may come before it, as in `MODEL_Q4_0`.
fn format(key: &str) -> Option<&str> {
    words(key).rev().find_map(|word| {
        let tails = word.match_indices('_').map(|(at, _)| &word[at + 1..]);
        [word].into_iter().chain(tails).find(|it| is_format(it))
    })
}

/// Whether `tag` occurs in `key` as a whole word. `Q4_K` does not occur in `Q4_K_M`, nor `F16` in
/// `BF16`.
fn has_tag(key: &str, tag: &str) -> bool {
    key.match_indices(tag).any(|(at, _)| {
        !key[..at].ends_with(|c: char| c.is_ascii_alphanumeric())
            && !key[at + tag.len()..].starts_with(in_word)
    })
}

#[test]
fn a_tag_is_a_whole_word_of_a_models_name() {
    let ggufs = GgufIndex::among(&[
        "README.md",
        "Phi-BF16.gguf",
        "Phi-UD-Q4_K_M.gguf",
        "Phi.q4_k_m.gguf",
        "Q8_0/Phi-Q8_0-00002-of-00002.gguf",
        "phi_iq4_xs-imatrix.gguf",
        "imatrix.gguf",
        "mtp-Q8_0.gguf",
        "MTP/Phi-F16-MTP.gguf",
        "eagle3-Phi-Q5_0.gguf",
        "mmproj-F16.gguf",
    ]);
    assert_eq!(
        Vec::from_iter(ggufs.tags()),
        ["BF16", "IQ4_XS", "Q4_K_M", "Q8_0"]
    );
    assert_eq!(ggufs.find("Q4_K_M").unwrap(), ["Phi.q4_k_m.gguf"]);
    assert_eq!(ggufs.find("UD-Q4_K_M").unwrap(), ["Phi-UD-Q4_K_M.gguf"]);
    assert_eq!(ggufs.find("IQ4_XS").unwrap(), ["phi_iq4_xs-imatrix.gguf"]);
    assert_eq!(
        ggufs.find("Q8_0").unwrap(),
        [
            "Q8_0/Phi-Q8_0-00001-of-00002.gguf",
            "Q8_0/Phi-Q8_0-00002-of-00002.gguf"
        ]
    );
    assert!(ggufs.find("MTP--PHI-F16-MTP").is_some());
    assert_eq!((ggufs.find("F16"), ggufs.find("Q4_K")), (None, None));
}
