//! Catches the errors of a wgpu device, which by default panics on them.

use std::sync::{Arc, OnceLock};

use kiln_base::one_line;
use wgpu::{ErrorFilter, ErrorScopeGuard};

pub enum GpuFault {
    OutOfMemory,
    Lost(String),
    Refused(String),
}

/// The first thing that went wrong. Nothing that the device gives afterwards is trusted.
pub type FirstFault = Arc<OnceLock<GpuFault>>;

/// Catches the errors of this thread's calls, and notes the first when it is dropped.
pub struct ErrorScope {
    scopes: Vec<ErrorScopeGuard>,
    first: FirstFault,
}

impl From<wgpu::Error> for GpuFault {
    fn from(error: wgpu::Error) -> Self {
        match error {
            wgpu::Error::OutOfMemory { .. } => Self::OutOfMemory,
            other => Self::Refused(one_line(&other.to_string())),
        }
    }
}

/// Takes over the handlers of a device that is Kiln's alone.
pub fn catch_all(device: &wgpu::Device, first: &FirstFault) {
    let (on_error, on_loss) = (first.clone(), first.clone());
    device.on_uncaptured_error(Arc::new(move |error| {
        on_error.get_or_init(|| error.into());
    }));
    device.set_device_lost_callback(move |_, message| {
        on_loss.get_or_init(|| GpuFault::Lost(one_line(&message)));
    });
}

impl ErrorScope {
    pub fn new(device: &wgpu::Device, first: &FirstFault) -> Self {
        // Running out of memory causes the other errors, so its scope is pushed last and popped
        // first.
        let kinds = [
            ErrorFilter::Validation,
            ErrorFilter::Internal,
            ErrorFilter::OutOfMemory,
        ];
        Self {
            scopes: kinds.map(|kind| device.push_error_scope(kind)).into(),
            first: first.clone(),
        }
    }
}

impl Drop for ErrorScope {
    fn drop(&mut self) {
        // In a browser each answer takes a round trip, so they are all asked for first.
        for answer in Vec::from_iter(self.scopes.drain(..).rev().map(ErrorScopeGuard::pop)) {
            if let Some(error) = crate::block_on(answer) {
                self.first.get_or_init(|| error.into());
            }
        }
    }
}
