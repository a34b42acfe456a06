//! Lets a signal end the process without leaving temporary files behind.

use kiln_base::files;

/// The signals that a command handles itself.
#[derive(Clone, Copy, PartialEq)]
pub enum OwnSignals {
    None,
    Interrupt,
    InterruptAndTerminate,
}

/// Starts a thread that waits for the other signals. It must be the first thread to be started,
/// since the rest have to inherit the mask that sends those signals to it.
#[cfg(unix)]
pub fn clean_up_on_signals(own: OwnSignals) {
    use std::ptr::{null, null_mut};
    let signals = match own {
        OwnSignals::None => &[libc::SIGHUP, libc::SIGTERM, libc::SIGINT][..],
        OwnSignals::Interrupt => &[libc::SIGHUP, libc::SIGTERM],
        OwnSignals::InterruptAndTerminate => &[libc::SIGHUP],
    };
    // SAFETY: all zeros are valid for both structs, and each pointer is to one of them or may be null.
    let watched = unsafe {
        let (mut set, mut action): (libc::sigset_t, libc::sigaction) = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            // A signal that is ignored, as under `nohup`, stays so.
            if libc::sigaction(signal, null(), &mut action) == 0
                && action.sa_sigaction != libc::SIG_IGN
            {
                libc::sigaddset(&mut set, signal);
            }
        }
        set
    };
    // SAFETY: the set is initialised, and the old mask is not asked for.
    let mask = move |how| unsafe { libc::pthread_sigmask(how, &watched, null_mut()) };
    let wait = move || {
        let mut signal = 0;
        // SAFETY: both pointers are valid for the call.
        while unsafe { libc::sigwait(&watched, &mut signal) } != 0 {}
        files::abandon_writes();
        mask(libc::SIG_UNBLOCK);
        // SAFETY: it takes no pointer. The signal now ends the process, and the parent can tell.
        unsafe { libc::raise(signal) };
        // The first process of a container is immune to that.
        std::process::exit(128 + signal);
    };
    mask(libc::SIG_BLOCK);
    if std::thread::Builder::new()
        .name("kiln-signals".into())
        .spawn(wait)
        .is_err()
    {
        mask(libc::SIG_UNBLOCK);
    }
}

#[cfg(windows)]
pub fn clean_up_on_signals(own: OwnSignals) {
    /// `STATUS_CONTROL_C_EXIT`
    const INTERRUPTED: i32 = 0xC000_013A_u32 as i32;
    if own == OwnSignals::None {
        let _ = ctrlc::set_handler(|| {
            files::abandon_writes();
            std::process::exit(INTERRUPTED);
        });
    }
}
