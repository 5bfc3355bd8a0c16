"""Finding things inside a kernel: a program's rows and expert, and a channel's place in the packed layout.

codes   int32 [experts][n / 64][k * bits / 32][64]
scales  int16 [experts][n / 64][k / group][64]
steps   fp32  [experts][n / 64][a, and b below 8 bits][64]

int8: w = a * s * code, in groups of 64, where s is bf16
int4 to int6: w = a * s * (code - 2^(bits - 1)) + b * m, in groups of 32, with s in an entry's low byte and m above
mxfp4 (TABLE): stored as int4, and computed as int5, whose codes its nibbles stand for

A group below 8 bits is four words of nibbles, then a word for each higher bit: a plane.
"""

import triton
import triton.language as tl

# How a program finds its rows.
DENSE = tl.constexpr(0)  # one matrix: consecutive rows
ONE_BY_ONE = tl.constexpr(1)  # experts, a row to each program: ROUTE holds each row's expert
GROUPED = tl.constexpr(2)  # experts: ROUTE holds the rows sorted by expert, and ENDS where each expert's rows end

INT8_SIGNS = tl.constexpr(0x80808080 - 2**32)  # flipping these bits of a word adds 128 to each of its codes


@triton.constexpr_function
def group_size(bits: int) -> int:
    return 64 if bits == 8 else 32


@triton.constexpr_function
def per_word(bits: int) -> int:
    return 4 if bits == 8 else 8


@triton.constexpr_function
def plane_count(bits: int) -> int:
    return 0 if bits == 8 else bits - 4


@triton.jit
def load_planes(run_at: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> tuple:
    """The planes of the runs of 32 k whose first words these are."""
    planes = ()  # type: tuple
    for plane in tl.static_range(plane_count(BITS)):
        planes += (tl.load(run_at + (4 + plane) * 64, mask=live, other=0),)
    return planes


@triton.jit
def _from_mxfp4(codes: tl.tensor) -> tl.tensor:
    """In each byte, 16 plus or minus the one of 0, 1, 2, 3, 4, 6, 8 and 12 that the low three bits count to."""
    large, negative = (codes >> 2) & 0x01010101, ((codes >> 3) & 0x01010101) * 15
    size = (codes & 0x07070707) + (codes & (large * 3)) + 2 * (large & codes & (codes >> 1))
    return (size ^ negative) + 0x10101010 - negative


@triton.jit
def widen(words: tl.tensor, planes: tl.tuple, word: tl.tensor, upper: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The low or upper nibbles of a group's word 0 to 3, each in a byte with its higher bits.

    Codes of 5 bits that come without a plane are MXFP4's.
    """
    codes = (words >> (4 * upper)) & 0x0F0F0F0F
    if len(planes) < plane_count(BITS):
        codes = _from_mxfp4(codes)
    for plane in tl.static_range(len(planes)):
        codes |= ((planes[plane] >> (word + 4 * upper)) << (4 + plane)) & (0x10101010 << plane)
    return codes


@triton.jit
def find_rows(
    ROUTE: tl.tensor, ENDS: tl.tensor, M: tl.tensor, ROUTING: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple:
    """This program's expert, and the range of slots that it serves, of which it takes at most ROWS."""
    program = tl.program_id(0)
    if ROUTING == DENSE:
        expert, first, stop = 0, program * ROWS, M
    elif ROUTING == ONE_BY_ONE:
        expert, first, stop = tl.minimum(tl.maximum(tl.load(ROUTE + program), 0), EXPERTS - 1), program, program + 1
    else:
        # Expert e owns the programs from e + start // ROWS on. That is always enough of them, and the host can size
        # the grid without waiting for the counts. The spare ones get an empty range.
        e = tl.arange(0, triton.next_power_of_2(EXPERTS))
        passed = (e < EXPERTS - 1) & (e + tl.load(ENDS + e, mask=e < EXPERTS, other=0) // ROWS < program)
        expert = tl.sum(passed.to(tl.int32))
        start = tl.load(ENDS + expert - 1, mask=expert > 0, other=0)
        first, stop = start + (program - expert - start // ROWS) * ROWS, tl.load(ENDS + expert)
    return expert, first, stop


@triton.jit
def row_offsets(
    ROUTE: tl.tensor, slot: tl.tensor, N: tl.tensor, x_stride: tl.tensor, repeats: tl.tensor, ROUTING: tl.constexpr
) -> tuple:
    """Where a slot's row starts in the input and in the output. An input row serves `repeats` experts."""
    row = tl.load(ROUTE + slot).to(tl.int32) if ROUTING == GROUPED else slot
    source = row if ROUTING == DENSE else row // repeats
    return source.to(tl.int64) * x_stride, row.to(tl.int64) * N


@triton.jit
def find_channels(
    CODES: tl.tensor,
    SCALES: tl.tensor,
    STEPS: tl.tensor,
    expert: tl.tensor,
    index: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple:
    """For channels `index` of this program's CHANNELS: pointers to the first word and scale entry, a, and b / a."""
    blocks = tl.cdiv(N, 64)
    if CHANNELS <= 64:
        block, lane = tl.program_id(1) // (64 // CHANNELS), tl.program_id(1) % (64 // CHANNELS) * CHANNELS + index
    else:  # the last tile may reach past the padding
        block, lane = tl.minimum(tl.program_id(1) * (CHANNELS // 64) + index // 64, blocks - 1), index % 64
    block = (expert * blocks + block).to(tl.int64)
    codes = CODES + block * (K // 32 * BITS) * 64 + lane
    scales = SCALES + block * (K // group_size(BITS)) * 64 + lane
    steps = STEPS + block * (64 if BITS == 8 else 128) + lane
    a = tl.load(steps)
    return codes, scales, a, a if BITS == 8 else tl.load(steps + 64) / a


@triton.jit
def store_tile(
    Y: tl.tensor, BIAS: tl.tensor, y: tl.tensor, y_row: tl.tensor, live: tl.tensor, N: tl.tensor, HAS_BIAS: tl.constexpr
) -> None:
    """Writes y [channels, rows], plus bias, to the rows that are live."""
    channel = tl.program_id(1) * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    if HAS_BIAS:
        y += tl.load(BIAS + channel, mask=channel < N).to(tl.float32)
    tl.store(Y + y_row[None, :] + channel, y.to(Y.dtype.element_ty), mask=live[None, :] & (channel < N))


@triton.jit
def scale_and_offset(entry: tl.tensor, ratio: tl.tensor, BITS: tl.constexpr) -> tuple:
    """A group's weights are a * (scale * code + offset), where the code is read as unsigned (int8: code + 128)."""
    entry = entry.to(tl.int32)
    if BITS < 8:
        # A byte in the mantissa of 2^23 turns into a float at full rate; the conversion instruction has an eighth.
        scale = ((entry & 255) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        centre = ((entry >> 8) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        offset = centre * ratio - (1 << (BITS - 1)) * scale
    else:
        scale = (entry << 16).to(tl.float32, bitcast=True)
        offset = -128.0 * scale
    return scale, offset
