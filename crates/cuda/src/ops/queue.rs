//! Collects a step's launches, and lends them scratch memory.

use std::collections::BTreeMap;

use bytemuck::Pod;
use octavo_resolver::{Card, Constants};

use crate::driver::{Collective, Launch, Memory, Ptr};
use crate::error::Result;
use crate::ops::tensor::{Fp8Rows, Rows};

const ALIGNMENT: usize = 256;

/// How much of a [`Workspace`] some launches use.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WorkspaceSize {
    pub(crate) scratch_bytes: usize,
    pub(crate) table_bytes: usize,
}

impl WorkspaceSize {
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            scratch_bytes: self.scratch_bytes.max(other.scratch_bytes),
            table_bytes: self.table_bytes.max(other.table_bytes),
        }
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.scratch_bytes >= other.scratch_bytes && self.table_bytes >= other.table_bytes
    }
}

/// The device memory that every step reuses, for tables from the host and for scratch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workspace {
    pub(crate) size: WorkspaceSize,
    tables: Ptr,
    scratch: Ptr,
}

impl Workspace {
    pub(crate) fn new(memory: &mut Memory, size: WorkspaceSize) -> Result<Self> {
        Ok(Self { size, tables: memory.allocate(size.table_bytes)?, scratch: memory.allocate(size.scratch_bytes)? })
    }
}

pub(crate) struct Queue<'a> {
    pub(crate) card: &'a Card,
    pub(crate) constants: Constants,
    pub(crate) launches: Vec<Launch>,
    /// The bytes to copy to [`Self::tables_start`] before the launches run.
    pub(crate) tables: Vec<u8>,
    /// How many of the launches use the ranks' inboxes.
    pub(crate) collectives: usize,
    next_is_in_order: bool,
    shared_tables: BTreeMap<Box<[u8]>, Ptr>,
    workspace: Workspace,
    scratch_used: usize,
    scratch_peak: usize,
}

impl<'a> Queue<'a> {
    pub(crate) fn new(card: &'a Card, constants: Constants, workspace: Workspace) -> Self {
        Self {
            card,
            constants,
            launches: Vec::new(),
            tables: Vec::new(),
            collectives: 0,
            next_is_in_order: false,
            shared_tables: BTreeMap::new(),
            workspace,
            scratch_used: 0,
            scratch_peak: 0,
        }
    }

    pub(crate) fn push(&mut self, mut launch: Launch) {
        launch.pdl &= !std::mem::take(&mut self.next_is_in_order);
        self.launches.push(launch);
    }

    /// Turns PDL off for the next launch.
    pub(crate) fn keep_next_in_order(&mut self) {
        self.next_is_in_order = true;
    }

    /// Queues a call to NCCL on the last launch's result.
    pub(crate) fn follow_with(&mut self, collective: Collective) {
        self.launches.last_mut().expect("a collective follows the launch that feeds it").collective_after =
            Some(collective);
        self.keep_next_in_order();
    }

    pub(crate) fn needs(&self) -> WorkspaceSize {
        WorkspaceSize { scratch_bytes: self.scratch_peak, table_bytes: self.tables.len() }
    }

    /// Uninitialised memory, which lasts to the end of the enclosing [`Self::scope`].
    pub(crate) fn scratch<T>(&mut self, count: usize) -> Ptr {
        let start = self.workspace.scratch.add_bytes(self.scratch_used);
        self.scratch_used += (count * size_of::<T>()).next_multiple_of(ALIGNMENT);
        self.scratch_peak = self.scratch_peak.max(self.scratch_used);
        start
    }

    pub(crate) fn scratch_rows(&mut self, tokens: usize, width: usize) -> Rows {
        Rows::packed(self.scratch::<u16>(tokens * width), width)
    }

    pub(crate) fn scratch_fp8(&mut self, tokens: usize, width: usize) -> Fp8Rows {
        Fp8Rows::at(self.scratch::<u8>(Fp8Rows::bytes(tokens, width)), tokens, width)
    }

    /// Later launches reuse the scratch memory that `work` takes.
    pub(crate) fn scope<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        let mark = self.scratch_mark();
        let result = work(self);
        self.release_scratch(mark);
        result
    }

    /// Opens a scope that [`Self::release_scratch`] closes, for a caller that cannot lend the queue to a closure.
    pub(crate) fn scratch_mark(&self) -> usize {
        self.scratch_used
    }

    pub(crate) fn release_scratch(&mut self, mark: usize) {
        self.scratch_used = mark;
    }

    pub(crate) fn tables_start(&self) -> Ptr {
        self.workspace.tables
    }

    /// A copy of `values` that is on the device before any launch starts. Not for launches that go into a graph.
    pub(crate) fn table<T: Pod>(&mut self, values: &[T]) -> Ptr {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        // Every layer asks for the same tables, and a long context has thousands.
        if let Some(&table) = self.shared_tables.get(bytes) {
            return table;
        }
        let table = self.new_table(values);
        self.shared_tables.insert(bytes.into(), table);
        table
    }

    /// Like [`Self::table`], but never shared with an equal table, so that its address does not depend on the values.
    pub(crate) fn new_table<T: Pod>(&mut self, values: &[T]) -> Ptr {
        let start = self.tables.len();
        self.tables.extend_from_slice(bytemuck::cast_slice(values));
        self.tables.resize(self.tables.len().next_multiple_of(16), 0);
        self.workspace.tables.add_bytes(start)
    }
}
