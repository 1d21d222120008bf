//! What the kernel says about adapters and NUMA nodes. Any file may be missing or unreadable.

use std::fs;
use std::path::Path;

use crate::{GidKind, NumaNode};

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The numbers of a folder's entries that are named `prefix` and a number, in order.
fn numbered(folder: &Path, prefix: &str) -> Vec<usize> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut numbers: Vec<usize> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
        .collect();
    numbers.sort_unstable();
    numbers
}

pub(crate) fn pci_address(device: &Path) -> Option<String> {
    let uevent = read(device.join("device/uevent"))?;
    uevent.lines().find_map(|line| line.strip_prefix("PCI_SLOT_NAME=")).map(str::to_owned)
}

/// The kernel writes -1 for a device that belongs to no node.
pub(crate) fn numa_node(device: &Path) -> Option<usize> {
    read(device.join("device/numa_node"))?.parse().ok()
}

/// The file reads like "2.5 Gb/sec (1X SDR)".
pub(crate) fn megabits_per_second(device: &Path, port: u8) -> Option<u32> {
    let rate = read(device.join(format!("ports/{port}/rate")))?;
    Some((rate.split(' ').next()?.parse::<f64>().ok()? * 1000.0) as u32)
}

pub(crate) fn roce_kind(device: &Path, port: u8, index: u8) -> GidKind {
    match read(device.join(format!("ports/{port}/gid_attrs/types/{index}"))).as_deref() {
        Some("RoCE v2") => GidKind::RoceV2,
        Some("IB/RoCE v1") => GidKind::RoceV1,
        _ => GidKind::Unknown,
    }
}

pub(crate) fn numa_nodes(root: &Path) -> Vec<NumaNode> {
    let ids = numbered(root, "node");
    let describe = |&id: &usize| {
        let folder = root.join(format!("node{id}"));
        let row = read(folder.join("distance")).unwrap_or_default();
        let distances = row.split(' ').map_while(|distance| distance.parse().ok());
        let distances = ids.iter().copied().zip(distances).collect();
        NumaNode { id, cpus: numbered(&folder, "cpu"), distances }
    };
    ids.iter().map(describe).collect()
}

/// The memory that adapters have locked for this process.
pub(crate) fn pinned_bytes() -> u64 {
    let status = read("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()).unwrap_or(0) * 1024
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn reads_an_adapter() {
        let root = tree(&[
            ("device/uevent", "DRIVER=mlx5_core\nPCI_SLOT_NAME=0000:4b:00.1\n"),
            ("device/numa_node", "3\n"),
            ("ports/1/rate", "2.5 Gb/sec (1X SDR)\n"),
            ("ports/1/gid_attrs/types/0", "IB/RoCE v1\n"),
            ("ports/1/gid_attrs/types/1", "RoCE v2\n"),
        ]);
        let device = root.path();
        assert_eq!(pci_address(device).as_deref(), Some("0000:4b:00.1"));
        assert_eq!(numa_node(device), Some(3));
        assert_eq!(megabits_per_second(device, 1), Some(2500));
        let kinds = [0, 1, 2].map(|index| roce_kind(device, 1, index));
        assert_eq!(kinds, [GidKind::RoceV1, GidKind::RoceV2, GidKind::Unknown]);
    }

    #[test]
    fn a_virtual_adapter_has_no_place() {
        let root = tree(&[("device/numa_node", "-1\n")]);
        assert_eq!((pci_address(root.path()), numa_node(root.path())), (None, None));
    }

    #[test]
    fn node_numbers_may_have_gaps() {
        let root = tree(&[
            ("online", "0,8\n"),
            ("node0/distance", "10 40\n"),
            ("node8/distance", "40 10\n"),
            ("node8/cpulist", "9-10\n"),
            ("node8/cpu10/online", "1\n"),
            ("node8/cpu9/online", "1\n"),
        ]);
        let expected = NumaNode { id: 8, cpus: vec![9, 10], distances: [(0, 40), (8, 10)].into() };
        assert_eq!(numa_nodes(root.path())[1], expected);
    }
}
