//! The KV of DeepSeek-V4, whose caches are packed side by side in pages of one size.
//!
//! A page of the main block table holds every layer's entries. The window's KV for the same tokens is many times larger,
//! so it takes several pages, its *parts*.

use std::collections::HashMap;

use crate::{CompressedMqa, KvCacheId, Op, Program};

#[derive(Clone, Debug, PartialEq)]
pub struct PackedPages {
    pub page_values: usize,
    pub window_parts: usize,
    places: HashMap<KvCacheId, PagePlace>,
}

/// Where a cache's rows lie. An entry is in the page of its run's last token, so a page depends on no later token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PagePlace {
    /// None for the main block table.
    pub window_part: Option<usize>,
    /// Counted in values, as is the width of a row.
    pub first: usize,
    pub width: usize,
    /// The tokens for each row.
    pub ratio: usize,
}

impl PackedPages {
    /// Places and pages are multiples of this many values, which is a KiB in bf16.
    const ALIGNMENT: usize = 512;

    /// None for a program of other attention.
    pub fn of(program: &Program, page_tokens: usize) -> Option<Self> {
        let layers = Vec::from_iter(
            program.all_ops().filter_map(|op| if let Op::CompressedMqa(op) = op { Some(op) } else { None }),
        );
        (!layers.is_empty()).then(|| Self::of_layers(layers, page_tokens))
    }

    pub fn of_layers<'a>(layers: impl IntoIterator<Item = &'a CompressedMqa>, page_tokens: usize) -> Self {
        let place = |width, ratio| PagePlace { window_part: None, first: 0, width, ratio };
        let (mut entries, mut windowed) = (Vec::new(), Vec::new());
        for op in layers {
            entries.extend(op.compressors().map(|it| (it.entries, place(it.width, it.ratio))));
            windowed.extend(op.compressors().map(|it| (it.pending, place(it.values.width + it.gates.width, 1))));
            windowed.push((op.cache, place(op.kv.width, 1)));
        }
        let size =
            |place: &PagePlace| (page_tokens.div_ceil(place.ratio) * place.width).next_multiple_of(Self::ALIGNMENT);
        let mut end = 0;
        for (_, place) in &mut entries {
            place.first = end;
            end += size(place);
        }
        let page_values = windowed.iter().map(|(_, place)| size(place)).fold(end, usize::max);
        // The largest first, each into the first part that has room.
        windowed.sort_by_key(|(_, place)| std::cmp::Reverse(size(place)));
        let mut ends: Vec<usize> = Vec::new();
        for (_, place) in &mut windowed {
            let part = ends.iter().position(|end| end + size(place) <= page_values).unwrap_or(ends.len());
            ends.resize(ends.len().max(part + 1), 0);
            (place.window_part, place.first) = (Some(part), ends[part]);
            ends[part] += size(place);
        }
        Self { page_values, window_parts: ends.len(), places: entries.into_iter().chain(windowed).collect() }
    }

    pub fn place(&self, cache: KvCacheId) -> PagePlace {
        self.places[&cache]
    }

    /// Where in all pages a row starts, counted in values. `tables` are its sequence's: the main one, and the window's.
    pub fn address(&self, place: PagePlace, [main, window]: [&[u32]; 2], row: usize, page_tokens: usize) -> usize {
        let last_token = (row + 1) * place.ratio - 1;
        let index = last_token / page_tokens;
        let page = place.window_part.map_or_else(|| main[index], |part| window[index * self.window_parts + part]);
        page as usize * self.page_values + place.first + last_token % page_tokens / place.ratio * place.width
    }
}
