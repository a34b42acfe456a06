//! Connections: how many, how slow, and what becomes of them at the end.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use kiln_base::{Error, Result};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal;
use tokio::sync::Semaphore;
use tokio::time::{Sleep, sleep};

use crate::SettingNames;

/// More than this wait in the system's backlog.
const MAX_CONNECTIONS: usize = 4096;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// When accepting fails, it is nearly always for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    signals: Signals,
    setting_names: &'static SettingNames,
}

impl Listener {
    pub async fn bind(host: &str, port: u16, setting_names: &'static SettingNames) -> Result<Self> {
        let bind = async {
            let socket = TcpListener::bind((host.trim_matches(['[', ']']), port)).await?;
            io::Result::Ok(Self {
                address: socket.local_addr()?,
                signals: Signals::new()?,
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

    /// Until a signal. Running requests then have `drain` to finish, or until a second signal.
    pub async fn serve(self, routes: Router, timeout: Duration, drain: Duration) {
        let Self {
            socket,
            mut signals,
            setting_names,
            ..
        } = self;
        let (open, room) = (
            GracefulShutdown::new(),
            Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        );
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(timeout)
            .max_buf_size(MAX_HEADER_BYTES);
        let accept = async {
            while let Ok(place) = room.clone().acquire_owned().await {
                let Ok((stream, _)) = socket.accept().await else {
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                };
                // A token is a small write, and should not wait for the next.
                let _ = stream.set_nodelay(true);
                let io = TokioIo::new(Impatient {
                    stream,
                    timeout,
                    stalled: None,
                });
                let service = TowerToHyperService::new(routes.clone());
                let connection = open.watch(http.serve_connection(io, service));
                tokio::spawn(async move { (connection.await, drop(place)) });
            }
        };
        tokio::select! {
            () = accept => {}
            () = signals.next() => {}
        }
        // A router takes a refused connection to another replica at once.
        drop(socket);
        tracing::info!("stopping once the running requests are done; signal again to stop now");
        tokio::select! {
            () = open.shutdown() => {}
            () = signals.next() => {}
            () = sleep(drain) => {
                tracing::warn!("requests are still running after {}", setting_names.drain_timeout);
            }
        }
    }
}

#[cfg(unix)]
struct Signals([signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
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
struct Signals(signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new() -> io::Result<Self> {
        signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}

/// Gives up on a client that has stopped reading, which would otherwise hold its model for ever.
struct Impatient {
    stream: TcpStream,
    timeout: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncWrite for Impatient {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self {
            stream,
            timeout,
            stalled,
        } = self.get_mut();
        if let Poll::Ready(written) = Pin::new(stream).poll_write(cx, bytes) {
            *stalled = None;
            return Poll::Ready(written);
        }
        ready!(
            stalled
                .get_or_insert_with(|| Box::pin(sleep(*timeout)))
                .as_mut()
                .poll(cx)
        );
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl AsyncRead for Impatient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}
