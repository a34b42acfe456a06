//! How errors and panics become a code and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use kiln::ErrorKind;

/// How a call went.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum Status {
    Ok = 0,
    /// An argument is wrong, or the model is not made for this kind of request.
    Input = 1,
    /// A prompt or a text has more tokens than the context holds.
    TooLong = 2,
    /// A file cannot be read or written.
    Io = 3,
    /// The file is damaged, is not a model, or needs something that Kiln lacks.
    Model = 4,
    /// A device is missing, has too little memory, or has failed.
    Device = 5,
    /// Hugging Face cannot be reached, or refused.
    Download = 6,
    /// The buffer is too small. The length that the result needs has been written.
    Capacity = 7,
    /// A fault in Kiln itself.
    Internal = 8,
}

pub struct CallError(pub Status, pub String);

pub type CallResult<T = ()> = Result<T, CallError>;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

impl CallError {
    pub fn input(message: String) -> Self {
        Self(Status::Input, message)
    }
}

impl From<kiln::Error> for CallError {
    fn from(error: kiln::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Input => Status::Input,
            ErrorKind::TooLong => Status::TooLong,
            ErrorKind::Io => Status::Io,
            ErrorKind::Model => Status::Model,
            ErrorKind::Device => Status::Device,
            ErrorKind::Download => Status::Download,
            _ => Status::Internal,
        };
        Self(status, error.to_string())
    }
}

/// The body of every function that does any work, so that no panic reaches C.
pub fn guarded(work: impl FnOnce() -> CallResult) -> Status {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        let message = "Kiln met a fault of its own; report it, and load the model again";
        Err(CallError(Status::Internal, message.into()))
    });
    let Err(CallError(status, message)) = outcome else {
        return Status::Ok;
    };
    let message = CString::new(message.replace(char::is_control, " ")).unwrap_or_default();
    // A C++ destructor may get here while the thread is ending.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    status
}

/// One line with the cause of this thread's last failure, and a remedy; empty before any.
/// It is valid until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn kiln_last_error() -> *const c_char {
    (LAST_ERROR.try_with(|last| last.borrow().as_ptr())).unwrap_or(c"".as_ptr())
}

/// Such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn kiln_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[test]
fn a_panic_becomes_a_status_and_a_message_of_its_thread() {
    let last = || LAST_ERROR.with_borrow(|last| last.to_str().unwrap().to_owned());
    assert_eq!(guarded(|| panic!("a fault")), Status::Internal);
    assert!(last().contains("report it"));
    assert_eq!(std::thread::spawn(last).join().unwrap(), "");
}
