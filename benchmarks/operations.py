"""The operations that a 7B layer gives a GPU, today and at the last release.

    python -m benchmarks.operations [COMMIT [TYPE ...]]

Each tree counts in a process of its own, on torch's meta device, where nothing is computed.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.keeping import RELEASE, ROOT, source_at

_TYPES = ("Q4_0", "Q4_K", "W8A8")


def counts(source: Path, types: list[str]) -> dict[str, int]:
    command = [sys.executable, "-P", str(ROOT / "benchmarks" / "counting.py"), *types]
    answer = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)})
    return dict(json.loads(answer))


def main() -> None:
    commit, types = (sys.argv[1:] or [RELEASE])[0], sys.argv[2:] or list(_TYPES)
    before = counts(source_at(commit), types)
    print(f"| Work | At {commit} | Today | Times fewer |\n|---|---|---|---|")
    for work, now in counts(ROOT, types).items():
        then = before.get(work)
        cells = (f"{then:,}", f"{now:,}", f"{then / now:.1f}") if then else ("", f"{now:,}", "")
        print(f"| {work} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
