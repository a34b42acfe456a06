//! llama.cpp's `LLAMA_ARG_*` variables, each of which stands for a flag that was not given.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};

use super::tables::{self, HARMLESS, IMPLIED, OFF, ON, VARIABLES, look_up};
use super::{Translated, find_option, translate};
use crate::cli::{Failure, Outcome};

const PREFIX: &str = "LLAMA_ARG_";
/// The commands whose counterparts in llama.cpp read them.
const COMMANDS: [&str; 3] = ["serve", "run", "chat"];
/// The ids of the arguments that name a model. If one is given, no variable adds another.
const MODEL_IDS: [&str; 3] = ["positional", "model", "hf_repo"];

/// Adds the variables' flags to a command line that has been parsed into `matches`. Returns whether
/// it added any.
pub fn add_variables(
    line: &mut Translated,
    kiln: &clap::Command,
    matches: &ArgMatches,
) -> Outcome<bool> {
    let chosen = matches
        .subcommand()
        .filter(|(name, _)| COMMANDS.contains(name));
    let Some((command, matches)) =
        chosen.and_then(|(name, it)| Some((kiln.find_subcommand(name)?, it)))
    else {
        return Ok(false);
    };
    let is_given =
        |it: &&Arg| matches.value_source(it.get_id().as_str()) == Some(ValueSource::CommandLine);
    let given: Vec<_> = command.get_arguments().filter(is_given).collect();
    let is_overruled = |option: &Arg| {
        let names_model = |it: &Arg| MODEL_IDS.contains(&it.get_id().as_str());
        let conflicts =
            |a: &Arg, b: &Arg| !a.is_global_set() && command.get_arg_conflicts_with(a).contains(&b);
        given.iter().any(|&other| {
            other == option
                || names_model(other) && names_model(option)
                || conflicts(other, option)
                || conflicts(option, other)
        })
    };

    let mut variables: Vec<_> = std::env::vars_os()
        .filter(|(_, value)| !value.is_empty())
        .collect();
    variables.sort();
    let (mut flags, mut used, mut ignored) = (Vec::new(), Vec::new(), Vec::new());
    for (variable, value) in &variables {
        let Some(name) = variable.to_str().and_then(|it| it.strip_prefix(PREFIX)) else {
            continue;
        };
        let usual = format!("--{}", name.to_ascii_lowercase().replace('_', "-"));
        let flag = look_up(VARIABLES, name).map_or(&*usual, |(_, flag)| flag);
        let switch = value.to_str().unwrap_or_default().to_ascii_lowercase();
        let (is_on, is_off) = (ON.contains(&&*switch), OFF.contains(&&*switch));
        let find = |flag: &str| find_option(command, flag).or(find_option(kiln, flag));
        let negated = flag.replacen("--", "--no-", 1);
        let (option, argument) = match (find(flag), find(&negated)) {
            (Some(option), _) if option.get_action().takes_values() => (
                option,
                OsString::from_iter([flag.as_ref(), "=".as_ref(), &**value]),
            ),
            (Some(option), _) if is_on => (option, flag.into()),
            (_, Some(option)) if is_off => (option, negated.into()),
            (Some(_), _) | (_, Some(_)) if is_on || is_off => continue,
            (Some(_), _) | (_, Some(_)) => {
                return Err(Failure::Usage(format!("set {PREFIX}{name} to 1 or 0")));
            }
            (None, None) => {
                let is_others = kiln
                    .get_subcommands()
                    .any(|it| find_option(it, flag).is_some());
                let is_implied = !is_off && tables::arity_in(IMPLIED, flag).is_some();
                if !is_others && !is_implied {
                    let reason = look_up(HARMLESS, flag).map(|(_, reason)| reason);
                    ignored.push(match reason {
                        Some(reason) => format!("Ignoring {PREFIX}{name}: {reason}."),
                        None => format!("warning: {PREFIX}{name} is not supported, and is ignored"),
                    });
                }
                continue;
            }
        };
        if !is_overruled(option) {
            flags.push(argument);
            used.push(format!("{PREFIX}{name}"));
        }
    }
    line.notices.extend(ignored);
    if flags.is_empty() {
        return Ok(false);
    }
    // They go first, so that a flag which overrides one of them has the last word.
    let (before, after) = line.arguments.split_at(line.start);
    let added = translate(before.iter().cloned().chain(flags), kiln)?;
    line.arguments = [&added.arguments[..], after].concat();
    line.notices.push(format!("Using {}.", used.join(", ")));
    line.notices.extend(added.notices);
    Ok(true)
}
