//! Making a communicator.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};

use ibcomm::internal::untyped;
use ibcomm::{Communicator, Error, Result, Token};
use ibcomm_bootstrap::internal::variable;

use crate::arguments::{invalid, natural, null, place_for, text};
use crate::bootstrap::Callback;
use crate::handle::ibcomm_communicator_t;
use crate::result::{guard, ibcomm_result_t};

/// Options for a communicator.
#[derive(Default)]
pub struct ibcomm_builder_t {
    settings: BTreeMap<String, String>,
    bootstrap: Option<Callback>,
    hooks: Vec<Hook>,
}

/// Puts each rank's `bytes` at `input`, in rank order, into every rank's `output`, as
/// MPI_Allgather does. It returns 0 on success, and must not throw or jump out.
pub type ibcomm_allgather_fn_t = Option<
    unsafe extern "C-unwind" fn(
        context: *mut c_void,
        input: *const c_void,
        output: *mut c_void,
        bytes: usize,
    ) -> c_int,
>;

/// Runs while a call waits. It must not throw or jump out. Of a communicator or request, it may only
/// abort, test, or ask for a rank or size: anything else is refused.
pub type ibcomm_wait_hook_fn_t = Option<unsafe extern "C-unwind" fn(context: *mut c_void)>;

#[derive(Clone, Copy)]
struct Hook {
    function: unsafe extern "C-unwind" fn(*mut c_void),
    context: *mut c_void,
}

// SAFETY: the header says that a hook runs on whichever of the caller's threads waits.
unsafe impl Send for Hook {}

thread_local! {
    static IS_IN_HOOK: Cell<bool> = const { Cell::new(false) };
}

impl Hook {
    fn call(&self) {
        let outer = IS_IN_HOOK.replace(true);
        // SAFETY: the caller of `ibcomm_builder_wait_hook` vouches for both.
        unsafe { (self.function)(self.context) };
        IS_IN_HOOK.set(outer);
    }
}

/// A hook runs under the locks of the wait that called it, so it must not wait in turn.
#[inline]
pub fn outside_hooks() -> Result<()> {
    match IS_IN_HOOK.get() {
        true => Err(invalid("this thread is in another call, under a wait hook")),
        false => Ok(()),
    }
}

impl ibcomm_builder_t {
    fn build(&self) -> Result<Communicator> {
        let settings = self.settings.iter().map(|(name, value)| (&name[..], &value[..]));
        let mut builder = untyped::builder_with(settings);
        if let Some(callback) = self.bootstrap.clone() {
            let text = variable("IBCOMM_TOKEN").map_err(Error::from);
            builder = untyped::refusing(builder, text.clone().err());
            let token = text.unwrap_or_default().map(Token::new);
            builder = builder.bootstrap(Callback { token, ..callback });
        }
        for &hook in &self.hooks {
            builder = builder.wait_hook(move || hook.call());
        }
        builder.build()
    }
}

/// # Safety
///
/// `builder` must be null, or live and not in use.
unsafe fn change(
    builder: *mut ibcomm_builder_t,
    how: impl FnOnce(&mut ibcomm_builder_t) -> Result<()>,
) -> ibcomm_result_t {
    // SAFETY: the same contract.
    guard(|| how(unsafe { builder.as_mut() }.ok_or_else(|| null("builder"))?))
}

/// Joins the job that the launcher's variables describe, with the IBCOMM_* settings. A program
/// that is started on its own is a world of one. End `*comm` with ibcomm_destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_from_env(comm: *mut *mut ibcomm_communicator_t) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    unsafe { ibcomm_builder_build(&ibcomm_builder_t::default(), comm) }
}

/// Starts a set of options. End `*builder` with ibcomm_builder_destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_builder_create(
    builder: *mut *mut ibcomm_builder_t,
) -> ibcomm_result_t {
    // SAFETY: the crate's contract.
    guard(|| unsafe { place_for("builder", builder) }.map(|it| *it = Box::into_raw(Box::default())))
}

/// Gives a setting, which wins over its variable: "timeout" to "30s", "transport" to "shm,tcp",
/// "chunk_size" to "1M", and so on. An empty value takes it back. Both texts are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_builder_set(
    builder: *mut ibcomm_builder_t,
    name: *const c_char,
    value: *const c_char,
) -> ibcomm_result_t {
    let set = |builder: &mut ibcomm_builder_t| {
        // SAFETY: the crate's contract.
        let (name, value) = unsafe { (text("name", name)?, text("value", value)?.trim()) };
        if value.is_empty() {
            builder.settings.remove(&name.to_lowercase());
        } else {
            drop(untyped::set(Communicator::builder(), name, value)?);
            builder.settings.insert(name.to_lowercase(), value.to_owned());
        }
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { change(builder, set) }
}

/// Makes the ranks meet through `allgather`, in place of the launcher's variables. It is called a
/// few times with `context`, only inside ibcomm_builder_build and on that thread. The timeout does
/// not interrupt it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_builder_bootstrap(
    builder: *mut ibcomm_builder_t,
    rank: c_int,
    size: c_int,
    allgather: ibcomm_allgather_fn_t,
    context: *mut c_void,
) -> ibcomm_result_t {
    let set = |builder: &mut ibcomm_builder_t| {
        let (rank, size) = (natural("rank", rank)?, natural("size", size)?);
        if rank >= size {
            return Err(invalid(format_args!("there is no rank {rank}: the job has {size}")));
        }
        let allgather = allgather.ok_or_else(|| null("allgather"))?;
        builder.bootstrap = Some(Callback { rank, size, allgather, context, token: None });
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { change(builder, set) }
}

/// Adds a function that waits call with `context`, about every millisecond, on the waiting thread.
/// It serves the communicator and all that are made from it, until the last is destroyed and
/// their last request has been waited for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_builder_wait_hook(
    builder: *mut ibcomm_builder_t,
    hook: ibcomm_wait_hook_fn_t,
    context: *mut c_void,
) -> ibcomm_result_t {
    let add = |builder: &mut ibcomm_builder_t| {
        builder.hooks.push(Hook { function: hook.ok_or_else(|| null("hook"))?, context });
        Ok(())
    };
    // SAFETY: the crate's contract.
    unsafe { change(builder, add) }
}

/// Meets the other ranks. If one of them cannot start, all fail with its reason. The builder may
/// then be used again, or destroyed. End `*comm` with ibcomm_destroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_builder_build(
    builder: *const ibcomm_builder_t,
    comm: *mut *mut ibcomm_communicator_t,
) -> ibcomm_result_t {
    guard(|| {
        // SAFETY: the crate's contract.
        let (place, builder) = unsafe { (place_for("comm", comm)?, builder.as_ref()) };
        *place = ibcomm_communicator_t::around(builder.ok_or_else(|| null("builder"))?.build()?);
        Ok(())
    })
}

/// Frees a builder. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibcomm_builder_destroy(builder: *mut ibcomm_builder_t) {
    if !builder.is_null() {
        // SAFETY: it is a box from `ibcomm_builder_create`, which the caller gives up.
        drop(unsafe { Box::from_raw(builder) });
    }
}
