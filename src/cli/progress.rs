//! Progress on stderr: a bar on a terminal, and only the notices in a pipe.

use std::cell::RefCell;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use kiln_base::Cause;
use kiln_base::progress::Progress;

const TEMPLATE: &str =
    "{msg} {wide_bar} {decimal_bytes} / {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
/// Keeps the rate and the estimate moving while a download stalls.
const REDRAW: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Bars {
    current: RefCell<Option<ProgressBar>>,
}

impl Progress for Bars {
    fn start(&self, task: &str, total_bytes: u64) {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        // indicatif hides the bar itself unless stderr is a terminal.
        let bar = ProgressBar::new(total_bytes)
            .with_style(style)
            .with_message(super::output::harmless(task, true).into_owned());
        bar.enable_steady_tick(REDRAW);
        self.current.replace(Some(bar));
    }

    fn advance(&self, bytes: u64) {
        if let Some(bar) = &*self.current.borrow() {
            bar.inc(bytes);
        }
    }

    fn finish(&self) {
        if let Some(bar) = self.current.take() {
            bar.finish_and_clear();
        }
    }

    fn warn(&self, cause: &Cause) {
        self.notice(&format!(
            "warning: {}",
            cause.explain(super::remedy::with_flags)
        ));
    }

    fn notice(&self, text: &str) {
        let print = || note!("{text}");
        match &*self.current.borrow() {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }
}
