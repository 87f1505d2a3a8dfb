//! A grant from a ledger file, held for as long as its tenure says.

use pinfold_placement::Grant;

use super::holder::Token;
use super::store::Store;
use super::{LedgerFile, LedgerFileError, Result};

/// What a [`LedgerFile`] granted. Under [`Tenure::Lease`](super::Tenure::Lease), dropping it
/// releases the grant.
#[derive(Debug)]
#[must_use]
pub struct Lease {
    file: LedgerFile,
    name: Option<String>,
    grant: Grant,
    token: Option<Token>,
}

impl Lease {
    pub(super) fn new(
        file: &LedgerFile,
        name: Option<String>,
        grant: Grant,
        token: Option<Token>,
    ) -> Self {
        Self {
            file: file.clone(),
            name,
            grant,
            token,
        }
    }

    /// The job's name in the ledger; `None` if it holds nothing.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The job's CPUs and its plan.
    pub fn grant(&self) -> &Grant {
        &self.grant
    }

    /// Lets every process that the caller starts from now on inherit the lock, so that if the
    /// caller is killed the grant lasts until they too have ended.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn bequeath(&self) -> Result<()> {
        let inherit = self.token.as_ref().map_or(Ok(()), Token::keep_across_exec);
        inherit.map_err(|error| LedgerFileError::io(self.file.path(), error))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // If this fails, the next caller finds the lock gone and does it.
        if let Some(token) = &self.token {
            let _ = Store::open(&self.file).and_then(|mut store| store.give_up(token));
        }
    }
}
