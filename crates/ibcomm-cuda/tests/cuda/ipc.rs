//! Device memory between two processes.

use ibcomm_cuda::{DeviceError, Session};
use ibcomm_reduce::internal::reference;
use ibcomm_reduce::{DataType, Op};
use ibcomm_staging::internal::{ExportHandle, RawStream};

use crate::child;
use crate::rig::{Rig, add_bytes, assert_invalid};

const LEN: usize = 300_001;

pub fn to_text(handle: ExportHandle) -> String {
    serde_json::to_string(&handle[..]).unwrap()
}

pub fn from_text(text: &str) -> ExportHandle {
    serde_json::from_str::<Vec<u8>>(text).unwrap().try_into().unwrap()
}

fn contents() -> Vec<u8> {
    reference::samples(DataType::U8, false, LEN, 1)
}

/// Exports `contents`, and runs `importer` in a child that has these variables.
fn check_import(rig: &Rig, variables: &[(&str, &str)], importer: impl FnOnce(&ExportHandle)) {
    if let Some(handle) = child::role() {
        importer(&from_text(&handle));
        child::finish();
    }
    let memory = rig.device.allocate(LEN).unwrap();
    rig.write(memory.start(), &contents());
    let mut command = child::command(&to_text(memory.export().unwrap()));
    child::assert_finished(&command.envs(variables.iter().copied()).output().unwrap());
    assert!(rig.read(memory.start(), LEN) == contents());
}

#[test]
fn another_process_copies_and_reduces_exported_memory() {
    let Some(rig) = Rig::new() else { return };
    check_import(&rig, &[], |handle| {
        let (theirs, own) = (rig.device.import(handle, LEN).unwrap(), rig.device.allocate(LEN));
        let (own, mut host) = (own.unwrap(), rig.pinned(LEN));
        let mut queue = rig.device.queue().unwrap();
        rig.device.prepare(DataType::U8, Op::Sum).unwrap();
        // SAFETY: each range holds `LEN` bytes, and is left alone until the queue has drained.
        unsafe {
            queue.download(theirs.start(), host.bytes.as_mut_ptr(), LEN).unwrap();
            queue.copy(theirs.start(), own.start(), LEN).unwrap();
            add_bytes(&mut *queue, [own.start(), theirs.start()], own.start(), LEN).unwrap();
        }
        queue.drain().unwrap();
        assert!(host.bytes[..LEN] == contents());
        let doubled = reference::reduce(DataType::U8, Op::Sum, &[contents(), contents()]);
        assert!(rig.read(own.start(), LEN) == doubled);

        assert!(theirs.export().is_err());
        assert_invalid(rig.device.import(handle, 1 << 30), "the peer shared 2097152");
        drop(theirs);
        rig.device.import(handle, LEN).expect("closed memory can be opened again");
    });
}

#[test]
fn a_handle_of_this_process_or_of_another_device_is_refused() {
    let Some(rig) = Rig::new() else { return };
    let memory = rig.device.allocate(LEN).unwrap();
    let refusal = |handle| rig.device.import(&handle, LEN).err().unwrap().to_string();
    assert_eq!(refusal(memory.export().unwrap()), "CUDA IPC does not work within one process");
    assert_eq!(refusal([0; 96]), "the peer's memory is not CUDA memory");
}

/// `Unsupported` would tell staging that there is nothing to warn of.
#[test]
fn a_refused_export_is_the_drivers_error() {
    let Some(rig) = Rig::on_stand_in() else { return };
    child::check(&[("IBCOMM_STAND_IN_NO_IPC_EXPORT", "1")], || {
        let refusal = rig.device.allocate(LEN).unwrap().export();
        assert!(matches!(refusal, Err(DeviceError::Driver { call: "cuIpcGetMemHandle", .. })));
    });
}

#[test]
fn a_refused_import_names_the_cause() {
    let Some(rig) = Rig::on_stand_in() else { return };
    check_import(&rig, &[("IBCOMM_STAND_IN_NO_IPC_IMPORT", "1")], |handle| {
        let refusal = rig.device.import(handle, LEN).err().unwrap().to_string();
        assert!(refusal.starts_with("cuIpcOpenMemHandle failed: CUDA_ERROR_NOT_SUPPORTED"));
    });
}

#[test]
fn a_gpu_with_no_peer_access_is_refused() {
    let Some(rig) = Rig::on_stand_in() else { return };
    let variables = [("IBCOMM_STAND_IN_GPUS", "2"), ("IBCOMM_STAND_IN_NO_PEER_ACCESS", "1")];
    check_import(&rig, &variables, |handle| {
        let second = Session::open(1).unwrap().stream().device().unwrap();
        let refusal = second.import(handle, LEN).err().unwrap().to_string();
        assert_eq!(refusal, "cuda:1 (Stand-in) has no peer access to cuda:0");
    });
}
