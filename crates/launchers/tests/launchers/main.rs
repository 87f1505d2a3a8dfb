//! The launchers' translations, exports and variables.

mod recorded;
