//! `PINFOLD_SHARED`. The words `BANK` and `REPLICA` are replaced by valid file descriptors.

#![no_main]

use std::process::Command;
use std::sync::Arc;

use pinfold::{
    ArenaSpec, Backend, BankSpec, ByteSize, Devices, JobSpec, PoolError, SharedBank, SharedMemory,
    SharedReplica, Sim,
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let backend: Arc<dyn Backend> = Arc::new(Sim::new("core:2 pu:1".parse().unwrap()));
    let replicas = ArenaSpec::new(ByteSize::mib(1)).per("replica".parse().unwrap());
    let mut job = JobSpec::tasks(2).arenas(replicas);
    job.banks = Some(BankSpec::default());
    let plan = pinfold::plan(&backend.topology(Devices::Skip).unwrap(), &job).unwrap();

    // The command is never started. It only keeps the descriptors open in this process.
    let mut command = Command::new("true");
    let shared = SharedMemory::new(backend.clone(), &plan, 0).unwrap();
    shared.pass_to(&mut command, &plan.tasks[0]).unwrap();
    let (variable, passed) = command.get_envs().next().unwrap();
    let passed: serde_json::Value =
        serde_json::from_slice(passed.unwrap().as_encoded_bytes()).unwrap();
    let text = text
        .replace("BANK", &passed["bank"]["descriptor"].to_string())
        .replace("REPLICA", &passed["replicas"][0][0].to_string())
        .replace('\0', "");
    // SAFETY: no other thread reads the environment.
    unsafe { std::env::set_var(variable, text) };

    if let Ok(bank) = SharedBank::inherited(backend.clone()) {
        let mut buffer = bank.take().unwrap();
        buffer.fill(7);
        let handle = buffer.send_to(bank.tasks()[0]).unwrap();
        assert_eq!(*bank.open(handle).unwrap(), vec![7; bank.buffer_len()]);
    }
    let fill = |bytes: &mut [u8]| {
        bytes.fill(7);
        Ok::<_, PoolError>(())
    };
    if let Ok(replica) = SharedReplica::inherited(backend, 100, fill) {
        assert_eq!(*replica, [7; 100]);
    }
});
