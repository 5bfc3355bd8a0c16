"""What each card can be asked to compile."""

import torch

# The most shared memory that one program may take, from the CUDA programming guide.
SHARED_BYTES = {61: 49152, 70: 98304, 75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448}


def builds(capability):
    """Each tile once, by name. The dtype, routing and chores take turns, since all their products would take hours."""
    from lowvram.triton_kernels import attending, launch, stepping, tiles

    dtypes = [torch.float16, torch.float32] + [torch.bfloat16] * (capability >= 80)
    dtype = dtypes[capability % len(dtypes)]
    found = {
        "fit": launch.fit_build(4, (6, -0.75, 0.35, 1)),
        "merge": attending.merge_build(torch.float16, 256, True),
        "norm": stepping.norm_build(dtype, capability % 3, 5120),
        "append": stepping.append_build(dtype, torch.float16, (96, 64), 48),
        "round": launch.rounding_build(dtype, ("int4", "int8")[capability % 2], capability % 3),
    }
    for turn, width in enumerate((64, 128, 256, 512), capability):
        dtype, flags = dtypes[turn % len(dtypes)], (turn % 4 != 0, turn % 2 != 0)
        found[f"attention-{width}-{dtype}"] = attending.span_build(capability, dtype, dtype, (width, width), *flags)
    table = tiles.table_name(capability, torch.float16)
    served = [dtype for dtype in dtypes if tiles.table_name(capability, dtype) == table]
    for index, format in enumerate(("int4", "int8", ("int5", "int6", "mxfp4")[capability % 3])):
        found[f"dequantize-{format}"] = launch.dequantize_build(dtypes[index % len(dtypes)], format)
        own = dict.fromkeys(entry.tile for entry in tiles.entries(table, format) if entry.tile)
        for turn, tile in enumerate(own, capability + index):
            dtype, routing = served[turn % len(served)], turn % 3
            name = "-".join(map(str, [*vars(tile).values(), format, dtype]))
            if turn % 2 and tile.kernel != "gemm":
                chores = turn % 3, turn % 4 == 1, turn // 2 % 3, turn % 4 == 3
                found[f"fused-{name}"] = launch.fused_build(tile, dtype, format, chores, 6 * (turn % 5 == 0))
            else:
                n, experts = 64 + turn // 2 % 2, 6 if routing else 1
                found[f"{name}-{routing}"] = launch.matmul_build(tile, dtype, format, n, not routing, routing, experts)
    return found
