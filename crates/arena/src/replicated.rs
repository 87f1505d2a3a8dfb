//! A value with a copy on each node.

use std::ops::Deref;

use allocator_api2::boxed::Box;
use pinfold_topo_model::NodeId;

use crate::{Pool, PoolError};

/// A copy of a value on each node of a pool. It dereferences to the copy nearest to the caller.
///
/// ```
/// # use std::sync::Arc;
/// # use pinfold::{ByteSize, Pool, Replicated, allocator_api2::vec::Vec};
/// # let backend = Arc::new(pinfold::Sim::new("pack:2 numa:1 core:4 pu:1".parse()?));
/// let pool = Pool::new(backend, ByteSize::mib(8))?;
/// let squares = Replicated::new(&pool, |node| {
///     let mut table = Vec::new_in(node);
///     table.extend((0..100).map(|n| n * n));
///     Ok(table)
/// })?;
/// assert_eq!(squares[7], 49);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Replicated<T> {
    pool: Pool,
    /// By ascending node, and never empty.
    copies: Vec<(NodeId, Box<T, Pool>)>,
}

impl<T> Replicated<T> {
    /// Makes each node's copy. `make` is given a handle that allocates on that node, for whatever
    /// the value holds.
    ///
    /// # Errors
    /// If `make` fails, a node has no room, or the pool is interleaved.
    pub fn new(
        pool: &Pool,
        mut make: impl FnMut(Pool) -> Result<T, PoolError>,
    ) -> Result<Self, PoolError> {
        let copy = |node| {
            let there = pool.on(node)?;
            let copy = Box::try_new_in(make(there.clone())?, there);
            Ok((
                node,
                copy.map_err(|_| PoolError::Exhausted {
                    bytes: size_of::<T>(),
                })?,
            ))
        };
        let copies = pool
            .nodes()
            .iter()
            .map(copy)
            .collect::<Result<_, PoolError>>()?;
        Ok(Self {
            pool: pool.clone(),
            copies,
        })
    }
}

impl<T> Deref for Replicated<T> {
    type Target = T;

    fn deref(&self) -> &T {
        let local = self.pool.inner.arenas[self.pool.cpu_route().home].node();
        let index = self
            .copies
            .binary_search_by_key(&local, |&(node, _)| Some(node));
        &self.copies[index.unwrap_or(0)].1
    }
}
