//! `kiln completions`

use clap_complete::Shell;

use super::{Outcome, output};

#[derive(clap::Args)]
pub struct CompletionsCommand {
    /// The shell, which has to load what is printed
    shell: Shell,
}

impl CompletionsCommand {
    pub fn run(self) -> Outcome {
        // The generator would panic at a closed pipe.
        let mut list = Vec::new();
        clap_complete::generate(self.shell, &mut super::command(), "kiln", &mut list);
        output::print(String::from_utf8_lossy(&list).into_owned())
    }
}
