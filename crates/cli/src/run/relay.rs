//! Copies the tasks' output to ours for `--label`. It has a thread of its own, so that a slow
//! reader delays neither signals nor the end of a failed job.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};

use super::label::Labeller;
use super::wait::poll_until;

/// How long a pipe is read after the last task has ended, if some background process holds it.
/// Then it is handed to a process of its own.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// How long a lone task's unfinished line is held back.
const HOLD_ALONE: Duration = Duration::from_millis(100);
/// The same with several tasks. It is longer, since another task's output would split the line.
const HOLD_AMONG_OTHERS: Duration = Duration::from_secs(1);

/// The most that an unprivileged task can make a pipe hold, so one read empties it.
const MAX_PIPE_BYTES: usize = 1 << 20;

/// The pipes of the tasks that have started.
pub(super) struct Pipes {
    streams: Vec<Stream>,
    hold: Duration,
}

impl Pipes {
    /// Raises the limit on open files as far as two pipes for each task need.
    pub(super) fn for_tasks(tasks: usize) -> io::Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let needed = 2 * tasks as rlim_t + 64;
        if needed > hard {
            return Err(io::Error::other(format!(
                "--label needs {needed} open files for {tasks} tasks, and the limit is {hard} \
                 (ulimit -Hn)"
            )));
        }
        setrlimit(Resource::RLIMIT_NOFILE, soft.max(needed), hard)?;
        Ok(Self {
            streams: Vec::with_capacity(2 * tasks),
            hold: if tasks == 1 {
                HOLD_ALONE
            } else {
                HOLD_AMONG_OTHERS
            },
        })
    }

    /// Makes the pipes for a task's standard output and standard error.
    pub(super) fn connect(&mut self, rank: u32, command: &mut Command) -> io::Result<()> {
        let mut pipe_to = |sink| {
            let (reader, writer) = io::pipe()?;
            self.streams
                .push(Stream::new(reader, sink, rank, self.hold));
            io::Result::Ok(writer)
        };
        command.stdout(pipe_to(0)?).stderr(pipe_to(1)?);
        Ok(())
    }
}

/// The running thread that copies the output.
pub(super) struct Relay {
    /// Closed once the tasks have ended.
    tasks_alive: PipeWriter,
    result: Receiver<io::Result<()>>,
}

impl Relay {
    pub(super) fn start(pipes: Pipes) -> io::Result<Self> {
        let copier = Copier::new(pipes.streams)?;
        let (tasks_ended, tasks_alive) = io::pipe()?;
        let (done, result) = mpsc::channel();
        std::thread::Builder::new().spawn(move || done.send(copier.run(&tasks_ended)))?;
        Ok(Self {
            tasks_alive,
            result,
        })
    }

    /// Copies the output that the ended tasks left in the pipes. Fails if the reader of our own
    /// output has not taken it within `timeout`.
    pub(super) fn finish(self, timeout: Duration) -> io::Result<()> {
        drop(self.tasks_alive);
        self.result
            .recv_timeout(timeout.saturating_add(DRAIN_TIME))
            .unwrap_or_else(|_| Err(io::Error::other("nothing reads it")))
    }
}

// The hidden subcommand that goes on labelling one pipe, its standard input, after the launcher
// has exited. A background process can then go on writing, as it could without `--label`.
#[derive(clap::Args)]
pub(crate) struct RelayArgs {
    rank: u32,
}

impl RelayArgs {
    pub(crate) fn run(self) -> crate::error::Result<ExitCode> {
        let pipe = io::stdin().as_fd().try_clone_to_owned()?.into();
        let stream = Stream::new(pipe, 0, self.rank, HOLD_AMONG_OTHERS);
        let (never_ending, _open) = io::pipe()?;
        Copier::new(vec![stream])?.run(&never_ending)?;
        Ok(ExitCode::SUCCESS)
    }
}

