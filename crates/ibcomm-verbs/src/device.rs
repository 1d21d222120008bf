//! Devices, open contexts, and their queries.

use std::ffi::{CStr, c_char};
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use ibverbs_sys::{self as sys, ibv_port_state as state};

use crate::error::check;
use crate::{Gid, GidKind, LinkLayer, PortInfo, PortState, VerbsError, sysfs};

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
const GLOBAL_ROUTE_REQUIRED: u8 = 1;

/// A pointer to an object of libibverbs, which its holder owns or keeps alive.
pub(crate) struct Raw<T>(NonNull<T>);

// SAFETY: libibverbs is thread-safe, and none of its objects is tied to a thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    pub(crate) fn new(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    #[inline]
    pub(crate) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

struct DeviceList(Raw<*mut sys::ibv_device>);

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: every `Device` of the list has gone; open contexts don't need it.
        unsafe { sys::ibv_free_device_list(self.0.get()) }
    }
}

/// An adapter that has not been opened.
pub struct Device {
    raw: Raw<sys::ibv_device>,
    _list: Arc<DeviceList>,
}

impl Device {
    /// The host's adapters. A kernel without RDMA has none.
    pub fn list() -> Result<Vec<Self>, VerbsError> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let Some(list) = Raw::new(unsafe { sys::ibv_get_device_list(&mut count) }) else {
            let cause = io::Error::last_os_error();
            return match cause.raw_os_error() {
                Some(libc::ENOSYS | libc::ENOENT) => Ok(Vec::new()),
                _ => Err(VerbsError::call("list verbs devices", "this host", cause)),
            };
        };
        let list = Arc::new(DeviceList(list));
        let device = |index| {
            // SAFETY: the list has `count` entries.
            let raw = Raw::new(unsafe { list.0.get().add(index).read() })?;
            Some(Self { raw, _list: list.clone() })
        };
        Ok((0..count as usize).filter_map(device).collect())
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> String {
        text(&self.fields().name)
    }

    /// Opens it.
    pub fn open(&self) -> Result<Context, VerbsError> {
        let name = self.name();
        // SAFETY: the list keeps the device alive.
        let raw = Raw::new(unsafe { sys::ibv_open_device(self.raw.get()) }).ok_or_else(|| {
            VerbsError::Open { cause: io::Error::last_os_error(), device: name.clone() }
        })?;
        let mut open = OpenDevice {
            raw,
            name,
            sysfs: text(&self.fields().ibdev_path).into(),
            speaks_infiniband: self.fields().transport_type == sys::IBV_TRANSPORT_IB,
            ports: 0,
            limits: Limits::default(),
        };
        let mut attributes = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and `attributes` is writable.
        check(unsafe { sys::ibv_query_device(open.raw.get(), &mut attributes) })
            .map_err(|cause| VerbsError::call("query the limits", &open.name, cause))?;
        open.ports = attributes.phys_port_cnt;
        open.limits = Limits::of(&attributes);
        Ok(Context(Arc::new(open)))
    }

    fn fields(&self) -> &sys::ibv_device {
        // SAFETY: the list keeps the device alive, and its public fields don't change.
        unsafe { &*self.raw.get() }
    }
}

fn text(field: &[c_char]) -> String {
    // SAFETY: libibverbs ends the names in a device with a NUL.
    unsafe { CStr::from_ptr(field.as_ptr()) }.to_string_lossy().into_owned()
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

/// The most that a device allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs.
    pub queue_pairs: u32,
    /// Work requests in a send or receive queue.
    pub requests: u32,
    /// Spans in a work request.
    pub spans: u32,
    /// Entries in a completion queue.
    pub completions: u32,
    /// RDMA reads that a queue pair may have outstanding.
    pub reads_issued: u32,
    /// RDMA reads that a queue pair can serve at once.
    pub reads_served: u32,
    /// Bytes in a memory region.
    pub region_bytes: u64,
}

impl Limits {
    fn of(device: &sys::ibv_device_attr) -> Self {
        Self {
            queue_pairs: device.max_qp as u32,
            requests: device.max_qp_wr as u32,
            spans: device.max_sge as u32,
            completions: device.max_cqe as u32,
            reads_issued: device.max_qp_init_rd_atom as u32,
            reads_served: device.max_qp_rd_atom as u32,
            region_bytes: device.max_mr_size,
        }
    }
}

