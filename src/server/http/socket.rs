//! A client's connection, which does not wait for ever and does not lose its last response.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep, timeout};

/// A closing connection is read for as long as the client's pauses are shorter than this.
const LINGER_SILENCE: Duration = Duration::from_secs(5);

/// A socket whose writes time out. A client that has stopped reading would otherwise keep its model
/// loaded for ever.
pub struct ClientSocket {
    /// The stream, and its place among the connections. They are there until the drop.
    open: Option<(TcpStream, OwnedSemaphorePermit)>,
    timeout: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl ClientSocket {
    pub fn new(stream: TcpStream, permit: OwnedSemaphorePermit, timeout: Duration) -> Self {
        Self {
            open: Some((stream, permit)),
            timeout,
            stalled: None,
        }
    }

    fn stream(&mut self) -> Pin<&mut TcpStream> {
        Pin::new(&mut self.open.as_mut().expect("only the drop takes it").0)
    }
}

/// Closing a socket with unread data resets the connection, and a client that is still uploading
/// then never sees the error that it was sent. So the rest is read first, as nginx does.
impl Drop for ClientSocket {
    fn drop(&mut self) {
        if let (Some((mut stream, permit)), None) = (self.open.take(), &self.stalled)
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(timeout(self.timeout, async move {
                let _ = tokio::io::AsyncWriteExt::shutdown(&mut stream).await;
                let mut ignored = vec![0; 16 << 10];
                while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, stream.read(&mut ignored)).await {}
                drop(permit);
            }));
        }
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Poll::Ready(written) = self.stream().poll_write(cx, bytes) {
            self.stalled = None;
            return Poll::Ready(written);
        }
        let timeout = self.timeout;
        let stalled = self.stalled.get_or_insert_with(|| Box::pin(sleep(timeout)));
        ready!(stalled.as_mut().poll(cx));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(cx)
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream().poll_read(cx, into)
    }
}
