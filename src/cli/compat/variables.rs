//! Settings that stand for flags which were not given: llama.cpp's `LLAMA_ARG_*` variables, Ollama's
//! variables, and the keys of a preset.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};

use super::tables::{self, HARMLESS, IMPLIED, OFF, ON, VARIABLES, look_up};
use super::{Translated, find_option, translate};
use crate::cli::{Failure, Outcome, usage_failure};

const PREFIX: &str = "LLAMA_ARG_";
/// The commands whose counterparts in llama.cpp read the variables.
const COMMANDS: [&str; 3] = ["serve", "run", "chat"];
/// The ids of the arguments that name a model. If one is given, no setting adds another.
const MODEL_IDS: [&str; 3] = ["positional", "model", "hf_repo"];

pub struct Setting {
    /// What messages call it.
    pub label: String,
    pub flag: String,
    /// The flag's value, or whether a flag without one is on.
    pub value: OsString,
}

/// A command line that has been parsed.
#[derive(Clone)]
pub struct CommandLine<'a> {
    kiln: &'a clap::Command,
    arguments: Vec<OsString>,
    /// The index of the first argument after the command's name.
    start: usize,
    pub matches: ArgMatches,
    /// What the user should know about the changes to it.
    pub notices: Vec<String>,
}

fn flag_for_variable(name: &str) -> String {
    let usual = || format!("--{}", name.to_ascii_lowercase().replace('_', "-"));
    look_up(VARIABLES, name).map_or_else(usual, |(_, flag)| flag.into())
}

/// The flag that a preset's key means. The key is a flag without its dashes, or a variable's name.
#[cfg(feature = "server")]
pub fn flag_for_key(key: &str) -> String {
    let short = format!("-{key}");
    match (key.strip_prefix(PREFIX), look_up(tables::SPELLINGS, &short)) {
        (Some(name), _) => flag_for_variable(name),
        (_, Some((_, long))) => long.into(),
        _ if key.len() == 1 || look_up(HARMLESS, &short).is_some() => short,
        _ => format!("-{}", short.replace('_', "-")),
    }
}

impl<'a> CommandLine<'a> {
    pub fn new(kiln: &'a clap::Command, line: Translated, matches: ArgMatches) -> Self {
        Self {
            kiln,
            arguments: line.arguments,
            start: line.start,
            matches,
            notices: line.notices,
        }
    }

    fn command(&self) -> Option<&'a clap::Command> {
        self.kiln.find_subcommand(self.matches.subcommand_name()?)
    }

    fn option(&self, flag: &str) -> Option<&'a Arg> {
        find_option(self.command()?, flag).or(find_option(self.kiln, flag))
    }

    #[cfg(feature = "server")]
    pub fn has_option(&self, flag: &str) -> bool {
        self.option(flag).is_some()
    }

    /// The `LLAMA_ARG_*` variables, if the command reads them.
    pub fn llama_variables(&self) -> Vec<Setting> {
        let is_read = (self.matches.subcommand_name()).is_some_and(|it| COMMANDS.contains(&it));
        let variables = std::env::vars_os().filter(|(_, value)| is_read && !value.is_empty());
        let mut variables = Vec::from_iter(variables);
        variables.sort();
        let setting = |(variable, value): (OsString, OsString)| {
            let label = variable.into_string().ok()?;
            let flag = flag_for_variable(label.strip_prefix(PREFIX)?);
            Some(Setting { label, flag, value })
        };
        variables.into_iter().filter_map(setting).collect()
    }

    /// Adds the settings that the command line does not overrule, and parses it again. Returns the
    /// labels of those.
    pub fn add_settings(&mut self, settings: &[Setting]) -> Outcome<Vec<String>> {
        let (mut flags, mut used) = (Vec::new(), Vec::new());
        for setting in settings {
            if let Some((option, argument)) = self.argument(setting)?
                && !self.overrules(option)
            {
                flags.push(argument);
                used.push(setting.label.clone());
            }
        }
        used.dedup();
        if flags.is_empty() {
            return Ok(used);
        }
        // They go first, so that a flag which overrides one of them has the last word.
        let (before, after) = self.arguments.split_at(self.start);
        let added = translate(before.iter().cloned().chain(flags), self.kiln)?;
        self.arguments = [&added.arguments[..], after].concat();
        self.notices.extend(added.notices);
        let parsed = self.kiln.clone().try_get_matches_from(&self.arguments);
        self.matches = parsed.map_err(usage_failure)?;
        Ok(used)
    }

    /// The same for variables, whose names begin with `prefix`, with a notice.
    pub fn add_variables(&mut self, prefix: &str, settings: &[Setting]) -> Outcome {
        let used = self
            .add_settings(settings)
            .map_err(|failure| match failure {
                Failure::Usage(fault) if !fault.contains(prefix) => {
                    Failure::Usage(format!("in the {prefix} variables: {fault}"))
                }
                failure => failure,
            })?;
        if !used.is_empty() {
            self.notices.push(format!("Using {}.", used.join(", ")));
        }
        Ok(())
    }

    fn overrules(&self, option: &Arg) -> bool {
        let Some((command, (_, matches))) = self.command().zip(self.matches.subcommand()) else {
            return false;
        };
        let is_given = |it: &&Arg| {
            matches.value_source(it.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let names_model = |it: &Arg| MODEL_IDS.contains(&it.get_id().as_str());
        let conflicts =
            |a: &Arg, b: &Arg| !a.is_global_set() && command.get_arg_conflicts_with(a).contains(&b);
        command.get_arguments().filter(is_given).any(|other| {
            other == option
                || names_model(other) && names_model(option)
                || conflicts(other, option)
                || conflicts(option, other)
        })
    }

    /// The option that a setting stands for, and its argument. One that Kiln lacks gets a notice.
    fn argument(&mut self, setting: &Setting) -> Outcome<Option<(&'a Arg, OsString)>> {
        let Setting { label, flag, value } = setting;
        let switch = value.to_str().unwrap_or_default().to_ascii_lowercase();
        let (is_on, is_off) = (ON.contains(&&*switch), OFF.contains(&&*switch));
        let negated = flag.replacen("--", "--no-", 1);
        Ok(match (self.option(flag), self.option(&negated)) {
            (Some(option), _) if option.get_action().takes_values() => {
                let flag = option
                    .get_long()
                    .map_or(flag.clone(), |long| format!("--{long}"));
                Some((
                    option,
                    OsString::from_iter([flag.as_ref(), "=".as_ref(), &**value]),
                ))
            }
            (Some(option), _) if is_on => Some((option, flag.into())),
            (_, Some(option)) if is_off => Some((option, negated.into())),
            (Some(_), _) | (_, Some(_)) if is_on || is_off => None,
            (Some(_), _) | (_, Some(_)) => {
                return Err(Failure::Usage(format!("set {label} to 1 or 0")));
            }
            (None, None) => {
                let is_others =
                    (self.kiln.get_subcommands()).any(|it| find_option(it, flag).is_some());
                let is_implied = !is_off && tables::arity_in(IMPLIED, flag).is_some();
                if !is_others && !is_implied {
                    self.notices.push(match look_up(HARMLESS, flag) {
                        Some((_, reason)) => format!("Ignoring {label}: {reason}."),
                        None => format!("warning: {label} is not supported, and is ignored"),
                    });
                }
                None
            }
        })
    }
}
