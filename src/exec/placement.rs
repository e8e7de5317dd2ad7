//! Finds room for each temporary buffer from its first stage to its last.
//!
//! The block of a large output is empty until the stage that writes it, so it holds temporaries until then. In a
//! gradient, the activations thus take turns with the weights' gradients. The rest go to the arena.

use std::collections::BTreeMap;

use super::buffer::{Buffer, BufferId, Home};
use super::memory::CACHE_LINE;
use super::schedule::Stage;

/// Only the largest outputs are hosts, and none below this size.
const MAX_HOSTS: usize = 64;
const MIN_HOST_BYTES: usize = 1 << 19;

/// An offset in the block of an output, or else in the arena.
#[derive(Clone, Copy, Default)]
pub struct Spot {
    pub host: Option<BufferId>,
    pub offset: usize,
}

/// The spot of each temporary, and the bytes of the arena.
pub fn place(buffers: &[Buffer], stages: &[Stage]) -> (Vec<Spot>, usize) {
    let mut lives: Vec<Option<[usize; 2]>> = vec![None; buffers.len()];
    for (position, stage) in stages.iter().enumerate() {
        stage.buffers().into_iter().for_each(|id| lives[id].get_or_insert([position; 2])[1] = position);
    }
    let mut births = vec![Vec::new(); stages.len()];
    let mut deaths = vec![Vec::new(); stages.len()];
    let mut hosts = Vec::new();
    for (id, life) in lives.iter().enumerate() {
        match (&buffers[id].home, *life, buffers[id].bytes()) {
            (Home::Temporary, Some([first, last]), _) => births[first].push((id, last)),
            (Home::Output, Some([first, _]), bytes @ MIN_HOST_BYTES..) => hosts.push(Room::new(Some(id), bytes, first)),
            _ => {}
        }
    }
    hosts.sort_by_key(|room| std::cmp::Reverse(room.capacity));
    hosts.truncate(MAX_HOSTS);
    // The room that closes first is tried first, and the arena never closes.
    hosts.sort_by_key(|room| room.until);
    let mut rooms = hosts;
    rooms.push(Room::new(None, usize::MAX, usize::MAX));

    let mut spots = vec![Spot::default(); buffers.len()];
    for (position, born) in births.into_iter().enumerate() {
        for (id, last) in born {
            let size = buffers[id].bytes().max(1).next_multiple_of(CACHE_LINE);
            let mut open = rooms.iter_mut().enumerate().filter(|(_, room)| last < room.until);
            let (room, offset) =
                open.find_map(|(at, room)| Some((at, room.take(size)?))).expect("the arena has no end");
            spots[id] = Spot { host: rooms[room].host, offset };
            deaths[last].push((room, offset, size));
        }
        deaths[position].drain(..).for_each(|(room, offset, size)| rooms[room].give_back(offset, size));
    }
    (spots, rooms[rooms.len() - 1].peak)
}

struct Room {
    host: Option<BufferId>,
    capacity: usize,
    /// The stage by which it must be empty.
    until: usize,
    /// The length of each gap below `end`, by its start. No two touch.
    gaps: BTreeMap<usize, usize>,
    end: usize,
    peak: usize,
}

impl Room {
    fn new(host: Option<BufferId>, capacity: usize, until: usize) -> Self {
        Self { host, capacity, until, gaps: BTreeMap::new(), end: 0, peak: 0 }
    }

    /// The smallest gap that will do, or else the end.
    fn take(&mut self, size: usize) -> Option<usize> {
        let best = self.gaps.iter().filter(|(_, len)| **len >= size).min_by_key(|(_, len)| **len);
        if let Some((&start, &len)) = best {
            self.gaps.remove(&start);
            self.gaps.extend((len > size).then_some((start + size, len - size)));
            return Some(start);
        }
        let start = self.end;
        self.end = Some(start.saturating_add(size)).filter(|&end| end <= self.capacity)?;
        self.peak = self.peak.max(self.end);
        Some(start)
    }

    fn give_back(&mut self, mut start: usize, size: usize) {
        let mut end = start.saturating_add(size);
        end += self.gaps.remove(&end).unwrap_or(0);
        if let Some((&before, _)) = self.gaps.range(..start).next_back().filter(|(before, len)| *before + *len == start)
        {
            self.gaps.remove(&before);
            start = before;
        }
        if end == self.end {
            self.end = start;
        } else {
            self.gaps.insert(start, end - start);
        }
    }
}
