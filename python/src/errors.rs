//! Kiln's errors as the exceptions of `kiln/_errors.py`.

use kiln::ErrorKind;
use pyo3::{PyErr, import_exception};

import_exception!(kiln._errors, Error);
import_exception!(kiln._errors, InputError);
import_exception!(kiln._errors, TooLongError);
import_exception!(kiln._errors, FileError);
import_exception!(kiln._errors, ModelError);
import_exception!(kiln._errors, DeviceError);
import_exception!(kiln._errors, DownloadError);

pub fn exception(error: kiln::Error) -> PyErr {
    let message = reworded(&error.to_string());
    match error.kind() {
        ErrorKind::Input => InputError::new_err(message),
        ErrorKind::TooLong => TooLongError::new_err(message),
        ErrorKind::Io => FileError::new_err(message),
        ErrorKind::Model => ModelError::new_err(message),
        ErrorKind::Device => DeviceError::new_err(message),
        ErrorKind::Download => DownloadError::new_err(message),
        _ => Error::new_err(message),
    }
}

/// The library's remedies name the builder's methods, which are `Model`'s keywords here.
pub fn reworded(message: &str) -> String {
    message.replace("the builder's `", "Model's `")
}
