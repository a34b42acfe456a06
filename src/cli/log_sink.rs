//! A destination of the log that can be kept from ever blocking those who write to it.

use std::io::{self, Write};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// Lines beyond this many are dropped while nothing reads the log.
const MAX_QUEUED_LINES: usize = 4096;
/// How long the end of the process waits for the queued lines.
const DRAIN_TIME: Duration = Duration::from_secs(1);

pub enum LogSink {
    Direct(Mutex<Box<dyn Write + Send>>),
    /// A thread does the writing, so a pipe that has filled up stops only that.
    Queued {
        queue: SyncSender<Entry>,
        dropped: Arc<AtomicUsize>,
    },
}

pub enum Entry {
    Line(Vec<u8>),
    /// The sender is dropped once the earlier lines have been written.
    Mark(Sender<()>),
}

impl LogSink {
    pub fn new(mut out: impl Write + Send + 'static, must_not_block: bool) -> io::Result<Self> {
        if !must_not_block {
            return Ok(Self::Direct(Mutex::new(Box::new(out))));
        }
        let ((queue, entries), dropped) = (
            mpsc::sync_channel(MAX_QUEUED_LINES),
            Arc::<AtomicUsize>::default(),
        );
        let count = dropped.clone();
        // A closed pipe or a full disk is no reason to stop the work, so errors are ignored.
        std::thread::Builder::new()
            .name("kiln-log".into())
            .spawn(move || {
                for entry in entries {
                    match entry {
                        Entry::Line(line) => drop(out.write_all(&line)),
                        Entry::Mark(done) => drop(done),
                    }
                    if let count @ 1.. = count.swap(0, Relaxed) {
                        let _ = writeln!(
                            out,
                            "warning: {count} lines were dropped while nothing read the log"
                        );
                    }
                }
            })?;
        Ok(Self::Queued { queue, dropped })
    }

    /// Waits briefly for the lines that are queued.
    pub fn drain(&self) {
        let (mark, done) = mpsc::channel();
        if let Self::Queued { queue, .. } = self
            && queue.try_send(Entry::Mark(mark)).is_ok()
        {
            let _ = done.recv_timeout(DRAIN_TIME);
        }
    }
}

/// Each call has to write whole lines.
impl Write for &LogSink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match self {
            LogSink::Direct(out) => out
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .write_all(line)?,
            LogSink::Queued { queue, dropped } => {
                dropped.fetch_add(
                    queue.try_send(Entry::Line(line.into())).is_err().into(),
                    Relaxed,
                );
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
