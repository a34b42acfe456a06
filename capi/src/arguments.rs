//! Checks what C passes.

use std::ffi::{CStr, c_char};
use std::str::FromStr;

use crate::status::{CallError, CallResult, Status, guarded};

pub fn given<T>(name: &str, pointer: Option<T>) -> CallResult<T> {
    pointer.ok_or_else(|| CallError::input(format!("{name} is null; give a pointer")))
}

/// # Safety
/// `pointer` is null, or a string that lives for `'a`.
pub unsafe fn text<'a>(name: &str, pointer: *const c_char) -> CallResult<&'a str> {
    given(name, (!pointer.is_null()).then_some(()))?;
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }
        .to_str()
        .map_err(|fault| {
            let at = fault.valid_up_to();
            CallError::input(format!("{name} is not UTF-8 at byte {at}; convert it"))
        })
}

pub fn parsed<T: FromStr>(name: &str, value: &str, expected: &str) -> CallResult<T> {
    (value.parse())
        .map_err(|_| CallError::input(format!("{name} cannot be {value:?}; use {expected}")))
}

/// # Safety
/// `pointer` is null, or points to `count` items that live for `'a`.
pub unsafe fn array<'a, T>(name: &str, pointer: *const T, count: usize) -> CallResult<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    given(name, (!pointer.is_null()).then_some(()))?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// Writes a result, which need not have been initialised.
///
/// # Safety
/// `out` is null, or can be written.
pub unsafe fn put<T>(name: &str, out: *mut T, value: T) -> CallResult {
    let out = given(name, std::ptr::NonNull::new(out))?;
    // SAFETY: the caller's promise.
    unsafe { out.write(value) };
    Ok(())
}

/// Makes a handle. After a failure it is null, so that it can be freed all the same.
///
/// # Safety
/// As for [`put`].
pub unsafe fn create<T>(
    name: &str,
    out: *mut *mut T,
    make: impl FnOnce() -> CallResult<T>,
) -> Status {
    // SAFETY: the caller's promise.
    guarded(|| unsafe {
        put(name, out, std::ptr::null_mut())?;
        put(name, out, Box::into_raw(Box::new(make()?)))
    })
}

/// # Safety
/// `handle` is null, or came from [`create`] and is not used again.
pub unsafe fn free<T>(handle: *mut T) {
    // SAFETY: the caller's promise.
    let handle = (!handle.is_null()).then(|| unsafe { Box::from_raw(handle) });
    guarded(|| {
        drop(handle);
        Ok(())
    });
}

/// Copies all of `items` into a caller's buffer, or none. Either way it writes their number.
///
/// # Safety
/// `buffer` is null or has room for `capacity` items, and `length` is as for [`put`].
pub unsafe fn fill<T: Copy>(
    items: &[T],
    buffer: *mut T,
    capacity: usize,
    length: *mut usize,
) -> CallResult {
    given(
        "the buffer",
        (capacity == 0 || !buffer.is_null()).then_some(()),
    )?;
    // SAFETY: the caller's promise.
    unsafe { put("length", length, items.len()) }?;
    if items.len() > capacity {
        let message = format!(
            "the buffer holds {capacity} items; give one for {}",
            items.len()
        );
        return Err(CallError(Status::Capacity, message));
    } else if !items.is_empty() {
        // SAFETY: it has room, and `items` is Kiln's own memory.
        unsafe { buffer.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    }
    Ok(())
}
