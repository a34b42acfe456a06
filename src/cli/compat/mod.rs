//! Makes llama.cpp's command lines paste: respells its flags, and drops or refuses those that Kiln
//! lacks.

mod tables;
mod variables;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::iter::Peekable;

use super::{Failure, Outcome};
use tables::{Arity, CACHE_TYPES, HARMLESS, IMPLIED, OFF, ON, REFUSED, SPELLINGS, look_up};

pub use variables::CommandLine;
#[cfg(feature = "server")]
pub use variables::{Setting, flag_for_key};

/// A command line that clap can read.
#[derive(Default)]
pub struct Translated {
    pub arguments: Vec<OsString>,
    /// What the user should know about the changes.
    pub notices: Vec<String>,
    /// The index of the first argument after the command's name.
    start: usize,
}

impl Translated {
    /// The name of the command, if there is one.
    pub fn command(&self) -> Option<&str> {
        self.arguments.get(self.start.checked_sub(1)?)?.to_str()
    }
}

struct Translator<'a> {
    kiln: &'a clap::Command,
    command: &'a clap::Command,
    out: &'a mut Translated,
    /// The flags that were dropped, by the reason.
    dropped: BTreeMap<&'static str, Vec<String>>,
    refused: Vec<String>,
    /// The long flags that nothing is known about.
    unknown: Vec<String>,
}

pub fn translate(
    mut arguments: impl Iterator<Item = OsString>,
    kiln: &clap::Command,
) -> Outcome<Translated> {
    let mut out = Translated::default();
    out.arguments.extend(arguments.next());
    let mut arguments = arguments.peekable();
    // Global flags may come before the command's name.
    let is_flag = |it: &OsString| it != "--" && it.as_encoded_bytes().starts_with(b"-");
    while let Some(flag) = arguments.next_if(is_flag) {
        let option = flag.to_str().and_then(|flag| find_option(kiln, flag));
        let has_value = option.is_some_and(|option| option.get_action().takes_values());
        out.arguments.push(flag);
        out.arguments.extend(arguments.next_if(|_| has_value));
    }
    if let Some(command) = arguments.peek().and_then(|name| kiln.find_subcommand(name)) {
        out.arguments.extend(arguments.next());
        out.start = out.arguments.len();
        let mut translator = Translator {
            kiln,
            command,
            out: &mut out,
            dropped: BTreeMap::new(),
            refused: Vec::new(),
            unknown: Vec::new(),
        };
        while let Some(argument) = arguments.next_if(|argument| argument != "--") {
            translator.take(argument, &mut arguments);
        }
        translator.finish()?;
    }
    out.arguments.extend(arguments);
    Ok(out)
}

impl Translator<'_> {
    fn take(&mut self, argument: OsString, rest: &mut Peekable<impl Iterator<Item = OsString>>) {
        let text = argument.to_str().unwrap_or_default();
        let (given, attached) = match text.split_once('=') {
            Some((flag, value)) if flag.starts_with("--") => (flag, Some(value)),
            _ => (text, None),
        };
        let dashed = given.replace('_', "-");
        let name = if given.starts_with("--") {
            &*dashed
        } else {
            given
        };
        let flag = look_up(SPELLINGS, name).map_or(name, |(_, long)| long);
        let mut skip_value = |arity| {
            rest.next_if(|next| match arity {
                _ if attached.is_some() => false,
                Arity::None => false,
                Arity::One => true,
                Arity::OptionalSwitch => next.to_str().is_some_and(is_switch),
            });
        };
        if let Some(option) = find_option(self.command, flag).or(find_option(self.kiln, flag)) {
            if let Some(value) = attached {
                let value = self.respell(flag, value);
                return self.out.arguments.push(format!("{flag}={value}").into());
            }
            self.out.arguments.push(flag.into());
            let is_value = |_: &_| option.is_allow_hyphen_values_set() || is_cache_type(flag);
            if let Some(value) = rest.next_if(is_value) {
                let respelt = value.to_str().map(|value| self.respell(flag, value).into());
                self.out.arguments.push(respelt.unwrap_or(value));
            }
        } else if let Some((arity, reason)) = look_up(HARMLESS, flag) {
            skip_value(arity);
            self.dropped.entry(reason).or_default().push(given.into());
        } else if let Some((arity, remedy)) = look_up(REFUSED, flag) {
            skip_value(arity);
            self.refused
                .push(format!("{given} is not supported: {remedy}"));
        } else if tables::arity_in(IMPLIED, flag).is_some() {
            // Kiln does that anyway.
        } else if is_single_dash_word(given) {
            self.refused.push(format!(
                "{given} is not supported: leave it out, or see --help"
            ));
        } else {
            if given.starts_with("--") && given != "--help" {
                self.unknown.push(given.into());
            }
            self.out.arguments.push(argument);
        }
    }

    /// Replaces the cache types that Kiln lacks, in a value that `bench` may give as a list.
    fn respell(&mut self, flag: &str, value: &str) -> String {
        let mut respell = |given: &str| match look_up(CACHE_TYPES, &given.to_ascii_lowercase()) {
            Some((_, own)) if is_cache_type(flag) => {
                let notice = format!("Kiln has no {given} cache, so {flag} is {own}.");
                self.out.notices.push(notice);
                own.to_owned()
            }
            _ => given.to_owned(),
        };
        Vec::from_iter(value.split(',').map(&mut respell)).join(",")
    }

    /// Reports every refused flag at once, so that a pasted command line needs only one round of
    /// edits. A lone unknown flag is left to clap, which may have a suggestion.
    fn finish(mut self) -> Outcome {
        if !self.refused.is_empty() || self.unknown.len() > 1 {
            if !self.unknown.is_empty() {
                let unknown = self.unknown.join(", ");
                self.refused
                    .push(format!("not known: {unknown}; see --help"));
            }
            return Err(Failure::Usage(self.refused.join("; ")));
        }
        let notice =
            |(reason, flags): (_, Vec<_>)| format!("Ignoring {}: {reason}.", flags.join(", "));
        self.out
            .notices
            .extend(self.dropped.into_iter().map(notice));
        Ok(())
    }
}

pub fn find_option<'a>(command: &'a clap::Command, flag: &str) -> Option<&'a clap::Arg> {
    command.get_arguments().find(|option| {
        let aliases = option.get_all_aliases().into_iter().flatten();
        let mut longs = option.get_long().into_iter().chain(aliases);
        longs.any(|long| flag.strip_prefix("--") == Some(long))
            || option
                .get_short()
                .is_some_and(|short| flag == format!("-{short}"))
    })
}

fn is_cache_type(flag: &str) -> bool {
    matches!(flag, "--cache-type-k" | "--cache-type-v")
}

/// llama-bench takes a list of switches.
fn is_switch(text: &str) -> bool {
    (text.split(',')).all(|it| it == "auto" || ON.contains(&it) || OFF.contains(&it))
}

/// Whether it looks like `-md`, which unlike `-t4` cannot be meant as a flag and its value.
fn is_single_dash_word(argument: &str) -> bool {
    let word = argument.strip_prefix('-').unwrap_or_default();
    word.len() > 1
        && !word.starts_with('-')
        && word.bytes().all(|b| b.is_ascii_lowercase() || b == b'-')
}
