//! Tensor maps: what the driver checks when it encodes one, and which bytes a box of one covers.

use crate::error::{Result, fail, require};

/// `CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B`.
const UNPACKED_U4: u32 = 14;
const MAGIC: u32 = u32::from_le_bytes(*b"tmap");

/// The simulator's own contents for the 128 opaque bytes. Dimensions go innermost first.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct TensorMap {
    magic: u32,
    rank: u32,
    base: u64,
    extents: [u64; 5],
    /// In bytes. The first is the size of an element.
    strides: [u64; 5],
    box_extents: [u32; 5],
    /// The swizzled row's length in bytes, or 16 for none.
    swizzle: u32,
    /// Whether the elements are four bits, each 16 of which get 16 bytes of shared memory: theirs, and then a gap.
    unpacks: bool,
}

/// One contiguous part of a bulk copy.
pub(crate) struct Span {
    pub shared: u64,
    /// The other end, of which only the first `present` bytes lie inside the tensor.
    pub other: u64,
    pub present: usize,
    pub size: usize,
    /// Bytes after the tile's end of it that are left undefined, and that no barrier counts.
    pub gap: usize,
}

/// Within each 1,024 bytes, the number of the 128-byte line permutes the 16-byte chunks of rows of `row_bytes`.
#[inline(always)]
pub(crate) fn swizzled(address: u64, row_bytes: u64) -> u64 {
    address ^ (address >> 3 & (row_bytes - 16))
}

impl TensorMap {
    /// `data_type` and `swizzle` are the driver's enumerations.
    pub(crate) fn new(
        data_type: u32,
        base: u64,
        extents: &[u64],
        strides: &[u64],
        boxed: &[u32],
        swizzle: u32,
    ) -> Result<Self> {
        let element = match data_type {
            0 | UNPACKED_U4 => 1,
            1 | 6 | 9 => 2,
            2 | 3 | 7 | 10..=12 => 4,
            4 | 5 | 8 => 8,
            _ => fail!(INVALID_VALUE, "unknown element type {data_type}"),
        };
        require!(swizzle <= 3, NOT_SUPPORTED, "swizzle mode {swizzle} is not simulated");
        require!(base.is_multiple_of(16), INVALID_VALUE, "the tensor's address must be a multiple of 16");
        let extents_fit = extents.iter().all(|extent| (1..=1 << 32).contains(extent));
        require!(extents_fit, INVALID_VALUE, "the extents {extents:?} must be from 1 to 2^32");
        let strides_fit = strides.iter().all(|stride| stride % 16 == 0 && *stride < 1 << 40);
        require!(strides_fit, INVALID_VALUE, "the strides {strides:?} must be multiples of 16 below 2^40");
        let box_fits = boxed.iter().all(|extent| (1..=256).contains(extent));
        require!(box_fits, INVALID_VALUE, "the box {boxed:?} must have extents from 1 to 256");
        let row = u64::from(boxed[0]) * element;
        let span = 16 << swizzle;
        require!(row % 16 == 0, INVALID_VALUE, "the box's rows of {row} bytes must be a multiple of 16");
        require!(swizzle == 0 || row <= span, INVALID_VALUE, "rows of {row} bytes are wider than the swizzle, {span}");
        require!(swizzle == 0 || row == span, NOT_SUPPORTED, "rows narrower than their swizzle are not simulated");
        let unpacks = data_type == UNPACKED_U4;
        if unpacks {
            let is_aligned = strides.iter().chain([&base]).all(|bytes| bytes % 32 == 0);
            require!(is_aligned, INVALID_VALUE, "the address and strides of four-bit rows must be multiples of 32");
            let is_shaped = extents[0].is_multiple_of(128) && boxed[0] == 128 && matches!(swizzle, 0 | 3);
            require!(is_shaped, INVALID_VALUE, "four-bit rows move 128 values at a time, with no narrower swizzle");
        }

        let rank = extents.len();
        let mut map = Self {
            magic: MAGIC,
            rank: rank as u32,
            base,
            extents: [1; 5],
            strides: [element; 5],
            box_extents: [1; 5],
            swizzle: span as u32,
            unpacks,
        };
        map.extents[..rank].copy_from_slice(extents);
        map.strides[1..rank].copy_from_slice(strides);
        map.box_extents[..rank].copy_from_slice(boxed);
        Ok(map)
    }

    /// The 16-byte chunks of the box at `corner`, for a tile at the shared address `tile`.
    pub(crate) fn spans(&self, tile: u64, corner: &[i32]) -> Result<Vec<Span>> {
        require!(self.magic == MAGIC, LAUNCH_FAILED, "the operand is not a tensor map");
        require!(corner.len() == self.rank as usize, LAUNCH_FAILED, "the tensor map has {} dimensions", self.rank);
        let element = self.strides[0] as i64;
        let first_byte = i64::from(corner[0]) * element;
        let tensor_row = self.extents[0] as i64 * element;
        // Bytes are counted as in shared memory, where an unpacked row is twice as long.
        let (alignment, size) = if self.unpacks { (128, 8) } else { (16, 16) };
        require!(
            first_byte % alignment == 0,
            MISALIGNED_ADDRESS,
            "misaligned: the box starts {first_byte} bytes into a row"
        );
        let box_row = i64::from(self.box_extents[0]) * element;
        let mut spans = Vec::new();
        for row in 0..self.box_extents[1..].iter().product::<u32>() {
            let mut rest = row;
            let mut start = self.base;
            let mut is_inside = true;
            for (axis, &first) in corner.iter().enumerate().skip(1) {
                let index = (i64::from(first) + i64::from(rest % self.box_extents[axis])) as u64;
                rest /= self.box_extents[axis];
                is_inside &= index < self.extents[axis];
                start = start.wrapping_add(index.wrapping_mul(self.strides[axis]));
            }
            for byte in (first_byte..first_byte + box_row).step_by(16) {
                let present = if is_inside && byte >= 0 { (tensor_row - byte).clamp(0, size) as usize } else { 0 };
                let shared = swizzled(tile + 16 * spans.len() as u64, self.swizzle.into());
                let other = start.wrapping_add_signed(byte * size / 16);
                spans.push(Span { shared, other, present, size: size as usize, gap: 16 - size as usize });
            }
        }
        Ok(spans)
    }
}
