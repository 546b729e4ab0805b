//! The simulation's other servers. Decode servers read what it leases, and prefill servers fill what it reserves.
//!
//! A leased page must hold the right KV for as long as it is pinned. A read that was given up goes on writing rubbish,
//! which the fake device would find if its pages had been given another use.

use fastrand::Rng;
use octavo_protocol::{Capacity, Executor};

use super::Client;
use super::fake::Fake;
use super::fake_host::SPOILED;
use crate::Request;
use crate::kv::{Busy, HashChain, PageHash, Reserved, with_window};
use crate::scheduler::Scheduler;

struct Pins {
    request: Request,
    dp_rank: usize,
    pages: Vec<u32>,
}

struct Pull {
    pins: Pins,
    lacking: Vec<usize>,
    is_given_up: bool,
}

/// How often each thing has happened.
#[derive(Clone, Copy, Default)]
pub(super) struct Exchanges {
    pub(super) leased_pages: u64,
    pub(super) pulled_pages: u64,
    pub(super) unconfirmed_pages: u64,
    pub(super) late_writes: u64,
    pub(super) waits_for_room: u64,
    pub(super) waits_for_bytes: u64,
}

#[derive(Default)]
pub(super) struct FakePeers {
    /// Requests whose KV a prefill server has, and for which nothing is reserved yet.
    pub(super) waiting: Vec<Request>,
    pulls: Vec<Pull>,
    /// Leases, and the pages of requests that have been pulled.
    filled: Vec<Pins>,
    pub(super) totals: Exchanges,
}

fn hashes_of(request: &Request, capacity: &Capacity) -> Vec<PageHash> {
    let mut chain = HashChain::new(request.cache_salt.as_deref(), capacity);
    chain.catch_up(&request.prompt);
    with_window(&chain.hashes()[..(request.prompt.len() - 1) / capacity.page_tokens], capacity)
}

impl FakePeers {
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.pulls.is_empty() && self.filled.is_empty()
    }

    pub(super) fn lease(&mut self, Client { request, .. }: &Client, scheduler: &mut Scheduler, capacity: &Capacity) {
        let hashes = hashes_of(request, capacity);
        let dp_rank = scheduler.holder_of(&hashes);
        if let Ok(pages) = scheduler.pool(dp_rank).pin_prefix(&hashes) {
            self.totals.leased_pages += pages.len() as u64;
            self.filled.push(Pins { request: request.clone(), dp_rank, pages });
        }
    }

    /// Lets some of everything move on, and gives the requests that are now to be queued.
    pub(super) fn turn(&mut self, rng: &mut Rng, scheduler: &mut Scheduler, device: &mut Fake) -> Vec<Request> {
        self.reserve(rng, scheduler, &device.capacity());
        let requests = self.read(rng, scheduler, device);
        self.filled.retain(|Pins { request, dp_rank, pages }| {
            for (index, &page) in pages.iter().enumerate() {
                let right = device.right_page(&request.prompt, index);
                assert_eq!(device.host_page(*dp_rank, page), right, "pinned page {page} has changed");
            }
            let ends = rng.u8(..20) == 0;
            if ends {
                scheduler.pool(*dp_rank).unpin(pages);
            }
            !ends
        });
        requests
    }

    fn reserve(&mut self, rng: &mut Rng, scheduler: &mut Scheduler, capacity: &Capacity) {
        for request in std::mem::take(&mut self.waiting) {
            let dp_rank = request.dp_rank.unwrap_or_else(|| rng.usize(..capacity.dp_ranks));
            match scheduler.pool(dp_rank).reserve_prefix(&hashes_of(&request, capacity), rng.u8(..10) == 0) {
                Ok(Reserved { pages, lacking }) => {
                    let pins = Pins { request: Request { dp_rank: Some(dp_rank), ..request }, dp_rank, pages };
                    self.pulls.push(Pull { pins, lacking, is_given_up: false });
                }
                Err(busy) => {
                    self.totals.waits_for_room += u64::from(busy == Busy::Full);
                    self.totals.waits_for_bytes += u64::from(busy == Busy::Filling);
                    self.waiting.push(request);
                }
            }
        }
    }

    fn read(&mut self, rng: &mut Rng, scheduler: &mut Scheduler, device: &mut Fake) -> Vec<Request> {
        let mut requests = Vec::new();
        for mut pull in std::mem::take(&mut self.pulls) {
            let Pins { request, dp_rank, pages } = &pull.pins;
            let pool = scheduler.pool(*dp_rank);
            let targets = Vec::from_iter(pull.lacking.iter().map(|&index| pages[index]));
            targets.iter().for_each(|&page| device.host_page(*dp_rank, page).fill(SPOILED));
            match (pull.is_given_up, rng.u8(..20)) {
                (true, 0) => {
                    self.totals.late_writes += targets.len() as u64;
                    pool.unpin(pages);
                }
                (false, 0..3) => {
                    for &index in &pull.lacking {
                        let right = device.right_page(&request.prompt, index);
                        device.host_page(*dp_rank, pages[index]).copy_from_slice(&right);
                    }
                    pool.end_pull(&targets, true);
                    self.totals.pulled_pages += targets.len() as u64;
                    requests.push(request.clone());
                    self.filled.push(pull.pins);
                }
                // The read has failed, or its lease had expired by the time that it ended.
                (false, 3) => {
                    pool.end_pull(&targets, false);
                    pool.unpin(pages);
                    self.totals.unconfirmed_pages += targets.len() as u64;
                    requests.push(request.clone());
                }
                // The deadline has passed, or the client has left.
                (false, 4) => {
                    pool.end_pull(&targets, false);
                    requests.extend(rng.bool().then(|| request.clone()));
                    pull.is_given_up = true;
                    self.pulls.push(pull);
                }
                _ => self.pulls.push(pull),
            }
        }
        requests
    }
}
