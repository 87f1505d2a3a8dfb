//! Cancelling a wait for the ledger.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::own_files::HEARTBEAT;
use super::{LedgerFileError, Result};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Lets a waiting job leave the queue. By default it waits for ever.
///
/// ```
/// use pinfold::ledger_file::{Cancel, LedgerFile, LedgerFileError, Request};
/// use pinfold::{JobSpec, Topology};
///
/// # let directory = tempfile::tempdir()?;
/// let (machine, job) = (Topology::from_synthetic("core:4 pu:1")?, JobSpec::tasks(1).cores(4));
/// let file = LedgerFile::at(directory.path().join("ledger.json"));
/// let _holder = file.admit(&machine, &job, &Request::default())?;
///
/// let (mut request, start) = (Request::default(), std::time::Instant::now());
/// request.cancel = Cancel::when(move || start.elapsed().as_millis() > 100);
/// let outcome = file.wait_for(|| Ok(machine.clone()), &job, &request, |_| {});
/// assert!(matches!(outcome, Err(LedgerFileError::Cancelled)));
/// assert!(file.list()?.waiting.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Cancel(Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl Cancel {
    /// The wait ends with [`LedgerFileError::Cancelled`] once `is_over` returns true. The waiting
    /// thread calls it every 50 ms, and whenever a signal wakes the thread.
    pub fn when(is_over: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(is_over)))
    }

    /// The longest sleep between two checks.
    pub(super) fn interval(&self) -> Duration {
        if self.0.is_some() {
            CHECK_INTERVAL
        } else {
            HEARTBEAT
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        match &self.0 {
            Some(is_over) if is_over() => Err(LedgerFileError::Cancelled),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Cancel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancel").finish_non_exhaustive()
    }
}
