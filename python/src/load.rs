//! Loads a model on a thread of its own, so that Ctrl-C need not wait for a download or a conversion.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use kiln::bindings::{self, Bars};
use kiln_base::Cause;
use kiln_base::progress::Progress;
use kiln_server::{LocalServer, SettingNames};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::{Error, exception, reworded};
use crate::options;
use crate::server::Server;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// The size of a main thread's stack, on which the command loads.
const STACK_BYTES: usize = 8 << 20;
const SETTING_NAMES: SettingNames = SettingNames::local("Model's `chat_template`");

enum Report {
    /// The name of a method of `logging.Logger`, and its message.
    Log(&'static str, String),
    Done(Box<Result<LocalServer, kiln::Error>>),
}

struct Reporter {
    reports: mpsc::Sender<Report>,
    /// They show only on a terminal.
    bars: Bars,
    is_cancelled: Arc<AtomicBool>,
}

#[pyfunction]
pub fn load(py: Python, name: PathBuf, keywords: &Bound<PyDict>) -> PyResult<Server> {
    let mut builder = kiln::Model::builder(&name);
    for (keyword, value) in keywords.iter().filter(|(_, value)| !value.is_none()) {
        builder = options::set(builder, keyword.extract()?, &value)?;
    }
    let ((sender, reports), is_cancelled) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
    let reporter = Reporter {
        reports: sender,
        bars: Bars::default(),
        is_cancelled: is_cancelled.clone(),
    };
    let work = move || {
        let name = name.to_string_lossy().into();
        let server = bindings::serve_locally(builder, name, &SETTING_NAMES, &reporter);
        let _ = reporter.reports.send(Report::Done(server.into()));
    };
    let thread = std::thread::Builder::new().name("kiln-load".into());
    thread.stack_size(STACK_BYTES).spawn(work)?;
    wait(py, reports).inspect_err(|_| is_cancelled.store(true, Relaxed))
}

fn wait(py: Python, mut reports: mpsc::Receiver<Report>) -> PyResult<Server> {
    let logger = py.import("logging")?.call_method1("getLogger", ("kiln",))?;
    loop {
        // A receiver may be sent to another thread, but not shared with one.
        let reports = &mut reports;
        match py.detach(move || reports.recv_timeout(SIGNAL_INTERVAL)) {
            Ok(Report::Log(level, text)) => drop(logger.call_method1(level, (text,))?),
            Ok(Report::Done(server)) => return server.map(Server::new).map_err(exception),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::new_err(
                    "loading met a bug in Kiln; please report it",
                ));
            }
        }
    }
}

impl Progress for Reporter {
    fn start(&self, task: &str, total_bytes: u64) {
        self.bars.start(task, total_bytes);
    }

    fn advance(&self, bytes: u64) {
        match self.is_cancelled() {
            true => self.bars.finish(),
            false => self.bars.advance(bytes),
        }
    }

    fn finish(&self) {
        self.bars.finish();
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    fn notice(&self, text: &str) {
        let _ = self.reports.send(match text.strip_prefix("warning: ") {
            Some(text) => Report::Log("warning", reworded(text)),
            None => Report::Log("info", text.into()),
        });
    }

    fn warn(&self, cause: &Cause) {
        self.notice(&format!("warning: {}", bindings::explain(cause)));
    }
}
