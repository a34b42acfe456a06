fn main() -> std::process::ExitCode {
    // Mesa's layer that looks for the desktop's GPU prints an error where there is no desktop.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    kiln::cli::main()
}
