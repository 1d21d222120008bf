//! Options for a communicator.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use ibcomm_bootstrap::internal::variable;
use ibcomm_bootstrap::{Bootstrap, Launch, Rendezvous, WaitHook};

use crate::engine::{Engine, Family};
use crate::settings::{Overrides, Settings};
use crate::trace::Sink;
use crate::{Algorithm, Communicator, Error, LinkKind, Result, startup};

/// Options for a [`Communicator`]. Each setting that is not given here is read from the variable
/// that its method names.
#[derive(Default)]
#[must_use]
pub struct Builder {
    bootstrap: Option<Box<dyn Bootstrap>>,
    hooks: Vec<WaitHook>,
    given: Overrides,
    /// Why a binding cannot start this rank. The other ranks must still hear of it.
    pub(crate) refusal: Option<Error>,
}

impl Builder {
    /// How the ranks find each other. By default, through the launcher's variables and a socket.
    pub fn bootstrap(mut self, bootstrap: impl Bootstrap + 'static) -> Self {
        self.bootstrap = Some(Box::new(bootstrap));
        self
    }

    /// Adds a function that waits call about every millisecond, on the caller's thread.
    pub fn wait_hook(mut self, hook: impl FnMut() + Send + 'static) -> Self {
        self.hooks.push(Box::new(hook));
        self
    }

    /// `IBCOMM_TRANSPORT`: the links that this rank may use. Each must be available. By default
    /// each pair of ranks takes the best that it has.
    pub fn transport(self, links: impl IntoIterator<Item = LinkKind>) -> Self {
        self.links(Some(links.into_iter().collect()))
    }

    /// `None` is the automatic choice, whatever the variable says.
    pub(crate) fn links(mut self, links: Option<Vec<LinkKind>>) -> Self {
        self.given.transport = Some(links);
        self
    }

    /// `IBCOMM_INTERFACE`: the network interfaces to choose from, such as `ib0,ib1` or `^docker0`.
    pub fn interface(mut self, names: impl Into<String>) -> Self {
        self.given.interface = Some(names.into());
        self
    }

    /// `IBCOMM_HCA`: the verbs adapters and ports to choose from, such as `mlx5_0:1,mlx5_2`.
    pub fn hca(mut self, names: impl Into<String>) -> Self {
        self.given.hca = Some(names.into());
        self
    }

    /// `IBCOMM_GID_INDEX`: the GID to use, in place of the first routable one.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.given.gid_index = Some(index);
        self
    }

    /// `IBCOMM_TRAFFIC_CLASS`: the traffic class of verbs packets.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.given.traffic_class = Some(class);
        self
    }

    /// `IBCOMM_SERVICE_LEVEL`: the service level of verbs packets, from 0 to 15.
    pub fn service_level(mut self, level: u8) -> Self {
        self.given.service_level = Some(level);
        self
    }

    /// `IBCOMM_ALGORITHM`: forces an algorithm on the collectives that have it. `None` lets the
    /// cost model choose. All ranks must agree.
    pub fn algorithm(mut self, algorithm: impl Into<Option<Algorithm>>) -> Self {
        self.given.algorithm = Some(algorithm.into());
        self
    }

    /// `IBCOMM_CHUNKSIZE`: the pipeline's chunk in bytes, a multiple of the size of each element
    /// type that is used. All ranks must agree.
    pub fn chunk_size(mut self, bytes: usize) -> Self {
        self.given.chunk_size = Some(bytes);
        self
    }

    /// `IBCOMM_REPRODUCIBLE`: makes each element the left fold in rank order, whatever the length,
    /// links and devices. All ranks must agree.
    pub fn reproducible(mut self, reproducible: bool) -> Self {
        self.given.reproducible = Some(reproducible);
        self
    }

    /// `IBCOMM_MEMORY_POOL_PRE_ALLOC`: the bytes that the pool takes and registers at start-up.
    pub fn pool_pre_alloc(mut self, bytes: usize) -> Self {
        self.given.pool_pre_alloc = Some(bytes);
        self
    }

    /// `IBCOMM_MEMORY_POOL_LIMIT`: the most bytes that the pool may hold. By default, the
    /// machine's memory.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.given.pool_limit = Some(bytes);
        self
    }

    /// `IBCOMM_WORK_GPU_MEMORY_SIZE`: the bytes that the library takes on each device that it uses.
    pub fn gpu_work_memory(mut self, bytes: usize) -> Self {
        self.given.device_work_size = Some(bytes);
        self
    }

    /// `IBCOMM_NUM_CUDA_STREAM`: the library's streams on each device, CUDA or OpenCL.
    pub fn gpu_streams(mut self, streams: usize) -> Self {
        self.given.device_streams = Some(streams);
        self
    }

    /// `IBCOMM_GPU_IPC`: whether ranks on one host may read each other's device memory.
    pub fn gpu_ipc(mut self, allowed: bool) -> Self {
        self.given.device_ipc = Some(allowed);
        self
    }

    /// `IBCOMM_TIMEOUT`: the longest wait for a rank that is alive. The default is 30 minutes.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.given.timeout = Some(limit.into());
        self
    }

    /// `IBCOMM_LIVENESS`: how long a rank may not answer at all. The default is 60 seconds. All
    /// ranks must agree.
    pub fn liveness(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.given.liveness = Some(limit.into());
        self
    }

    /// `IBCOMM_TRACE_FILE`: makes this rank write a timeline to `PREFIX.RANK.json`, for Perfetto
    /// and `ibcomm trace merge`. An empty prefix turns tracing off.
    pub fn trace_file(mut self, prefix: impl Into<PathBuf>) -> Self {
        self.given.trace_file = Some(prefix.into());
        self
    }

    /// Meets the other ranks. If one of them cannot start, all of them fail with its reason.
    pub fn build(mut self) -> Result<Communicator> {
        let mut bootstrap = match self.bootstrap {
            Some(bootstrap) => bootstrap,
            None => Box::new(Rendezvous::new(Launch::from_env()?)),
        };
        self.hooks.extend(bootstrap.wait_hook());
        let settings = self.refusal.map_or_else(|| Settings::resolve(self.given, &variable), Err);
        let settings = settings.and_then(|settings| {
            let open = |prefix| Sink::open(prefix, bootstrap.rank(), bootstrap.size());
            Ok(Settings {
                trace: settings.trace_file.as_deref().map(open).transpose()?,
                ..settings
            })
        });
        let trace = settings.as_ref().ok().and_then(|settings| settings.trace.clone());
        startup::join(&mut *bootstrap, settings, &mut self.hooks)
            .and_then(|member| Engine::new(member, Family::new(self.hooks)?, None))
            .map(|engine| Communicator { engine })
            .inspect_err(|error| trace.iter().for_each(|trace| trace.fail_to_start(error)))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("given", &self.given).finish_non_exhaustive()
    }
}