struct OpenDevice {
    raw: Raw<sys::ibv_context>,
    name: String,
    sysfs: PathBuf,
    /// True of RoCE too, and false of iWARP.
    speaks_infiniband: bool,
    ports: u8,
    limits: Limits,
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        // SAFETY: every child held a handle, so all have gone.
        unsafe { sys::ibv_close_device(self.raw.get()) };
    }
}

/// A handle to an open device, which closes once all handles and children have gone.
#[derive(Clone)]
pub struct Context(Arc<OpenDevice>);

impl Context {
    /// Opens the device of this name.
    pub fn open(name: &str) -> Result<Self, VerbsError> {
        let device = Device::list()?.into_iter().find(|device| device.name() == name);
        device.ok_or_else(|| VerbsError::UnknownDevice(name.to_owned()))?.open()
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device's limits.
    pub fn limits(&self) -> Limits {
        self.0.limits
    }

    /// Describes each of the device's ports.
    pub fn ports(&self) -> Result<Vec<PortInfo>, VerbsError> {
        (1..=self.0.ports).map(|number| self.port(number)).collect()
    }

    fn port(&self, number: u8) -> Result<PortInfo, VerbsError> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the exported function fills the older structure, a prefix of this one.
        check(unsafe { sys::ibv_query_port(self.raw(), number, (&raw mut port).cast()) })
            .map_err(|cause| VerbsError::call("query a port", self.name(), cause))?;
        let link_layer = match u32::from(port.link_layer) {
            _ if !self.0.speaks_infiniband => LinkLayer::Other,
            sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        };
        let indices = (0..=u8::MAX).take(port.gid_tbl_len as usize);
        Ok(PortInfo {
            device: self.0.name.clone(),
            number,
            state: match port.state {
                state::IBV_PORT_ACTIVE | state::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                state::IBV_PORT_INIT | state::IBV_PORT_ARMED => PortState::Initializing,
                _ => PortState::Down,
            },
            link_layer,
            megabits_per_second: sysfs::megabits_per_second(&self.0.sysfs, number).unwrap_or(0),
            mtu: 128 << port.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            max_message: port.max_msg_sz,
            lid: port.lid,
            needs_global_route: port.flags & GLOBAL_ROUTE_REQUIRED != 0,
            gids: indices.filter_map(|index| self.gid(number, index, link_layer)).collect(),
            pci_address: sysfs::pci_address(&self.0.sysfs),
            numa_node: sysfs::numa_node(&self.0.sysfs),
            limits: self.0.limits,
        })
    }

    /// Tables have holes, and the entries of other network namespaces can't be read.
    fn gid(&self, port: u8, index: u8, link_layer: LinkLayer) -> Option<Gid> {
        let mut gid = sys::ibv_gid::default();
        // SAFETY: the context is open, and `gid` is writable.
        check(unsafe { sys::ibv_query_gid(self.raw(), port, index.into(), &mut gid) }).ok()?;
        // SAFETY: both members of the union are plain bytes.
        let address = Ipv6Addr::from(unsafe { gid.raw });
        // An empty entry may still show the subnet prefix.
        let empty = [Ipv6Addr::UNSPECIFIED, Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)];
        (!empty.contains(&address)).then(|| {
            let kind = match link_layer {
                LinkLayer::InfiniBand => GidKind::InfiniBand,
                _ => sysfs::roce_kind(&self.0.sysfs, port, index),
            };
            Gid { index, address, kind }
        })
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_context {
        self.0.raw.get()
    }

    /// Posting and polling are inline functions in C, which call through this table.
    pub(crate) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is open, and the table doesn't change once it is.
        unsafe { &(*self.raw()).ops }
    }

    /// An entry of that table, which a provider may have left empty.
    pub(crate) fn require<F>(&self, entry: Option<F>) -> Result<F, VerbsError> {
        let unsupported = io::ErrorKind::Unsupported;
        entry.ok_or_else(|| VerbsError::call("use queues", self.name(), unsupported.into()))
    }

    /// Fails unless `other` is a handle to the same context.
    pub(crate) fn expect_same(&self, other: &Self, action: &'static str) -> Result<(), VerbsError> {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ok(());
        }
        let cause = io::Error::new(io::ErrorKind::InvalidInput, "it belongs to another context");
        Err(VerbsError::call(action, self.name(), cause))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.name()).finish()
    }
}

impl<T> fmt::Debug for Raw<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