struct Stream {
    /// `None` once closed.
    pipe: Option<PipeReader>,
    /// An index into [`Copier::sinks`].
    sink: usize,
    lines: Labeller,
}

impl Stream {
    fn new(pipe: PipeReader, sink: usize, rank: u32, hold: Duration) -> Self {
        let to_terminal = match sink {
            0 => io::stdout().is_terminal(),
            _ => io::stderr().is_terminal(),
        };
        Self {
            pipe: Some(pipe),
            sink,
            lines: Labeller::new(rank, hold, to_terminal),
        }
    }

    fn due(&self) -> Option<Instant> {
        self.pipe.as_ref().and(self.lines.due())
    }
}

struct Copier {
    streams: Vec<Stream>,
    sinks: [File; 2],
    /// The stream that wrote last.
    last: usize,
    failure: Option<io::Error>,
}

impl Copier {
    fn new(streams: Vec<Stream>) -> io::Result<Self> {
        let ours = |fd: &dyn AsFd| fd.as_fd().try_clone_to_owned().map(File::from);
        Ok(Self {
            streams,
            sinks: [ours(&io::stdout())?, ours(&io::stderr())?],
            last: 0,
            failure: None,
        })
    }

    fn run(mut self, tasks_ended: &PipeReader) -> io::Result<()> {
        let mut buffer = vec![0; MAX_PIPE_BYTES];
        let mut deadline = None;
        while self.streams.iter().any(|stream| stream.pipe.is_some()) {
            // The last round starts after the deadline, so it finds all that the tasks wrote.
            let last_round = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            for index in self.readable(tasks_ended, &mut deadline)? {
                self.copy(index, &mut buffer)?;
            }
            self.flush_overdue();
            if last_round {
                break;
            }
        }
        let held_open: Vec<_> = (0..self.streams.len())
            .filter_map(|index| Some((index, self.close(index)?)))
            .collect();
        for (index, pipe) in held_open {
            self.hand_over(&self.streams[index], pipe)?;
        }
        self.failure.map_or(Ok(()), Err)
    }

    /// Starts `pinfold relay` for a pipe that a background process still holds. The relay has its
    /// own process group, so a signal that the writer survives does not kill it.
    fn hand_over(&self, stream: &Stream, pipe: PipeReader) -> io::Result<()> {
        Command::new("/proc/self/exe")
            .args(["relay", &stream.lines.rank.to_string()])
            .stdin(pipe)
            .stdout(self.sinks[stream.sink].try_clone()?)
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(drop)
    }

    fn flush_overdue(&mut self) {
        let now = Instant::now();
        for index in 0..self.streams.len() {
            if self.streams[index].due().is_some_and(|due| due <= now) {
                let mut out = Vec::new();
                self.streams[index].lines.flush(&mut out);
                self.emit(index, &out);
            }
        }
    }

    /// Waits until a stream is readable or a held line is due, and returns the readable streams.
    /// Sets `deadline` once the tasks have ended.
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
        let dues = self.streams.iter().filter_map(Stream::due);
        poll_until(&mut fds, dues.chain(*deadline).min())?;
        let is_ready = |fd: &PollFd| fd.any() != Some(false);
        if fds.get(indexes.len()).is_some_and(is_ready) {
            *deadline = Some(Instant::now() + DRAIN_TIME);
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
            0 => drop(self.close(index)),
            count => {
                let mut out = Vec::new();
                lines.push(&buffer[..count], Instant::now(), &mut out);
                self.emit(index, &out);
            }
        }
        Ok(())
    }

    /// Ends a stream's last line, and gives its pipe if it still had one.
    fn close(&mut self, index: usize) -> Option<PipeReader> {
        let (stream, mut out) = (&mut self.streams[index], Vec::new());
        let pipe = stream.pipe.take()?;
        stream.lines.finish(&mut out);
        self.emit(index, &out);
        Some(pipe)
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

    /// If the sink fails, the pipes that feed it are closed: a task that still writes gets
    /// `SIGPIPE`, as it would without `--label`.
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
