//! A transfer has ended once every rank, and every other node, has said so.

use std::collections::HashMap;

use octavo_protocol::{TransferEnd, TransferId};

/// For each transfer that some have ended: how many have, and whether all of those succeeded.
#[derive(Default)]
pub(crate) struct Tally(HashMap<TransferId, (usize, bool)>);

impl Tally {
    /// Notes what one of `members` says, and gives the transfer's end if all the others have spoken.
    pub(crate) fn note(&mut self, end: TransferEnd, members: usize) -> Option<TransferEnd> {
        let (heard, succeeded) = self.0.remove(&end.id).unwrap_or((0, true));
        let succeeded = succeeded && end.succeeded;
        if heard + 1 < members {
            self.0.insert(end.id, (heard + 1, succeeded));
            return None;
        }
        Some(TransferEnd { succeeded, ..end })
    }
}
