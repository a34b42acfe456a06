//! The C interface: a thin layer over the Rust API, from which `include/kiln.h` is generated.

// One contract covers every pointer. It heads the header, from cbindgen.toml.
#![allow(clippy::missing_safety_doc)]

mod arguments;
mod model;
mod reply;
mod request;
mod status;
