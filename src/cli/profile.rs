//! Shows the kernels' times of `kiln bench`: as a table, as JSON, and as a trace.

use std::collections::BTreeMap;
use std::fmt;

use kiln_backend::{Peak, Timing};
use serde::Serialize;
use serde_json::{Value, json};

pub struct Profile {
    peaks: Vec<Peak>,
    tests: Vec<(&'static str, Vec<Timing>)>,
    /// The whole time of each test, with the host's work between the kernels.
    seconds: BTreeMap<&'static str, f64>,
}

/// All the runs of one kernel in a test.
#[derive(Default, Serialize)]
struct ProfileRow<'a> {
    kernel: &'a str,
    /// An index in the profile's devices.
    device: usize,
    calls: usize,
    seconds: f64,
    bytes: u64,
    multiply_adds: u64,
    /// The rates that it reached, as fractions of the device's peaks.
    of_bandwidth: f64,
    of_arithmetic: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    rehearsed: Option<Rehearsed>,
}

#[derive(Default, Serialize)]
struct Rehearsed {
    seconds: f64,
    barriers: u64,
}

impl Profile {
    pub fn new(peaks: Vec<Peak>) -> Self {
        let (tests, seconds) = Default::default();
        Self {
            peaks,
            tests,
            seconds,
        }
    }

    pub fn add(&mut self, test: &'static str, seconds: f64, timings: Vec<Timing>) {
        self.seconds.insert(test, seconds);
        self.tests.push((test, timings));
    }

    /// Sums the timings by kernel, and returns the kernels that took longest first.
    fn rows<'a>(&self, timings: &'a [Timing]) -> Vec<ProfileRow<'a>> {
        let mut rows = BTreeMap::<_, ProfileRow>::new();
        for timing in timings {
            let row = rows.entry((timing.device, &timing.kernel)).or_default();
            (row.kernel, row.device) = (&timing.kernel, timing.device);
            row.calls += 1;
            row.seconds += timing.duration.as_secs_f64();
            row.bytes += timing.bytes;
            row.multiply_adds += timing.multiply_adds;
            if let Some((duration, barriers)) = timing.rehearsed {
                let rehearsed = row.rehearsed.get_or_insert_default();
                rehearsed.seconds += duration.as_secs_f64();
                rehearsed.barriers += u64::from(barriers);
            }
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        for row in &mut rows {
            row.of_bandwidth = row.rate(row.bytes) / self.peaks[row.device].bytes;
            row.of_arithmetic = row.rate(row.multiply_adds) / self.peaks[row.device].multiply_adds;
        }
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        rows
    }

    pub fn to_json(&self) -> Value {
        let devices = self.peaks.iter().map(|peak| {
            json!({
                "name": peak.device,
                "bytes_per_second": peak.bytes,
                "multiply_adds_per_second": peak.multiply_adds,
            })
        });
        let mut profile = json!({ "devices": devices.collect::<Value>(), "seconds": self.seconds });
        for (test, timings) in &self.tests {
            profile[test] = json!(self.rows(timings));
        }
        profile
    }

    /// Returns the timings in Chrome's Trace Event Format, with a track for each device.
    pub fn trace(&self) -> Value {
        let tracks = self.peaks.iter().enumerate().map(|(index, peak)| {
            let name = json!({ "name": peak.device });
            json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": index + 1, "args": name })
        });
        let event = |test: &str, timing: &Timing| {
            json!({
                "ph": "X",
                "name": timing.kernel,
                "cat": test,
                "pid": 1,
                "tid": timing.device + 1,
                "ts": 1e6 * timing.start.as_secs_f64(),
                "dur": 1e6 * timing.duration.as_secs_f64(),
                "args": { "bytes": timing.bytes, "multiply_adds": timing.multiply_adds },
            })
        };
        let tests = self.tests.iter();
        let events = tests.flat_map(|(test, all)| all.iter().map(move |one| event(test, one)));
        json!({ "traceEvents": tracks.chain(events).collect::<Value>() })
    }
}

impl ProfileRow<'_> {
    fn rate(&self, count: u64) -> f64 {
        count as f64 / self.seconds.max(1e-9)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, peak) in self.peaks.iter().enumerate() {
            let (name, bytes, sums) = (&peak.device, peak.bytes / 1e9, peak.multiply_adds / 1e9);
            write!(
                f,
                "\ndevice {index}, {name}: {bytes:.1} GB/s, {sums:.0} G multiply-adds/s"
            )?;
        }
        for (test, timings) in &self.tests {
            let rows = self.rows(timings);
            let total = rows.iter().map(|row| row.seconds).sum::<f64>().max(1e-9);
            let width = rows.iter().map(|row| row.kernel.len()).fold(7, usize::max);
            write!(
                f,
                "\n\n{test:width$}  device  calls    µs each   time     GB/s  peak   GMAC/s  peak"
            )?;
            for row in &rows {
                write!(
                    f,
                    "\n{:width$} {:7} {:6} {:10.1} {:5.1}% {:8.1} {:4.0}% {:8.1} {:4.0}%",
                    row.kernel,
                    row.device,
                    row.calls,
                    1e6 * row.seconds / row.calls as f64,
                    100.0 * row.seconds / total,
                    row.rate(row.bytes) / 1e9,
                    100.0 * row.of_bandwidth,
                    row.rate(row.multiply_adds) / 1e9,
                    100.0 * row.of_arithmetic,
                )?;
            }
        }
        Ok(())
    }
}
