"""What each card can be asked to compile."""

import torch

# The most shared memory that one program may take, from the CUDA programming guide.
SHARED_BYTES = {61: 49152, 70: 98304, 75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448}


def builds(capability):
    """Each tile once, by name. The dtype, bias and routing take turns, since all their products would take an hour."""
    from lowvram.triton_kernels import attending, launch, tiles

    dtypes = [torch.float16, torch.float32] + [torch.bfloat16] * (capability >= 80)
    found = {"fit": launch.fit_build(4, (6, -0.75, 0.35, 1)), "merge": attending.merge_build(torch.float16, 256, True)}
    for turn, width in enumerate((64, 128, 256, 512), capability):
        dtype, flags = dtypes[turn % len(dtypes)], (turn % 4 != 0, turn % 3 != 0, turn % 2 != 0)
        found[f"attention-{width}-{dtype}"] = attending.span_build(capability, dtype, dtype, (width, width), flags)
    for index, format in enumerate(("int4", "int8", ("int5", "int6", "mxfp4")[capability % 3])):
        dtype = dtypes[index % len(dtypes)]
        found[f"dequantize-{format}-{dtype}"] = launch.dequantize_build(dtype, format)
        for table in sorted({tiles.table_name(capability, dtype) for dtype in dtypes}):
            served = [dtype for dtype in dtypes if tiles.table_name(capability, dtype) == table]
            for turn, tile in enumerate(
                dict.fromkeys(e.tile for e in tiles.entries(table, format) if e.tile), capability
            ):
                dtype, routing = served[turn % len(served)], turn % 3
                name = "-".join(map(str, [*vars(tile).values(), format, dtype, routing]))
                found[name] = launch.matmul_build(
                    tile, dtype, format, 64 + turn // 2 % 2, not routing, routing, 6 if routing else 1
                )
    return found
