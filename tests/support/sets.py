"""Sets made from given samples."""

import numpy as np

import calib
from calib.contracts.format import Place
from calib.contracts.sample import sequence_length
from calib.contracts.sampler import Pick
from calib.files.arrays import BFLOAT16
from calib.sets.frames import frame_row, frames_table
from calib.sets.metadata import Origin, Provenance
from calib.sets.writer import SetWriter


def bfloat16(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)


def write_set(folder, samples, format_name, content="embeddings", slice_size=16, name="made"):
    writer = SetWriter(
        Place(folder, name, len(samples)), {"plugin": format_name}, content, "recipe"
    )
    rows = [
        frame_row("data", Pick(0, (i,)), "task", sequence_length(s)) for i, s in enumerate(samples)
    ]
    width = samples[0]["inputs_embeds"].shape[1] if content == "embeddings" else 0
    origin = Origin(width, "data", "model", Provenance(recipe="recipe"))
    with writer.opened():
        for start in range(0, len(samples), slice_size):
            writer.append(samples[start : start + slice_size])
        writer.finish(frames_table(rows), origin, {})
    return calib.load(folder)
