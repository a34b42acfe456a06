//! A loaded model, behind the server's routes.

use std::process;
use std::sync::{Arc, Mutex};

use kiln_base::lock;
use kiln_server::{LocalServer, PendingResponse, ResponsePart};
use kiln_text::{EncodeOptions, Tokenizer};
use pyo3::prelude::*;
use serde_json::{Map, json};

use crate::errors::{InputError, reworded};

/// Stands in the place of a status for an event of a stream.
const EVENT: u16 = 0;

#[pyclass(frozen, module = "kiln._native")]
pub struct Server {
    /// `None` once it is closed.
    server: Mutex<Option<LocalServer>>,
    tokenizer: Arc<Tokenizer>,
    /// The process that has its threads. A child of `fork` has none of them.
    owner: u32,
    /// What is known of the model, as JSON.
    #[pyo3(get)]
    info: String,
}

/// Cancels its request when it is freed.
#[pyclass(frozen, module = "kiln._native")]
pub struct Pending {
    response: Option<PendingResponse>,
    owner: u32,
}

impl Server {
    pub fn new(server: LocalServer) -> Self {
        let (engine, info) = (server.engine(), server.engine().info());
        let scalars = (engine.metadata().iter()).filter(|(_, value)| value.array_len().is_none());
        let metadata = Map::from_iter(scalars.map(|(key, value)| (key.into(), value.to_json())));
        let info = json!({
            "device": info.device,
            "context": info.context,
            "embedding_width": info.embedding_width,
            "vocabulary": engine.tokenizer().len(),
            "metadata": metadata,
        });
        Self {
            tokenizer: engine.tokenizer().clone(),
            info: info.to_string(),
            owner: process::id(),
            server: Mutex::new(Some(server)),
        }
    }
}

#[pymethods]
impl Server {
    fn check_process(&self) -> PyResult<()> {
        let fault = "a model does not survive a fork; load it in the child process, or use threads";
        (process::id() == self.owner)
            .then_some(())
            .ok_or_else(|| InputError::new_err(fault))
    }

    fn post(&self, path: &str, body: &[u8], receive: Py<PyAny>) -> PyResult<Pending> {
        self.check_process()?;
        let send = move |part| {
            let arguments = match part {
                ResponsePart::Event(data) => (EVENT, data),
                ResponsePart::End { status: 200, body } => (200, body),
                ResponsePart::End { status, body } => (status, reworded(&body)),
            };
            Python::try_attach(|py| {
                let sent = receive.call1(py, arguments);
                sent.map_err(|error| error.write_unraisable(py, None))
            });
        };
        match &*lock(&self.server) {
            Some(server) => Ok(Pending {
                response: Some(server.post(path, body.into(), send)),
                owner: self.owner,
            }),
            None => Err(InputError::new_err("the model is closed; load it again")),
        }
    }

    fn tokenize(
        &self,
        py: Python,
        text: &[u8],
        add_special: bool,
        parse_special: bool,
    ) -> PyResult<Vec<u32>> {
        let options = EncodeOptions {
            add_special,
            parse_special,
        };
        py.detach(|| self.tokenizer.encode(text, options))
            .map_err(bad_input)
    }

    fn detokenize(&self, tokens: Vec<u32>, spell_control: bool) -> PyResult<Vec<u8>> {
        self.tokenizer.check(&tokens).map_err(bad_input)?;
        let shown =
            (tokens.into_iter()).filter(|&id| spell_control || !self.tokenizer.is_control(id));
        Ok(shown
            .flat_map(|id| self.tokenizer.token_bytes(id))
            .collect())
    }

    /// The server's threads may be waiting for the GIL, so they can only be joined without it.
    fn close(&self, py: Python) {
        let server = lock(&self.server).take();
        match process::id() == self.owner {
            true => py.detach(|| drop(server)),
            false => std::mem::forget(server),
        }
    }
}

#[pymethods]
impl Pending {
    fn cancel(&self) {
        if let Some(response) = &self.response
            && process::id() == self.owner
        {
            response.cancel();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Once the interpreter is ending, a thread that asks for the GIL never returns.
        Python::try_attach(|py| self.close(py));
        std::mem::forget(lock(&self.server).take());
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if process::id() != self.owner {
            std::mem::forget(self.response.take());
        }
    }
}

fn bad_input(error: kiln_base::Error) -> PyErr {
    InputError::new_err(error.to_string())
}
