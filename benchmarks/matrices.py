"""CPU time to round, and to multiply by, random matrices of the example policy's shapes.

python -m benchmarks.matrices [TYPE]
"""

import argparse
import time
from collections.abc import Sequence

import torch

from calib.nn.kernels import FastLinear
from calib.nn.packed import PackedLinear
from calib.quantize.ggml import InputStatistics, gram_matrix, round_matrix

# How many such blocks there are, the rows of one observation, and the matrices on each input.
PARTS = {
    "vision": (12, 64, [(768, [768] * 3), (768, [768]), (768, [3072]), (3072, [768])]),
    "connector": (1, 4, [(12288, [960])]),
    "language": (8, 12, [(960, [960, 320, 320]), (960, [960]), (960, [2560] * 2), (2560, [960])]),
}


def unquantized(weight: torch.Tensor) -> torch.nn.Module:
    plain = torch.nn.Linear(1, 1, bias=False)
    plain.weight = torch.nn.Parameter(weight)
    return FastLinear(plain)


def seconds_to_multiply(layers: Sequence[torch.nn.Module], rows: Sequence[torch.Tensor]) -> float:
    start = time.process_time()
    for layer, x in zip(layers, rows, strict=True):
        layer(x)
    return time.process_time() - start


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("type", nargs="?", default="Q4_0")
    kind = parser.parse_args().type
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| Part | Rounding, s | float32, ms | packed | bfloat16, ms | packed |")
    for part, (blocks, rows, groups) in PARTS.items():
        rounding, matrices = 0.0, []
        for width, heights in groups:
            weight = torch.randn(sum(heights), width) / 50
            gram, start = gram_matrix(torch.randn(256, width)), time.process_time()
            packed = round_matrix(weight, kind, inputs=InputStatistics(gram))
            rounding += blocks * (time.process_time() - start)
            matrices += zip(weight.split(heights), packed.split(heights), strict=True)
        matrices *= blocks  # Each layer gets a copy, so that the cache helps no more than in use.
        small = [PackedLinear(packed.clone(), kind, weight.shape[1]) for weight, packed in matrices]
        figures = [rounding]
        for dtype in (torch.float32, torch.bfloat16):
            whole = [unquantized(weight.to(dtype)) for weight, _ in matrices]
            inputs = [torch.randn(rows, weight.shape[1], dtype=dtype) for weight, _ in matrices]
            runs = [[seconds_to_multiply(one, inputs) for one in (whole, small)] for _ in range(7)]
            figures += [1000 * min(times) for times in zip(*runs, strict=True)]
        print(f"| {part} |", *(f"{figure:.1f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
