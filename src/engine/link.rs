//! What the callers' threads share with the engine's: tickets, event sinks, and statistics.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, mpsc};
use std::thread::{self, JoinHandle, Thread};

use kiln_base::{Cause, Error, lock};

use super::caller::Caller;
use super::event::{Event, Stats};
use super::request::Refusal;

/// The engine's state, as any thread sees it.
pub struct EngineStatus {
    stats: Mutex<Stats>,
    /// The most jobs that may be waiting and running together; see [`Self::slots`].
    capacity: usize,
    pub thread: OnceLock<Thread>,
    pub failure: OnceLock<Error>,
}

/// A job's claim on the engine's capacity. It counts the job as waiting or running until it is
/// dropped.
pub struct QueueSlot {
    status: Arc<EngineStatus>,
    caller: Caller,
    is_running: bool,
}

/// A handle to a queued request. Dropping it cancels the request.
pub struct Ticket {
    /// The prompt as the model reads it, for a request that generates.
    pub prompt: Vec<u32>,
    pub(super) cancelled: Arc<AtomicBool>,
}

/// The events of a request, for a caller that can wait. Dropping it cancels the request.
pub struct Stream {
    pub ticket: Ticket,
    pub events: mpsc::Receiver<Event>,
}

/// Where the events of all choices of a request go.
pub struct Client {
    pub caller: Caller,
    cancelled: Arc<AtomicBool>,
    sink: Mutex<Sink>,
}

struct Sink {
    send: Box<dyn FnMut(Event) + Send>,
    unfinished: usize,
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|error| {
        let reason = error.to_string();
        Cause::NoThread { reason }.into()
    })
}

impl EngineStatus {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            stats: Mutex::default(),
            capacity,
            thread: OnceLock::new(),
            failure: OnceLock::new(),
        })
    }

    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        lock(&self.stats)
    }

    /// Makes the engine's thread look for work, if it sleeps.
    pub fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    /// Takes slots for `count` jobs, and returns them with the number of jobs that wait ahead.
    ///
    /// A caller that is alone may have any number. And so that a few callers with many choices
    /// cannot shut the others out, a caller's first job counts only against other callers.
    pub fn slots(
        self: &Arc<Self>,
        caller: &Caller,
        count: usize,
    ) -> Result<(Vec<QueueSlot>, usize), Refusal> {
        if let Some(failure) = self.failure.get() {
            return Err(Refusal::Failed(failure.clone()));
        }
        let mut stats = self.stats();
        let (ahead, taken) = (stats.waiting, stats.waiting + stats.running);
        let own = caller.jobs().load(Relaxed);
        let load = if own + count == 1 {
            stats.callers
        } else {
            taken
        };
        if taken > own && load + count > self.capacity {
            return Err(Refusal::QueueFull);
        }
        stats.waiting += count;
        stats.callers += usize::from(caller.jobs().fetch_add(count, Relaxed) == 0);
        let slot = |_| QueueSlot {
            status: self.clone(),
            caller: caller.clone(),
            is_running: false,
        };
        Ok(((0..count).map(slot).collect(), ahead))
    }

    /// Why a request will not be finished.
    pub fn cause(&self) -> Error {
        let stopped = "the model was unloaded before the reply was complete; send it again";
        (self.failure.get().cloned()).unwrap_or_else(|| Error::Device(stopped.into()))
    }
}

impl QueueSlot {
    pub fn set_running(&mut self, is_running: bool) {
        let mut stats = self.status.stats();
        *count_of(&mut stats, self.is_running) -= 1;
        *count_of(&mut stats, is_running) += 1;
        self.caller
            .running()
            .fetch_sub(self.is_running.into(), Relaxed);
        self.caller.running().fetch_add(is_running.into(), Relaxed);
        self.is_running = is_running;
    }
}

impl Drop for QueueSlot {
    fn drop(&mut self) {
        let mut stats = self.status.stats();
        *count_of(&mut stats, self.is_running) -= 1;
        self.caller
            .running()
            .fetch_sub(self.is_running.into(), Relaxed);
        stats.callers -= usize::from(self.caller.jobs().fetch_sub(1, Relaxed) == 1);
    }
}

fn count_of(stats: &mut Stats, is_running: bool) -> &mut usize {
    match is_running {
        true => &mut stats.running,
        false => &mut stats.waiting,
    }
}

impl Ticket {
    pub(super) fn new(prompt: &[u32]) -> Self {
        Self {
            prompt: prompt.into(),
            cancelled: Arc::default(),
        }
    }

    /// Returns the cancellation flag. Setting it is the same as [`Self::cancel`].
    pub fn flag(&self) -> Arc<AtomicBool> {
        self.cancelled.clone()
    }

    /// Cancels the request. The work stops after the step in progress.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Iterator for Stream {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        self.events.recv().ok()
    }
}

impl Client {
    pub fn new(
        caller: Caller,
        ticket: &Ticket,
        choices: usize,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Self {
        Self {
            caller,
            cancelled: ticket.cancelled.clone(),
            sink: Mutex::new(Sink {
                send: Box::new(sink),
                unfinished: choices,
            }),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    /// Sends an event, unless the request has already failed or its last choice has finished.
    pub fn send(&self, event: Event) {
        let mut sink = lock(&self.sink);
        match event {
            _ if sink.unfinished == 0 => return,
            Event::Finished { .. } => sink.unfinished -= 1,
            Event::Failed(_) => {
                sink.unfinished = 0;
                self.cancelled.store(true, Relaxed);
            }
            _ => {}
        }
        self.caller.produce(&event);
        (sink.send)(event);
    }
}

/// Sends a failure if the request has not ended, so that its caller hears of it however a job is
/// lost.
impl Drop for Client {
    fn drop(&mut self) {
        let fault = "the engine stopped before the reply was complete; send the request again";
        self.send(Event::Failed(Error::Device(fault.into())));
    }
}
