//! Finds what is wrong with the placement of running processes, whoever placed them.
//!
//! [`audit`] first observes the processes through a [`Backend`](crate::Backend), and then derives
//! its findings from those observations alone.

mod analyze;
mod finding;
mod observe;
mod quota;
mod remedy;
mod run;

pub use finding::Finding;
pub use observe::{AuditError, Process, RANK_VARIABLES, Thread};
pub use remedy::Remedy;
pub use run::{Audit, audit};
