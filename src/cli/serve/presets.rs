//! `--models-preset`, whose keys are flags for one model each.

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, FromArgMatches};
use kiln_base::{Error, quoted};
use kiln_store::Presets;

use super::loader::ModelFlags;
use crate::cli::compat::{self, CommandLine, Setting};
use crate::cli::{Failure, Outcome, prompt};

pub struct Preset {
    pub name: String,
    /// The model that it names, and whether that can only be on the hub.
    pub source: Option<(OsString, bool)>,
    pub flags: ModelFlags,
    /// Whether the section sets any flag itself, apart from the model.
    pub has_own_flags: bool,
}

/// Returns the flags for a model without a section, and the sections. The command line overrules a
/// section, and a section overrules `[*]`.
pub fn read(path: &Path, line: &CommandLine) -> Outcome<(ModelFlags, Vec<Preset>)> {
    let shown = path.display();
    let presets = Presets::parse(&prompt::read(path)?);
    let Presets { shared, models } =
        presets.map_err(|it| Error::Input(format!("{shown}, {it}")))?;
    let mut notices = Vec::new();
    let mut section = |name: &str, keys: &[(String, String)]| {
        section(name, &shared, keys, line, &mut notices).map_err(|failure| match failure {
            Failure::Usage(fault) => {
                Error::Input(format!("{shown}, in {}: {fault}", quoted(name))).into()
            }
            failure => failure,
        })
    };
    let others = section("*", &[])?.flags;
    let sections = models.iter().map(|(name, keys)| section(name, keys));
    let sections = sections.collect::<Outcome<_>>()?;
    notices.sort();
    notices.dedup();
    notices.iter().for_each(|notice| note!("{notice}"));
    Ok((others, sections))
}

fn section(
    name: &str,
    shared: &[(String, String)],
    own: &[(String, String)],
    line: &CommandLine,
    notices: &mut Vec<String>,
) -> Outcome<Preset> {
    let mut source = None;
    let mut rest = settings(shared, &mut source, line, notices);
    let own = settings(own, &mut source, line, notices);
    rest.retain(|shared| own.iter().all(|it| it.flag != shared.flag));
    let has_own_flags = !own.is_empty();
    let mut line = line.clone();
    line.notices.clear();
    // Added first, the section's keys also overrule those that conflict with them, as `mmproj` does
    // `no-mmproj`. That fails if one of them requires a key of `[*]`, and then all go in together.
    let mut with_own = line.clone();
    match with_own.add_settings(&own) {
        Ok(_) => line = with_own,
        Err(_) => rest.extend(own),
    }
    line.add_settings(&rest)?;
    notices.append(&mut line.notices);
    let (_, matches) = line
        .matches
        .subcommand()
        .expect("it is a command line of `serve`");
    let flags = ModelFlags::from_arg_matches(matches).map_err(crate::cli::usage_failure)?;
    flags.check()?;
    Ok(Preset {
        name: name.into(),
        source,
        flags,
        has_own_flags,
    })
}

/// The flags that the keys stand for. A key that names a model goes into `source`.
fn settings(
    keys: &[(String, String)],
    source: &mut Option<(OsString, bool)>,
    line: &CommandLine,
    notices: &mut Vec<String>,
) -> Vec<Setting> {
    let per_model = ModelFlags::augment_args(clap::Command::new("serve"));
    let mut settings = Vec::<Setting>::new();
    for (key, value) in keys {
        let (label, flag) = (
            format!("the preset's {}", quoted(key)),
            compat::flag_for_key(key),
        );
        match &*flag {
            "--version" => {}
            "-m" | "--model" => *source = Some((value.into(), false)),
            "--hf-repo" => *source = Some((value.into(), true)),
            "--load-on-startup" | "--stop-timeout" => notices.push(format!(
                "Ignoring {label}: a model is loaded by its first request."
            )),
            _ if line.has_option(&flag) && compat::find_option(&per_model, &flag).is_none() => {
                notices.push(format!(
                    "warning: {label} is for the whole server, and is ignored"
                ))
            }
            _ => {
                settings.retain(|earlier| earlier.flag != flag);
                settings.push(Setting {
                    label,
                    flag,
                    value: value.into(),
                });
            }
        }
    }
    settings
}
