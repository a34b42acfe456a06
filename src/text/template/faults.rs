//! The errors of a template, in either language.

use kiln_base::{Cause, Error};

pub fn too_many_steps() -> Error {
    let problem = "takes too many steps";
    Cause::TemplateTooCostly { problem }.into()
}

pub fn too_much_output() -> Error {
    let problem = "writes more than 16 MiB";
    Cause::TemplateTooCostly { problem }.into()
}

pub fn is_too_costly(error: &Error) -> bool {
    matches!(error.cause(), Some(Cause::TemplateTooCostly { .. }))
}

pub fn unusable(reason: &str) -> Error {
    Cause::UnusableTemplate {
        reason: reason.into(),
    }
    .into()
}

/// Makes a message one line, of a length that is enough for the explanations that published
/// templates raise.
pub fn one_line(message: &str) -> String {
    let printable = |letter: char| if letter.is_control() { ' ' } else { letter };
    message.chars().take(300).map(printable).collect()
}
