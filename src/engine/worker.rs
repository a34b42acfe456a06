//! The engine's thread: it takes messages between steps, and sleeps when there is nothing to do.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use kiln_base::{Error, Result};

use super::embed_queue::{EmbedQueue, EmbedTask};
use super::job::Job;
use super::link::EngineStatus;
use super::scheduler::Scheduler;

pub enum WorkerMessage {
    Generate(Vec<Job>),
    Embed(EmbedTask),
    BetweenSteps(Box<dyn FnOnce(&mut Scheduler) + Send>),
}

pub struct Worker {
    pub scheduler: Option<Scheduler>,
    pub embeddings: Option<EmbedQueue>,
    pub status: Arc<EngineStatus>,
}

impl Worker {
    /// Runs the engine until the last handle is gone.
    pub fn run(mut self, messages: Receiver<WorkerMessage>) {
        let failure = match catch_unwind(AssertUnwindSafe(|| self.work(&messages))) {
            Ok(outcome) => outcome.err(),
            Err(_) => Some(Error::Device(
                "the engine met a fault of its own; report it, and start again".into(),
            )),
        };
        if let Some(failure) = failure {
            self.status.failure.get_or_init(|| failure);
        }
        self.fail_all();
        // These messages were sent before their callers could know of the failure.
        for message in messages {
            self.take(message);
            self.fail_all();
        }
    }

    fn work(&mut self, messages: &Receiver<WorkerMessage>) -> Result<()> {
        loop {
            let message = match self.is_idle() {
                true => messages.recv().or(Err(TryRecvError::Disconnected)),
                false => messages.try_recv(),
            };
            match message {
                Ok(message) => self.take(message),
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) => self.step()?,
            }
        }
    }

    fn take(&mut self, message: WorkerMessage) {
        match (message, &mut self.scheduler, &mut self.embeddings) {
            (WorkerMessage::Generate(jobs), Some(scheduler), _) => scheduler.submit(jobs),
            (WorkerMessage::Embed(task), _, Some(queue)) => queue.submit(task),
            (WorkerMessage::BetweenSteps(task), Some(scheduler), _)
                if self.status.failure.get().is_none() =>
            {
                scheduler.deliver();
                task(scheduler);
            }
            _ => {}
        }
    }

    fn is_idle(&self) -> bool {
        self.scheduler.as_ref().is_none_or(Scheduler::is_idle)
            && (self.embeddings.as_ref()).is_none_or(|queue| queue.tasks.is_empty())
    }

    fn step(&mut self) -> Result<()> {
        if let Some(scheduler) = self.scheduler.as_mut().filter(|it| !it.is_idle())
            && let Some(step) = scheduler.start_step()?
        {
            scheduler.finish_step(step)?;
        }
        let Some(queue) = self.embeddings.as_mut().filter(|it| !it.tasks.is_empty()) else {
            return Ok(());
        };
        self.scheduler.iter_mut().for_each(Scheduler::deliver);
        queue.step()
    }

    fn fail_all(&mut self) {
        let cause = self.status.cause();
        if let Some(scheduler) = &mut self.scheduler {
            scheduler.fail_all(&cause);
        }
        for task in (self.embeddings.iter_mut()).flat_map(|queue| queue.tasks.drain(..)) {
            self.status.stats().failed += 1;
            task.end(Err(cause.clone()));
        }
    }
}
