//! Where notices, the log and panics go: the first two to the console, and a panic into an error.

use std::fmt;

use kiln_base::Cause;
use kiln_base::progress::Progress;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};
use wasm_bindgen::prelude::wasm_bindgen;

use crate::host;
use crate::load::remedy;

#[wasm_bindgen(js_namespace = console)]
extern "C" {
    fn warn(prefix: &str, text: &str);
    fn debug(prefix: &str, text: &str);
}

const PREFIX: &str = "Kiln:";

/// It shows no progress, which the worker counts as it reads the files.
pub struct Console;

pub fn install() {
    let _ = tracing::subscriber::set_global_default(Console);
    // llguidance sets a hook on its first use, which hides the panics that it means to catch. None
    // can be caught here, so it is made to set its hook first.
    let _ = llguidance::panic_utils::catch_unwind(|| Ok(()));
    std::panic::set_hook(Box::new(|info| host::panicked(&info.to_string())));
}

impl Progress for Console {
    fn notice(&self, text: &str) {
        match text.strip_prefix("warning: ") {
            Some(warning) => warn(PREFIX, warning),
            None => debug(PREFIX, text),
        }
    }

    fn warn(&self, cause: &Cause) {
        warn(PREFIX, &cause.explain(remedy));
    }
}

/// What the engine logs about a request is a part of it that has no effect, such as a schema's keyword.
impl Subscriber for Console {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event) {
        event.record(&mut |_: &Field, text: &dyn fmt::Debug| warn(PREFIX, &format!("{text:?}")));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        unreachable!("no span is enabled")
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
