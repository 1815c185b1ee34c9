"""The quality report in words, and as a page."""

import numpy as np

from calib.contracts.sample import Sample


def deployment_needs(sample: Sample) -> list[str]:
    needs = [
        "The file holds only the language model. Deployment also needs the checkpoint's vision "
        "tower, its projectors and any action or value head, and a runtime that takes embeddings."
    ]
    allowed = sample["attention_allowed"]
    if not np.array_equal(allowed, np.tri(len(allowed), dtype=bool)):
        needs.append(
            "This model's attention is not causal. A runtime that cannot apply its mask gives "
            "other actions without any error."
        )
    return needs
