//! Tests of the readers and queries, each on a small description of one odd machine.

mod cgroups;
mod damage;
mod devices;
mod json;
mod links;
mod locations;
mod nics;
mod nodes;
mod queries;
mod support;
mod synthetic;
mod sysfs;
mod xml;
