//! The variable that tells a task which descriptors it has inherited.

use std::env;

use pinfold_backend::BackendError;
use pinfold_placement::{BankSet, Layout};
use serde::{Deserialize, Serialize};

use crate::PoolError;

pub(super) const VARIABLE: &str = "PINFOLD_SHARED";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Inheritance {
    pub(super) bank: Option<Membership>,
    /// Each descriptor, with a layout of the one arena that holds the replica.
    pub(super) replicas: Vec<(i32, Layout)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Membership {
    pub(super) descriptor: i32,
    pub(super) set: BankSet,
    /// The task's index in `set.tasks`.
    pub(super) member_index: u16,
    pub(super) best_effort: bool,
}

impl Inheritance {
    pub(super) fn of_this_process() -> Result<Self, PoolError> {
        match env::var(VARIABLE) {
            Ok(text) if !text.is_empty() => serde_json::from_str(&text).map_err(not_inherited),
            _ => Ok(Self::default()),
        }
    }
}

pub(super) fn not_inherited(problem: impl ToString) -> PoolError {
    PoolError::Backend(BackendError::Environment {
        variable: VARIABLE,
        problem: problem.to_string(),
    })
}
