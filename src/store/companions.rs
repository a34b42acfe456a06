//! Finds the projector and the draft head that belong to a model, by the names of the files alone.
//!
//! A wrong projector of the right width would run and describe another picture, and a wrong head
//! would slow its model down, so none is taken where the names leave a doubt.

use std::path::{Path, PathBuf};

use kiln_base::files;

use super::entry::StoreEntry;
use super::folders;
use super::tags::{self, GgufIndex};

/// A projector's precisions, best first. F32 is twice the size of F16, and its results are no better.
const PRECISIONS: [&[&str]; 4] = [&["F16", "FP16"], &["BF16"], &["Q8"], &["F32", "FP32"]];

/// The words that tell no model from another.
const FILLERS: [&str; 7] = ["MMPROJ", "MODEL", "GGUF", "UD", "I1", "IMAT", "IMATRIX"];

/// The words that do not matter to a draft head either. The head of a model from quantisation-aware
/// training is published under the name of the original model.
const HEAD_FILLERS: [&str; 2] = [tags::MTP, "QAT"];

/// The bits for each weight that a file is taken to have if its name has no format.
const UNNAMED_BITS: usize = 8;

/// The words that continue the name of a format, as in `Q4_K_M` and `Q4_0_4_8`.
const FORMAT_SUFFIXES: [&str; 13] = [
    "0", "1", "4", "8", "K", "XXS", "XS", "S", "M", "L", "XL", "NL", "MOE",
];

/// A GGUF that is published beside a model, and is of no use without it.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Companion {
    Projector,
    /// The layers for multi-token prediction (MTP).
    DraftHead,
}

/// The files that are wanted with a model. Any other is neither downloaded nor returned.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Companions {
    pub projector: bool,
    pub draft_head: bool,
}

impl Companions {
    pub const ALL: Self = Self {
        projector: true,
        draft_head: true,
    };

    pub(crate) fn kinds(self) -> impl Iterator<Item = Companion> {
        let projector = self.projector.then_some(Companion::Projector);
        let draft_head = self.draft_head.then_some(Companion::DraftHead);
        projector.into_iter().chain(draft_head)
    }

    /// Those that `model` has among all the paths of a repository.
    #[cfg(feature = "hub")]
    pub(crate) fn in_repository<'a>(
        self,
        paths: &[&'a str],
        model: &str,
    ) -> Vec<(Companion, &'a str)> {
        let find = |kind: Companion| Some((kind, kind.in_repository(paths, model)?));
        self.kinds().filter_map(find).collect()
    }
}

