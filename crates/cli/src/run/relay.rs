//! Copies the tasks' output to ours for `--label`. It has a thread of its own, so that a slow
//! reader delays neither signals nor the end of a failed job.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};

use super::label::Labeller;
use super::wait::poll_until;

/// How long a pipe is read after the last task has ended, if some background process holds it.
const LINGER: Duration = Duration::from_secs(1);

/// The most that an unprivileged task can make a pipe hold, so one read empties it.
const FULLEST_PIPE: usize = 1 << 20;

/// The pipes of the tasks that have started.
pub(super) struct Pipes(Vec<Stream>);

impl Pipes {
    /// Raises the limit on open files as far as two pipes for each task need.
    pub(super) fn for_tasks(tasks: usize) -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let needed = 2 * tasks as rlim_t + 64;
        if needed > hard {
            return Err(io::Error::other(format!(
                "--label needs {needed} open files for {tasks} tasks, and the limit is {hard} (ulimit -Hn)"
            )));
        }
        setrlimit(Resource::RLIMIT_NOFILE, soft.max(needed), hard)?;
        Ok(Self(Vec::with_capacity(2 * tasks)))
    }

    /// Makes the pipes for a task's standard output and standard error.
    pub(super) fn connect(&mut self, rank: u32, command: &mut Command) -> io::Result<()> {
        let mut pipe_to = |sink| {
            let (reader, writer) = io::pipe()?;
            self.0.push(Stream {
                pipe: Some(reader),
                sink,
                lines: Labeller::new(rank),
            });
            io::Result::Ok(writer)
        };
        command.stdout(pipe_to(0)?).stderr(pipe_to(1)?);
        Ok(())
    }
}

/// A relay at work.
pub(super) struct Relay {
    /// Closed once the tasks have ended.
    tasks_alive: PipeWriter,
    result: Receiver<io::Result<()>>,
}

impl Relay {
    pub(super) fn start(Pipes(streams): Pipes) -> io::Result<Self> {
        let ours = |fd: &dyn AsFd| fd.as_fd().try_clone_to_owned().map(File::from);
        let sinks = [ours(&io::stdout())?, ours(&io::stderr())?];
        let copier = Copier {
            streams,
            sinks,
            last: 0,
            failure: None,
        };
        let (tasks_ended, tasks_alive) = io::pipe()?;
        let (done, result) = mpsc::channel();
        std::thread::Builder::new().spawn(move || done.send(copier.run(&tasks_ended)))?;
        Ok(Self {
            tasks_alive,
            result,
        })
    }

    /// Passes on what the ended tasks left, giving our own reader `patience` to take it.
    pub(super) fn finish(self, patience: Duration) -> io::Result<()> {
        drop(self.tasks_alive);
        self.result
            .recv_timeout(patience.saturating_add(LINGER))
            .unwrap_or_else(|_| Err(io::Error::other("its reader does not take it")))
    }
}

struct Stream {
    /// `None` once closed.
    pipe: Option<PipeReader>,
    /// An index into [`Copier::sinks`].
    sink: usize,
    lines: Labeller,
}

struct Copier {
    streams: Vec<Stream>,
    sinks: [File; 2],
    /// The stream that wrote last.
    last: usize,
    failure: Option<io::Error>,
}

impl Copier {
    fn run(mut self, tasks_ended: &PipeReader) -> io::Result<()> {
        let mut buffer = vec![0; FULLEST_PIPE];
        let mut deadline = None;
        while self.streams.iter().any(|stream| stream.pipe.is_some()) {
            // The last round starts after the deadline, so it finds all that the tasks wrote.
            let last_round = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            for index in self.readable(tasks_ended, &mut deadline)? {
                self.copy(index, &mut buffer)?;
            }
            if last_round {
                break;
            }
        }
        (0..self.streams.len()).for_each(|index| self.close(index));
        self.failure.map_or(Ok(()), Err)
    }

    /// Waits for streams with something to read, and sets `deadline` when the tasks have ended.
    fn readable(
        &self,
        tasks_ended: &PipeReader,
        deadline: &mut Option<Instant>,
    ) -> io::Result<Vec<usize>> {
        let watch = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let (indexes, mut fds): (Vec<_>, Vec<_>) = (self.streams.iter().enumerate())
            .filter_map(|(index, stream)| Some((index, watch(stream.pipe.as_ref()?.as_fd()))))
            .unzip();
        fds.extend(deadline.is_none().then(|| watch(tasks_ended.as_fd())));
        poll_until(&mut fds, *deadline)?;
        let is_ready = |fd: &PollFd| fd.any() != Some(false);
        if fds.get(indexes.len()).is_some_and(is_ready) {
            *deadline = Some(Instant::now() + LINGER);
        }
        Ok(indexes
            .into_iter()
            .zip(&fds)
            .filter(|(_, fd)| is_ready(fd))
            .map(|(i, _)| i)
            .collect())
    }

    fn copy(&mut self, index: usize, buffer: &mut [u8]) -> io::Result<()> {
        let Stream {
            pipe: Some(pipe),
            lines,
            ..
        } = &mut self.streams[index]
        else {
            return Ok(());
        };
        match pipe.read(buffer)? {
            0 => self.close(index),
            count => {
                let mut out = Vec::new();
                lines.push(&buffer[..count], &mut out);
                self.emit(index, &out);
            }
        }
        Ok(())
    }

    fn close(&mut self, index: usize) {
        let (stream, mut out) = (&mut self.streams[index], Vec::new());
        if stream.pipe.take().is_some() {
            stream.lines.finish(&mut out);
            self.emit(index, &out);
        }
    }

    fn emit(&mut self, index: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let previous = std::mem::replace(&mut self.last, index);
        if previous != index && self.streams[previous].lines.is_open() {
            self.streams[previous].lines.interrupt();
            self.write(self.streams[previous].sink, b"\n");
        }
        self.write(self.streams[index].sink, bytes);
    }

    /// If the sink fails, the pipes that feed it are closed: a task that writes on gets SIGPIPE, as
    /// it would without `--label`.
    fn write(&mut self, sink: usize, bytes: &[u8]) {
        let Err(error) = write_all(&self.sinks[sink], bytes) else {
            return;
        };
        for stream in self.streams.iter_mut().filter(|stream| stream.sink == sink) {
            stream.pipe = None;
        }
        if error.kind() != ErrorKind::BrokenPipe {
            self.failure.get_or_insert(error);
        }
    }
}

/// Like [`Write::write_all`], but it waits for a sink that some other process made non-blocking.
fn write_all(mut sink: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match sink.write(bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                poll_until(&mut [PollFd::new(sink.as_fd(), PollFlags::POLLOUT)], None)?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
