//! `kiln serve --open`

use std::ffi::OsString;
use std::process::{Command, Stdio};

const SYSTEM_OPENER: &str = if cfg!(windows) {
    "explorer"
} else if cfg!(target_os = "macos") {
    "open"
} else {
    "xdg-open"
};

/// Shows `url` in the program that `BROWSER` names, or else in the system's browser.
pub fn open(url: &str) {
    let chosen = std::env::var_os("BROWSER").filter(|it| !it.is_empty());
    let (program, url) = (
        chosen.unwrap_or(OsString::from(SYSTEM_OPENER)),
        url.to_owned(),
    );
    // A browser that was not yet running returns only when it is closed.
    std::thread::spawn(move || {
        let mut command = Command::new(&program);
        command.arg(&url).stdin(Stdio::null()).stdout(Stdio::null());
        let fault = match command.stderr(Stdio::null()).status() {
            // Explorer's status is 1 even when it succeeds.
            Ok(status) if status.success() || cfg!(windows) => return,
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        let program = program.display();
        tracing::warn!("warning: cannot start {program}: {fault}; open {url}, or set BROWSER");
    });
}
