//! The WebAssembly module of the npm package. It runs in a worker, and holds one model.
//!
//! Its one export is [`turn`], which pulls the page's orders and pushes its replies through the
//! functions of [`host`]. A turn may be suspended while it waits for the GPU, and since nothing else
//! calls in, nothing can see the engine halfway through a step.

#![cfg(target_family = "wasm")]

mod console;
mod host;
mod load;
mod reply;
mod session;

use std::cell::RefCell;

use session::Session;

thread_local! {
    static SESSION: RefCell<Session> = {
        console::install();
        RefCell::default()
    };
}

/// Carries out the orders that have come, and runs one step. Returns whether any work is left.
///
/// It bypasses wasm-bindgen, since only a bare export can be made to return a promise.
#[unsafe(no_mangle)]
extern "C" fn turn() -> bool {
    SESSION.with_borrow_mut(Session::turn)
}
