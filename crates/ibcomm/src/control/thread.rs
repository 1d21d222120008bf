//! The thread that runs the control tasks of all the communicators that are made from one.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use tokio::runtime;
use tokio::sync::oneshot;

pub(crate) struct ControlThread {
    pub(super) runtime: runtime::Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl ControlThread {
    pub(crate) fn spawn() -> io::Result<Self> {
        let ((stop, stopped), (report, started)) = (oneshot::channel(), mpsc::channel());
        // The runtime lives and dies on its own thread, since the caller may be inside another.
        let thread = thread::Builder::new().name("ibcomm-control".into()).spawn(move || {
            match runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = report.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        let runtime = started.recv().map_err(io::Error::other)??;
        Ok(Self { runtime, running: Some((stop, thread)) })
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