impl Companion {
    #[cfg(feature = "hub")]
    pub fn label(self) -> &'static str {
        match self {
            Self::Projector => "projector",
            Self::DraftHead => "draft head",
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Projector => "mmproj-",
            Self::DraftHead => "mtp-",
        }
    }

    /// The name that [`Self::of_file`] looks for beside `model`.
    pub fn path_for(self, model: &Path) -> PathBuf {
        let mut name = std::ffi::OsString::from(self.prefix());
        name.push(model.file_name().unwrap_or_default());
        model.with_file_name(name)
    }

    /// Those of the GGUF at `model`: the ones that the store records for it, or else the best one
    /// beside it.
    pub fn of_file(self, model: &Path) -> Vec<PathBuf> {
        let folder = files::folder_of(model);
        match StoreEntry::read(folder) {
            Some((entry, stored)) if stored.file_name() == model.file_name() => {
                Vec::from_iter(entry.companions(self).keys().map(|name| folder.join(name)))
            }
            _ => Vec::from_iter(self.beside(model)),
        }
    }

    fn beside(self, model: &Path) -> Option<PathBuf> {
        let (folder, name) = (files::folder_of(model), model.file_name()?.to_str()?);
        // A repository keeps a large quantisation in a folder of its own, and its companions above it.
        let (root, model) = match folder.file_name().and_then(|it| it.to_str()) {
            Some(own) if is_quantisation(own) => {
                (files::folder_of(folder), format!("{own}/{name}"))
            }
            _ => (folder, name.to_owned()),
        };
        let mut paths = folders::descendants(root, 1);
        let is_searched = |it: &&String| is_quantisation(it) || self.has_folder(it);
        for subfolder in Vec::from_iter(paths.iter().filter(is_searched).cloned()) {
            let names = folders::descendants(&root.join(&subfolder), 1);
            paths.extend(names.iter().map(|name| format!("{subfolder}/{name}")));
        }
        paths.retain(|path| !self.is_at(path) || root.join(path).is_file());
        let paths = Vec::from_iter(paths.iter().map(String::as_str));
        Some(root.join(self.choose(&paths, &model, false)?))
    }

    /// That of `model` among all the paths of a repository, or of a folder that is its own.
    pub fn in_repository<'a>(self, paths: &[&'a str], model: &str) -> Option<&'a str> {
        self.choose(paths, model, true)
    }

    /// Looks in the model's folder, and then in each one above it. The files of a repository were
    /// published together, so there less evidence will do.
    fn choose<'a>(self, paths: &[&'a str], model: &str, is_repository: bool) -> Option<&'a str> {
        if !model.ends_with(".gguf") || Self::Projector.is_at(model) || self.is_at(model) {
            return None;
        }
        let stem_of = |path: &str| self.stem_of(path);
        let stem = stem_of(model);
        let ends = model.rmatch_indices('/').map(|(at, _)| at + 1).chain([0]);
        ends.map(|end| &model[..end]).find_map(|folder| {
            let is_within =
                |path: &&str| path.starts_with(folder) && !name_of(path).starts_with('.');
            let within = Vec::from_iter(paths.iter().copied().filter(is_within));
            let is_candidate = |path: &&str| {
                let subfolder = path[folder.len()..].rsplit_once('/');
                let is_near = subfolder.is_none_or(|(it, _)| self.has_folder(it));
                // The store keeps the model and its companions in one folder.
                self.is_at(path) && is_near && !name_of(path).eq_ignore_ascii_case(name_of(model))
            };
            let candidates = within.iter().copied().filter(is_candidate);
            let best = |stem: &[String]| {
                let matching = candidates.clone().filter(|path| stem_of(path) == stem);
                matching
                    .min_by_key(|path| (path.matches('/').count(), self.rank(path, model), *path))
            };
            let first = stem_of(candidates.clone().next()?);
            let is_only = candidates.clone().all(|path| stem_of(path) == first);
            let is_one_model =
                (GgufIndex::among(&within).paths()).all(|path| stem_of(path) == stem);
            // Without a stem of its own, the model would match every companion that has none.
            let is_twin =
                |path: &&str| name_of(path).strip_prefix(self.prefix()) == Some(name_of(model));
            let named = match stem.is_empty() {
                true => candidates.clone().find(is_twin),
                false => best(&stem),
            };
            named
                .or_else(|| best(&[]).filter(|_| is_one_model || is_repository && is_only))
                .or_else(|| best(&first).filter(|_| is_repository && is_one_model && is_only))
        })
    }

    fn is_at(self, path: &str) -> bool {
        let is_projector = name_of(path).to_ascii_uppercase().contains("MMPROJ");
        path.ends_with(".gguf")
            && match self {
                Self::Projector => is_projector,
                Self::DraftHead => {
                    !is_projector && tags::is_draft_head(path) && !tags::is_part(path)
                }
            }
    }

    /// Whether repositories keep companions of this kind in a subfolder of this name.
    fn has_folder(self, name: &str) -> bool {
        self == Self::DraftHead && name.eq_ignore_ascii_case(tags::MTP)
    }

    fn stem_of(self, path: &str) -> Vec<String> {
        let mut stem = stem_of(path);
        stem.retain(|word| self == Self::Projector || !HEAD_FILLERS.contains(&&**word));
        stem
    }

    /// Orders the formats, best first. As in llama.cpp, a head has the model's own format, or else
    /// the nearest number of bits.
    fn rank(self, path: &str, model: &str) -> usize {
        let (own, wanted) = (tags::format_of(name_of(path)), tags::format_of(model));
        match self {
            Self::Projector => precision_rank(path),
            Self::DraftHead if own == wanted => 0,
            Self::DraftHead => 1 + bits(own).abs_diff(bits(wanted)),
        }
    }
}

/// The first number in a format's name.
fn bits(format: Option<String>) -> usize {
    let format = format.unwrap_or_default();
    let mut numbers = format.split(|c: char| !c.is_ascii_digit());
    let first = numbers.find_map(|it| it.parse::<u8>().ok());
    first.map_or(UNNAMED_BITS, usize::from)
}

fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn is_quantisation(folder: &str) -> bool {
    !folder.contains('.')
        && words(folder).any(|word| tags::is_format(&word))
        && stem_of(folder).is_empty()
}

fn words(name: &str) -> impl Iterator<Item = String> {
    let words = name.split(|c: char| !c.is_alphanumeric());
    words.filter(|it| !it.is_empty()).map(str::to_uppercase)
}

/// The words of a file's name that say which model it is, without its format and its part's number.
fn stem_of(path: &str) -> Vec<String> {
    let name = name_of(path);
    let mut is_in_format = false;
    let is_telling = |word: &String| {
        is_in_format = tags::is_format(word) || is_in_format && FORMAT_SUFFIXES.contains(&&**word);
        !is_in_format && !FILLERS.contains(&&**word)
    };
    let name = tags::of_path(name).unwrap_or_else(|| name.into());
    words(&name).filter(is_telling).collect()
}

