//! `kiln batch`

mod input;
mod journal;
mod progress;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use kiln_base::{Error, Result, files, quoted};
use kiln_server::{BatchFailure, LocalServer, ResponsePart, batch_result};

use super::batch_args::BatchArgs;
use super::engine_args::{self, EngineArgs};
use super::options::ModelArg;
use super::progress::Bars;
use super::{Failure, Outcome, output, remedy, serve};
use crate::load::{self, LoadOptions};
use input::Line;
use journal::Journal;
use progress::Tally;

#[derive(clap::Args)]
pub struct BatchCommand {
    /// A request on each line, in OpenAI's batch format. Without MODEL, each names its own model
    #[arg(value_name = "REQUESTS.jsonl")]
    requests: PathBuf,
    /// Where the results go, in the order of the requests
    #[arg(short, long, value_name = "RESULTS.jsonl")]
    output: PathBuf,
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    batching: BatchArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

/// What is known of the results so far.
struct Results {
    journal: Journal,
    /// The requests that failed, by their lines' numbers. They are tried again by the next run.
    failures: HashMap<usize, BatchFailure>,
    tally: Tally,
}

impl BatchCommand {
    pub fn run(self) -> Outcome {
        let mut options = self.engine.options(self.model.source_if_any()?)?;
        options.settings = self.batching.apply(options.settings);
        options.settings.queue = usize::MAX;
        let given = Some(options.model.name.to_string_lossy()).filter(|name| !name.is_empty());
        let given = given.as_deref();

        if [&self.requests, &self.output]
            .iter()
            .any(|it| it.as_os_str() == "-")
        {
            let fault = "`-` is not a file; give /dev/stdin for a pipe of requests, and a name for the results";
            return Err(Failure::Usage(fault.into()));
        }
        output::refuse_to_replace_a_model(&self.output)?;
        files::refuse_to_replace([&*self.requests], &self.output)?;
        let text = input::read(&self.requests)?;
        let lines = input::lines(&text, given);
        if let Some((number, failure)) = input::first_of_only_faults(&lines) {
            let (path, fault) = (self.requests.display(), &failure.message);
            return Err(
                Error::Input(format!("{path} has no request: line {number}: {fault}")).into(),
            );
        }
        let mut results = Results {
            journal: Journal::open(&self.output)?,
            failures: HashMap::new(),
            tally: Tally::new(lines.len()),
        };
        for (name, own) in results.remaining(&lines) {
            let mut options = options.clone();
            if given.is_none() {
                options.model.name = name.into();
            }
            match results.tally.paused(|| start(name, options)) {
                Ok(server) => results.compute(&server, &own)?,
                Err(error) if given.is_some() => return Err(error.into()),
                Err(error) => results.give_up_on(name, &own, error),
            }
        }
        Ok(results.write(&lines, &self.output)?)
    }
}

fn start(name: &str, options: LoadOptions) -> Result<LocalServer> {
    let engine = load::open(options, &Bars::default())?.start(&Bars::default())?;
    engine_args::announce(&engine);
    LocalServer::new(name.into(), engine, remedy::with_flags, &serve::FLAGS)
}

impl Results {
    /// Reports the bad lines, and groups those that have no result yet by their models, so that each
    /// is loaded once.
    fn remaining<'a>(&mut self, lines: &'a [Line]) -> Vec<(&'a str, Vec<&'a Line<'a>>)> {
        let (mut groups, mut places, mut found) = (Vec::new(), HashMap::new(), 0);
        for line in lines {
            match &line.model {
                Err(failure) => self.fail(line, failure.clone()),
                Ok(_) if self.journal.has(&line.key) => found += 1,
                Ok(name) => {
                    let place = *places.entry(name).or_insert_with(|| {
                        groups.push((&**name, Vec::new()));
                        groups.len() - 1
                    });
                    groups[place].1.push(line);
                }
            }
        }
        if found > 0 {
            let path = self.journal.path.display();
            let notice = format!("Resuming with the {found} results in {path}.");
            self.tally.paused(|| note!("{notice}"));
            self.tally.skip(found);
        }
        groups
    }

    /// Keeps the server's window full of `lines`, and takes their results in the order of their ends.
    fn compute(&mut self, server: &LocalServer, lines: &[&Line]) -> Result<()> {
        let (sender, responses) = mpsc::channel();
        let (mut waiting, mut running) = (lines.iter(), HashMap::new());
        loop {
            while running.len() < LocalServer::window(server.engine())
                && let Some(&line) = waiting.next()
            {
                let (request, sender, number) = (line.request(), sender.clone(), line.number);
                let send = move |part| drop(sender.send((number, part)));
                let pending = server.post(request.url, request.body.to_string().into(), send);
                running.insert(number, (line, request.custom_id, pending));
            }
            if running.is_empty() {
                return Ok(());
            }
            if let Ok((number, ResponsePart::End { status, body })) = responses.recv()
                && let Some((line, custom_id, _)) = running.remove(&number)
            {
                match batch_result(custom_id, status, &body) {
                    Ok(result) => {
                        self.journal.add(&line.key, &result)?;
                        self.tally.advance();
                    }
                    // Every later request would fail alike.
                    Err(failure) => match server.engine().failure() {
                        Some(error) => return Err(error),
                        None => self.fail(line, failure),
                    },
                }
            }
        }
    }

    fn fail(&mut self, line: &Line, failure: BatchFailure) {
        (self.tally).paused(|| note!("line {}: {}", line.number, failure.message));
        self.tally.advance();
        self.failures.insert(line.number, failure);
    }

    /// Fails the lines of a model that cannot be loaded, with one report for them all.
    fn give_up_on(&mut self, name: &str, lines: &[&Line], error: Error) {
        let (name, fault) = (quoted(name), error.explain(remedy::with_flags));
        let fault = format!("cannot load {name}: {fault}; or give -m MODEL for every line");
        let failure = |line: &Line| BatchFailure::new(Some(line.request().custom_id), &fault);
        self.fail(lines[0], failure(lines[0]));
        let others = lines[1..].iter().map(|line| (line.number, failure(line)));
        self.failures.extend(others);
        self.tally.skip(lines.len() - 1);
    }

    fn write(mut self, lines: &[Line], path: &Path) -> Result<()> {
        let time = self.tally.finish();
        if self.failures.len() == lines.len() && path.exists() {
            let path = path.display();
            return Err(Error::Input(format!(
                "every request failed, so {path} is left as it was; mend the faults above"
            )));
        }
        files::replace(path, |out| {
            lines.iter().try_for_each(|line| {
                let result = match self.failures.get(&line.number) {
                    Some(failure) => failure.to_line(line.number).into(),
                    None => self.journal.get(&line.key)?,
                };
                (out.write_all(&result).and_then(|()| out.write_all(b"\n")))
                    .map_err(Error::io("write", path))
            })
        })?;
        let (count, path) = (lines.len(), path.display());
        match self.failures.len() {
            0 => {
                note!("Wrote {count} results to {path}, after {time}.");
                if self.journal.len() == count {
                    return self.journal.delete();
                }
                note!(
                    "{} stays, since it has results for other requests.",
                    self.journal.path.display()
                );
                Ok(())
            }
            failed => Err(Error::Input(format!(
                "{failed} of {count} requests failed, and {path} has their errors among its \
                 results; the same command tries only those again"
            ))),
        }
    }
}
