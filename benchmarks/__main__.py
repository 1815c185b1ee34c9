"""Times every feature beside its floor, on a small input and on one ten times as large.

A feature's cost is what each further unit adds, in processor time on one thread, so the rows hold
on a loaded machine too. The start is what is left of the small input's time. The floor is the time
that the same unit's matrix products, decoding or copying take at this machine's best rates.
Checkpoints have their family's real widths, few layers and random weights. Linux only.
"""

import argparse
import logging
import os
from fnmatch import fnmatch

os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled", "TQDM_DISABLE": "1"}

from benchmarks.features import acting, building, files, quantizing
from benchmarks.features.timing import HEADER, INTERFACES, rows

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("features", nargs="*", default=["*"], help="patterns, such as 'Act*'")
parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
asked = parser.parse_args()
logging.disable(logging.WARNING)
print(HEADER)
for feature in (f for group in (building, files, acting, quantizing) for f in group.features()):
    if any(fnmatch(feature.name, pattern) for pattern in asked.features):
        for row in rows(feature, asked.through):
            print(row, flush=True)