fn precision_rank(path: &str) -> usize {
    let is_named = |names: &&[&str]| words(name_of(path)).any(|word| names.contains(&&*word));
    let rank = PRECISIONS.iter().position(is_named);
    rank.unwrap_or(PRECISIONS.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first of the names is the model's.
    fn chosen(kind: Companion, names: &str, is_repository: bool) -> &str {
        let paths = Vec::from_iter(names.split(' ').map(|name| name.trim_start_matches('+')));
        kind.choose(&paths, paths[0], is_repository)
            .unwrap_or_default()
    }

    /// The name that starts with `+`.
    fn marked(names: &str) -> &str {
        let mut names = names.split(' ');
        names.find_map(|it| it.strip_prefix('+')).unwrap_or("")
    }

    #[test]
    fn a_projector_is_taken_only_if_it_plainly_belongs_to_the_model() {
        for names in [
            "gemma3.gguf gemma4.gguf +gemma3.mmproj.gguf gemma4.mmproj.gguf",
            "gemma4.gguf gemma4-audio.gguf gemma4-audio.mmproj.gguf",
            "gemma-3-4b-it-UD-Q4_K_XL.gguf b.gguf +mmproj-Gemma-3-4B-it-f16.gguf",
            "gemma-3-4b-it-Q4_0.gguf mmproj-gemma-3-12b-it-f16.gguf",
            "smolvlm256-f16.gguf smolvlm500-f16.gguf +smolvlm256-mmproj-f16.gguf",
            "a_q4_0_tuned.gguf mmproj-a.gguf",
            "a-Q8_0-00001-of-00002.gguf a.i1-IQ4_XS.gguf imatrix.gguf +mmproj-model-f16.gguf",
            "a-Q8_0.gguf b-Q8_0.gguf mmproj-F16.gguf",
            "model.gguf b.gguf mmproj-F16.gguf",
            "model.gguf b.gguf +mmproj-model.gguf",
            "a.gguf mmproj-F16.gguf +mmproj-a-F32.gguf",
            "a.gguf ._mmproj-a.gguf mmproj-a.gguf.part",
            "mmproj-a-F32.gguf mmproj-a-F16.gguf",
            "a.kiln mmproj-a.gguf",
            "a.gguf mmproj-BF16.gguf +mmproj-F16.gguf mmproj-F32.gguf",
            "a.gguf +mmproj-bf16.gguf mmproj-Q8_0.gguf",
            "a.gguf mmproj-F32.gguf +mmproj-Q8_0.gguf",
        ] {
            assert_eq!(
                chosen(Companion::Projector, names, false),
                marked(names),
                "{names}"
            );
        }
    }

    #[test]
    fn a_draft_head_is_taken_only_if_it_plainly_belongs_to_the_model() {
        for names in [
            "gemma-4-E2B-it-Q4_K_M.gguf b.gguf +mtp-gemma-4-E2B-it.gguf mtp-gemma-4-E4B-it.gguf",
            "gemma-4-12B-it-qat-UD-Q4_K_XL.gguf b.gguf +mtp-gemma-4-12B-it.gguf",
            "gemma-4-E2B-it-Q4_0.gguf mtp-gemma-4-E4B-it.gguf",
            "ornith-9b-mtp-kl-Q4_K_M.gguf b.gguf +mtp-ornith-9b-mtp-kl-Q8_0.gguf",
            "a-IQ3_S.gguf a-IQ3_S-mtp.gguf a-MTP-Q8_0.gguf",
            "a-Q8_0.gguf +mtp-a.gguf MTP/a-Q8_0-MTP.gguf",
            "a-Q4_K_M.gguf MTP/a-BF16-MTP.gguf +MTP/a-Q8_0-MTP.gguf",
            "BF16/a-BF16.gguf MTP/mtp-a-F16.gguf +MTP/mtp-a-BF16.gguf",
            "a-Q4_K_M.gguf mtp-a-BF16.gguf +mtp-a-Q4_0.gguf mtp-a-Q8_0.gguf",
            "a-Q4_1.gguf mtp-a-Q4_0.gguf +mtp-a-Q4_1.gguf",
            "a-MTP.gguf MTP/a-MTP.gguf MTP/a-Q8_0.gguf",
            "a-Q4_0.gguf a-Q8_0.gguf +mtp-Q8_0.gguf",
            "a-Q4_0.gguf b-Q4_0.gguf mtp-Q8_0.gguf",
            "model.gguf b.gguf +mtp-model.gguf",
            "mtp-a-Q4_0.gguf mtp-a-Q8_0.gguf",
            "a.gguf mtp-a-00001-of-00002.gguf dflash-a.gguf mmproj-a.gguf",
        ] {
            let head = chosen(Companion::DraftHead, names, false);
            assert_eq!(head, marked(names), "{names}");
        }
    }

    #[test]
    fn a_repository_vouches_for_its_only_projector() {
        for names in [
            "moon-text-f16.gguf +moon-mmproj-f16.gguf",
            "ggml-model-Q4_0.gguf Model-7B-F16.gguf +mmproj-model-f16.gguf",
            "BF16/a-00001-of-00002.gguf a-Q8_0.gguf +mmproj-F16.gguf",
            "4b/m.gguf +4b/mmproj.gguf 12b/m.gguf 12b/mmproj.gguf",
            "a-4b.gguf a-12b.gguf mmproj-a-12b.gguf",
        ] {
            assert_eq!(
                chosen(Companion::Projector, names, true),
                marked(names),
                "{names}"
            );
        }
    }
}
