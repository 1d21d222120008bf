//! Doing something in the middle of a call.

use std::sync::{Arc, Mutex};

use ibcomm::{Builder, Communicator};

type Action = Box<dyn FnOnce() + Send>;

/// An action, and how many calls of the wait hook to let pass before it.
#[derive(Clone, Default)]
pub struct Trap(Arc<Mutex<Option<(u32, Action)>>>);

impl Trap {
    pub fn builder(&self) -> Builder {
        let trap = self.clone();
        Communicator::builder().wait_hook(move || {
            let sprung = trap.0.lock().unwrap().take_if(|(left, _)| {
                *left -= 1;
                *left == 0
            });
            sprung.into_iter().for_each(|(_, action)| action());
        })
    }

    /// Runs `action` on the caller's thread, once calls have lasted at least so many milliseconds.
    pub fn set(&self, milliseconds: u32, action: impl FnOnce() + Send + 'static) {
        *self.0.lock().unwrap() = Some((milliseconds, Box::new(action)));
    }
}
