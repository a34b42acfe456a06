//! Runs the projector between the steps of the text model.
//!
//! A job sits out the steps until all the files that it has yet to read are encoded. Those that the
//! prefix cache has covered never are.

use kiln_base::time::Instant;

use super::{RunningJob, Scheduler};
use crate::media::Encoder;

/// After a pass, the other replies have the device for this share of its time.
const TEXT_SHARE: f64 = 0.25;

pub struct MediaQueue {
    encoder: Encoder,
    next_pass: Instant,
}

impl MediaQueue {
    pub fn new(encoder: Encoder) -> Self {
        let next_pass = Instant::now();
        Self { encoder, next_pass }
    }
}

impl RunningJob {
    pub(super) fn awaits_media(&self) -> bool {
        self.job.media.unencoded(self.sequence.len()).is_some()
    }
}

impl Scheduler {
    /// Runs one pass for the oldest job that waits for any. A failure is that job's alone.
    pub(super) fn encode_media(&mut self) {
        let Some(index) = self.running.iter().position(RunningJob::awaits_media) else {
            return;
        };
        self.deliver();
        let can_run = |it: &RunningJob| !it.awaits_media() && !it.job.is_blocked();
        let (started, others_run) = (Instant::now(), self.running.iter().any(can_run));
        let queue = self
            .media
            .as_mut()
            .filter(|it| !others_run || it.next_pass <= started);
        let RunningJob { job, sequence, .. } = &self.running[index];
        let Some((queue, file)) = queue.zip(job.media.unencoded(sequence.len())) else {
            return;
        };
        let outcome = queue.encoder.advance(file);
        queue.next_pass = Instant::now() + started.elapsed().mul_f64(TEXT_SHARE);
        self.status.stats().encoder_passes += 1;
        self.status.stats().prefill_time += started.elapsed();
        // This also keeps the engine's thread from sleeping between two passes.
        self.may_admit = true;
        if let Err(error) = outcome {
            self.retire(index, Err(error));
        }
    }
}
