//! Tests of the planner, the checker and the ledger through the public API.

mod changes;
mod faults;
mod fractions;
mod gangs;
mod generate;
mod gpus;
mod hostfiles;
mod job_files;
mod ledger;
mod links;
mod nics;
mod options;
mod oracle;
mod pitfalls;
mod pool;
mod properties;
mod queries;
mod support;
