//! What an event loop waits on: the descriptors of processes, and the pipes of children.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::process::Stdio;

use nix::poll::{PollFd, PollFlags, poll};
use pinfold_backend::kernel::Errno;
use pinfold_backend::{Child, Exit, Pid, Place, Placement, Signal};

use super::rig::{NO_PROCESS, errno, sleeper};
use super::{Checked, Rig, Stop};

checks! {
    a_childs_descriptor_is_readable_once_it_has_ended,
    a_reaped_childs_descriptor_is_readable,
    a_process_is_watched_until_it_is_reaped,
    only_processes_are_watched,
    a_childs_pipes_are_real_and_end_with_it,
}

/// How long to wait for an event that must come.
const TIMEOUT_MS: u16 = 20_000;

/// The `wanted` events, hang-ups and errors that `poll` reports within this time.
fn events(fd: impl AsFd, wanted: PollFlags, milliseconds: u16) -> Checked<PollFlags> {
    let mut fds = [PollFd::new(fd.as_fd(), wanted)];
    loop {
        match poll(&mut fds, milliseconds) {
            Err(nix::errno::Errno::EINTR) => {}
            result => return Ok(result.map(|_| fds[0].revents().unwrap_or(PollFlags::all()))?),
        }
    }
}

fn is_readable(fd: impl AsFd, milliseconds: u16) -> Checked<bool> {
    Ok(events(fd, PollFlags::POLLIN, milliseconds)?.contains(PollFlags::POLLIN))
}

fn has_no_event(fd: impl AsFd) -> Checked<bool> {
    Ok(events(fd, PollFlags::POLLIN, 0)?.is_empty())
}

/// Skips the check unless the child keeps running. A simulated child may end when it is polled
/// twice.
fn need_running(child: &Child) -> Checked {
    match child.try_wait()?.or(child.try_wait()?) {
        Some(Exit::Code(0)) => Err(Stop::Needs("lasting children")),
        exit => {
            expect_eq!(exit, None);
            Ok(())
        }
    }
}

fn a_childs_descriptor_is_readable_once_it_has_ended(rig: &Rig) -> Checked {
    for placement in [Placement::new(), Placement::new().die_with_parent(true)] {
        let (child, other) = (rig.child(placement)?, rig.child(Placement::new())?);
        need_running(&child)?;
        let (own, number) = (child.watch()?, child.as_raw_fd());
        expect_eq!((has_no_event(&child)?, has_no_event(&own)?), (true, true));
        child.signal(Signal::TERMINATE)?;
        expect_eq!(is_readable(&child, TIMEOUT_MS)?, true);
        expect_eq!(child.try_wait()?, Some(Exit::Signal(Signal::TERMINATE)));
        expect_eq!(
            (is_readable(&child, 0)?, is_readable(&own, TIMEOUT_MS)?),
            (true, true)
        );
        expect_eq!((child.as_raw_fd(), has_no_event(&other)?), (number, true));
    }
    Ok(())
}

fn a_reaped_childs_descriptor_is_readable(rig: &Rig) -> Checked {
    let child = rig.child(Placement::new())?;
    child.signal(Signal::KILL)?;
    child.wait()?;
    expect_eq!(
        (is_readable(&child, 0)?, is_readable(child.watch()?, 0)?),
        (true, true)
    );
    Ok(())
}

fn a_process_is_watched_until_it_is_reaped(rig: &Rig) -> Checked {
    let child = rig.child(Placement::new())?;
    need_running(&child)?;
    let (early, own) = (rig.watch(child.pid())?, rig.watch(rig.current_process())?);
    drop(rig.watch(child.pid())?);
    expect_eq!(has_no_event(&early)?, true);
    rig.signal(child.pid(), Signal::KILL)?;
    expect_eq!(is_readable(&early, TIMEOUT_MS)?, true);
    expect_eq!(is_readable(rig.watch(child.pid())?, TIMEOUT_MS)?, true);
    expect_eq!(child.wait()?, Exit::Signal(Signal::KILL));
    expect_eq!(errno(rig.watch(child.pid())), Some(Errno::ESRCH));
    expect_eq!(has_no_event(own)?, true);
    Ok(())
}

fn only_processes_are_watched(rig: &Rig) -> Checked {
    // No check runs on the first thread.
    for missing in [NO_PROCESS, Pid(0), Pid(u32::MAX), rig.current_thread()] {
        expect_eq!(errno(rig.watch(missing)), Some(Errno::ESRCH));
    }
    Ok(())
}

fn a_childs_pipes_are_real_and_end_with_it(rig: &Rig) -> Checked {
    let mut command = sleeper();
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = rig.spawn(Placement::new(), command)?;
    let mut take = || {
        [
            child.take_stdin().map(OwnedFd::from),
            child.take_stdout().map(OwnedFd::from),
            child.take_stderr().map(OwnedFd::from),
        ]
        .map(|pipe| pipe.map(File::from))
    };
    let (pipes, again) = (take(), take());
    let child = rig.kill_on_drop(child);
    expect!(again, [None, None, None]);
    let [Some(mut input), Some(output), Some(errors)] = pipes else {
        return Err(Stop::Failed("a piped stream has no pipe".to_owned()));
    };
    for pipe in [&input, &output, &errors] {
        expect_eq!(pipe.metadata()?.file_type().is_fifo(), true);
    }
    need_running(&child)?;
    expect_eq!(events(&input, PollFlags::POLLOUT, 0)?, PollFlags::POLLOUT);
    input.write_all(b"unread")?;
    expect_eq!(
        (has_no_event(&output)?, has_no_event(&errors)?),
        (true, true)
    );

    child.signal(Signal::KILL)?;
    for mut pipe in [output, errors] {
        expect_eq!(
            events(&pipe, PollFlags::POLLIN, TIMEOUT_MS)?.is_empty(),
            false
        );
        expect_eq!(pipe.read(&mut [0])?, 0);
    }
    // Polling a pipe's writing end for input only returns when the reader has gone.
    expect_eq!(
        events(&input, PollFlags::POLLIN, TIMEOUT_MS)?.is_empty(),
        false
    );
    Ok(())
}
