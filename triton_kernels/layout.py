"""Finding things inside a kernel: a program's rows and expert, and a channel's place in the packed layout.

codes   int32 [experts][n / 64][k * bits / 32][64]
scales  int16 [experts][n / 64][k / group][64]
steps   fp32  [experts][n / 64][a, and b below 8 bits][64]

int8: w = a * s * code, in groups of 64, where s is bf16
int4 to int6: w = a * s * (code - 2^(bits - 1)) + b * m, in groups of 32, with s in an entry's low byte and m above
mxfp4 (TABLE): stored as int4, and computed as int5, whose codes its nibbles stand for

A group below 8 bits is four words of nibbles, then a word for each higher bit: a plane.

Each way of multiplying is a function of the same arguments, that gives a tile [CHANNELS, ROWS] in fp32:

inputs  (X, its stride, GAINS)
rows    (ROUTE, the program's first slot, its end, repeats)
weight  (CODES, SCALES, STEPS, the expert, the tile of channels, N, K)
"""

import triton
import triton.language as tl

# How a program finds its rows.
DENSE = tl.constexpr(0)  # one matrix: consecutive rows
ONE_BY_ONE = tl.constexpr(1)  # experts, a row to each program: ROUTE holds each row's expert
GROUPED = tl.constexpr(2)  # experts: ROUTE holds the rows sorted by expert, and ENDS where each expert's rows end

# What a norm's weights do to the inputs.
NO_GAIN, TIMES, PLUS_ONE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits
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
        expert, first, stop = program * 0, program * ROWS, M
    elif ROUTING == ONE_BY_ONE:
        expert, first, stop = tl.minimum(tl.maximum(tl.load(ROUTE + program), 0), EXPERTS - 1), program, program + 1
        expert = expert.to(tl.int32)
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
def row_of(rows: tl.tuple, slot: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    """A slot's row of the output. Slots past the program's range stand for its last."""
    slot = tl.minimum(slot, rows[2] - 1)
    return (tl.load(rows[0] + slot) if ROUTING == GROUPED else slot).to(tl.int64)


@triton.jit
def source_of(rows: tl.tuple, slot: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    """A slot's row of the input, which serves `repeats` experts."""
    row = row_of(rows, slot, ROUTING)
    return row if ROUTING == DENSE else (row.to(tl.int32) // rows[3]).to(tl.int64)


@triton.jit
def find_channels(weight: tl.tuple, index: tl.tensor, BITS: tl.constexpr, CHANNELS: tl.constexpr) -> tuple:
    """For channels `index` of a tile of CHANNELS: pointers to the first word and scale entry, a, and b / a."""
    CODES, SCALES, STEPS, expert, tile, N, K = weight
    blocks = tl.cdiv(N, 64)
    if CHANNELS <= 64:
        block, lane = tile // (64 // CHANNELS), tile % (64 // CHANNELS) * CHANNELS + index
    else:  # the last tile may reach past the padding
        block, lane = tl.minimum(tile * (CHANNELS // 64) + index // 64, blocks - 1), index % 64
    block = (expert * blocks + block).to(tl.int64)
    codes = CODES + block * (K // 32 * BITS) * 64 + lane
    scales = SCALES + block * (K // group_size(BITS)) * 64 + lane
    steps = STEPS + block * (64 if BITS == 8 else 128) + lane
    a = tl.load(steps)
    return codes, scales, a, a if BITS == 8 else tl.load(steps + 64) / a


@triton.jit
def gained(x: tl.tensor, GAINS: tl.tensor, live: tl.tensor, GAIN: tl.constexpr) -> tl.tensor:
    """Inputs times a norm's weights. Its division comes after the product, where it is one factor for a row."""
    if GAIN == PLUS_ONE:
        x = x * tl.load(GAINS, mask=live, other=0.0).to(x.dtype) + x
    elif GAIN == TIMES:
        x = x * tl.load(GAINS, mask=live, other=0.0).to(x.dtype)
    return x


@triton.jit
def in_fours(values: tl.tensor) -> tuple:
    """[threads, 4] as four tensors [threads, 1]."""
    even, odd = values.reshape(values.shape[0], 1, 2, 2).split()
    x0, x2 = even.split()
    x1, x3 = odd.split()
    return x0, x1, x2, x3


@triton.jit
def summed_runs(totals: tl.tuple, CHANNELS: tl.constexpr) -> tl.tensor:
    """Each row's sums [threads, 4], added over the threads' runs of k in a fixed order, as [CHANNELS, rows]."""
    y, row = tl.zeros([CHANNELS, len(totals)], tl.float32), tl.arange(0, len(totals))[None, :]
    for r in tl.static_range(len(totals)):
        y = tl.where(row == r, tl.sum(totals[r].reshape(totals[r].shape[0] * 4 // CHANNELS, CHANNELS), 0)[:, None], y)
    return y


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
