//! Accepts connections, limits their number, and shuts down gracefully.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use kiln_base::{Error, Result};
use tokio::net::TcpListener;
use tokio::signal;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::socket::ClientSocket;
use crate::SettingNames;

/// Further connections wait in the operating system's backlog.
const MAX_CONNECTIONS: usize = 4096;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// The pause after a failed `accept`, which nearly always means that file descriptors ran out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    signals: ShutdownSignals,
    setting_names: &'static SettingNames,
}

impl Listener {
    pub async fn bind(host: &str, port: u16, setting_names: &'static SettingNames) -> Result<Self> {
        let bind = async {
            let socket = TcpListener::bind((host.trim_matches(['[', ']']), port)).await?;
            io::Result::Ok(Self {
                address: socket.local_addr()?,
                signals: ShutdownSignals::new()?,
                socket,
                setting_names,
            })
        };
        bind.await.map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::AddrInUse | ErrorKind::PermissionDenied => {
                    format!("give another {}", setting_names.port)
                }
                _ => format!("give an address of this machine as {}", setting_names.host),
            };
            Error::Input(format!("cannot listen on {host}:{port}: {error}; {remedy}"))
        })
    }

    /// Serves until a signal arrives. Running requests then have `drain` to finish, unless a second
    /// signal comes first.
    pub async fn serve(self, routes: Router, timeout: Duration, drain: Duration) {
        let Self {
            socket,
            mut signals,
            setting_names,
            ..
        } = self;
        let (connections, permits) = (
            GracefulShutdown::new(),
            Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        );
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            // As llama.cpp and Ollama write them. Some of their clients compare names exactly.
            .title_case_headers(true)
            .header_read_timeout(timeout)
            .max_buf_size(MAX_HEADER_BYTES);
        let accept = async {
            while let Ok(permit) = permits.clone().acquire_owned().await {
                let Ok((stream, _)) = socket.accept().await else {
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                };
                // Each token is a small write, which Nagle's algorithm would hold back.
                let _ = stream.set_nodelay(true);
                let io = TokioIo::new(ClientSocket::new(stream, permit, timeout));
                let service = TowerToHyperService::new(routes.clone());
                let connection = connections.watch(http.serve_connection(io, service));
                tokio::spawn(connection);
            }
        };
        tokio::select! {
            () = accept => {}
            () = signals.next() => {}
        }
        // Closing the socket first makes a router send new requests to another replica at once.
        drop(socket);
        tracing::info!("stopping once the running requests are done; signal again to stop now");
        tokio::select! {
            () = connections.shutdown() => {}
            () = signals.next() => {}
            () = sleep(drain) => {
                tracing::warn!("requests are still running after {}", setting_names.drain_timeout);
            }
        }
    }
}

#[cfg(unix)]
struct ShutdownSignals([signal::unix::Signal; 2]);

#[cfg(unix)]
impl ShutdownSignals {
    fn new() -> io::Result<Self> {
        use signal::unix::{SignalKind, signal};
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(windows)]
struct ShutdownSignals(signal::windows::CtrlC);

#[cfg(windows)]
impl ShutdownSignals {
    fn new() -> io::Result<Self> {
        signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
