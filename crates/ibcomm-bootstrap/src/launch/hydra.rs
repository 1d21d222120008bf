//! An id for a job of Hydra's, which puts none in the environment.

use std::fs;

/// The process id and start time of the proxy that started this host's ranks. It is the nearest
/// ancestor of that name, since a rank may be wrapped in a script, a debugger or a profiler.
pub fn proxy_id() -> Option<String> {
    let mut pid = "self".to_owned();
    loop {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // "PID (NAME) STATE PARENT ...", where the name may hold any character. See proc(5).
        let (head, tail) = stat.rsplit_once(") ")?;
        let fields: Vec<_> = tail.split(' ').collect();
        let (parent, start_time) = (fields.get(1)?, fields.get(19)?);
        if head.ends_with("(hydra_pmi_proxy") {
            return Some(format!("{pid}@{start_time}"));
        }
        pid = (*parent).to_owned();
    }
}
