//! The settings of Hugging Face's own clients, read from where `huggingface_hub` reads them.

use std::env;
use std::path::PathBuf;

use super::folders;

/// The folder of its cache and its login, which is the same on every platform.
fn home() -> Option<PathBuf> {
    let caches = || folders::from_env("XDG_CACHE_HOME").or(Some(env::home_dir()?.join(".cache")));
    folders::from_env("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache() -> Option<PathBuf> {
    let named = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"];
    (named.into_iter().find_map(folders::from_env)).or_else(|| Some(home()?.join("hub")))
}

/// The first of these variables that is not blank.
#[cfg(feature = "hub")]
pub fn var(names: &[&str]) -> Option<String> {
    let mut values =
        (names.iter().filter_map(env::var_os)).map(|it| it.to_string_lossy().into_owned());
    values.find(|text: &String| !text.trim().is_empty())
}

#[cfg(feature = "hub")]
pub fn is_on(names: &[&str]) -> bool {
    var(names).is_some_and(|it| matches!(&*it.trim().to_lowercase(), "1" | "on" | "yes" | "true"))
}

/// The token in the environment, or else the one that `hf auth login` has saved. A login that cannot
/// be read, such as another user's in a shared folder, must not stop a public download.
#[cfg(feature = "hub")]
pub fn token() -> Option<String> {
    let given = var(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]);
    if given.is_some() || is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return given;
    }
    let path = folders::from_env("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
    let saved = kiln_base::files::map(&path).ok()?;
    let token = kiln_base::encoding::decode(&saved)?.trim().to_owned();
    (!token.is_empty() && token.bytes().all(|it| it.is_ascii_graphic())).then_some(token)
}
