fn main() {
    // maturin does this itself, but macOS needs it for a plain `cargo build` too.
    pyo3_build_config::add_extension_module_link_args();
}
