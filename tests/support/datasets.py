"""The same few episodes, written in each format that calib reads."""

import io
import json
import os
import pickle
import sys
import types
from contextlib import ExitStack, contextmanager
from unittest import mock

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from calib.plugins.datasets.rlds.writer import write_rlds

TASKS = ("open the drawer", "pick up the bowl", "press the button")
CAMERAS = ("observation/image", "observation/wrist_image")


def episode(seed, length=12, task=None, side=32):
    """In LIBERO's layout. A frame's blue level tells its step."""
    random = np.random.default_rng(seed)
    action = random.uniform(-1, 1, (length, 7))
    action[:, 6] = np.where(np.arange(length) < length // 2, -1, 1)
    steps = {
        "observation/state": np.cumsum(random.normal(0, 0.05, (length, 8)), axis=0),
        "action": action,
        "language_instruction": [TASKS[seed % len(TASKS)] if task is None else task] * length,
    }
    for camera in CAMERAS:
        frames = random.integers(0, 256, (length, 4, 4, 3), np.uint8)
        frames[..., 2] = (np.arange(length) * 8 % 256)[:, None, None]
        steps[camera] = frames.repeat(side // 4, axis=1).repeat(side // 4, axis=2)
    return steps


def episodes(count=6, **options):
    return [episode(seed, **options) for seed in range(count)]


def step_shown(frame):
    return round(frame[..., 2].mean() / 8)


def rlds(root, data=None, name="libero_spatial_no_noops", shards=2):
    data = data or episodes()
    write_rlds(root / name / "1.0.0", name.removesuffix("_no_noops"), data, min(shards, len(data)))
    return root


@contextmanager
def _keeping_priority():
    """Run by root on Linux, SVT-AV1 makes its caller real-time, which starves all the others."""
    with ExitStack() as afterwards:
        if sys.platform == "linux":
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            afterwards.callback(os.sched_setscheduler, 0, *before)
        yield


def video(path, frames, fps=10, codec="libx264", keyframes=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    with _keeping_priority(), av.open(f"file:{path}", "w", format="mp4") as container:
        options = {"g": str(keyframes), "crf": "10", "sc_threshold": "0"}
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def png(pixels, mode=None):
    buffer, image = io.BytesIO(), Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(buffer, "PNG")
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pa.Table):
        pq.write_table(content, path)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        lines = content if path.suffix == ".jsonl" else [content]
        path.write_text(
            "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), "utf-8"
        )


def lerobot(root, data=None, version="v2.1", image_mode=None, columns=None):
    """`image_mode` puts the pictures in the tables; `columns` names slices of the state."""
    data = data or episodes()
    tasks = sorted({task for steps in data for task in steps["language_instruction"]})
    cameras = {f"observation.images.{camera.split('/')[1]}": camera for camera in CAMERAS}
    columns = columns or {"observation.state": slice(None)}
    features = {
        key: {"dtype": "image" if image_mode else "video", "shape": [32, 32, 3]} for key in cameras
    }
    tables, listed, start = [], [], 0
    for number, steps in enumerate(data):
        length = len(steps["action"])
        signals = {key: steps["observation/state"][:, part] for key, part in columns.items()}
        signals["action"] = steps["action"]
        features |= {k: {"dtype": "float32", "shape": [v.shape[1]]} for k, v in signals.items()}
        table = {key: list(values.astype(np.float32)) for key, values in signals.items()} | {
            "timestamp": np.arange(length, dtype=np.float32) / 10,
            "frame_index": np.arange(length),
            "episode_index": [number] * length,
            "task_index": [tasks.index(task) for task in steps["language_instruction"]],
        }
        for key, camera in cameras.items() if image_mode else ():
            table[key] = [
                {"bytes": png(frame, image_mode), "path": "x.png"} for frame in steps[camera]
            ]
        tables.append(pa.table(table))
        own = sorted(set(steps["language_instruction"]))
        listed.append({"episode_index": number, "length": length, "tasks": own})
        if version == "v3.0":
            for prefix in ("data", *(f"videos/{key}" for key in cameras)):
                listed[-1] |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0}
            listed[-1] |= {f"videos/{key}/from_timestamp": start / 10 for key in cameras}
        start += length
    write(root / "meta/info.json", {"codebase_version": version, "fps": 10, "features": features})
    task_rows = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
    if version == "v3.0":
        write(root / "meta/tasks.parquet", pa.Table.from_pylist(task_rows))
        write(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed))
        write(root / "data/chunk-000/file-000.parquet", pa.concat_tables(tables))
        for key, camera in () if image_mode else cameras.items():
            frames = np.concatenate([steps[camera] for steps in data])
            video(root / f"videos/{key}/chunk-000/file-000.mp4", frames)
        return root
    write(root / "meta/tasks.jsonl", task_rows)
    write(root / "meta/episodes.jsonl", listed)
    for number, (steps, table) in enumerate(zip(data, tables, strict=True)):
        write(root / f"data/chunk-000/episode_{number:06d}.parquet", table)
        for key, camera in () if image_mode else cameras.items():
            video(root / f"videos/chunk-000/{key}/episode_{number:06d}.mp4", steps[camera])
    return root


def irasim(root, data=None, split="train"):
    for number, steps in enumerate(data or episodes()):
        name = f"videos/{split}/{number}/rgb.mp4"
        video(root / name, steps[CAMERAS[0]])
        is_open = steps["action"][:, 6:] < 0
        annotation = {
            "texts": steps["language_instruction"][:1],
            "videos": [{"video_path": name}],
            "state": np.hstack([steps["observation/state"][:, :6], is_open]).tolist(),
            "action": np.hstack([steps["action"][1:, :6], is_open[1:]]).tolist(),
            "continuous_gripper_state": (1.0 - is_open[:, 0]).tolist(),
        }
        write(root / f"annotation/{split}/{number}.json", annotation)
    return root


def raw_libero(root, data=None):
    """Upside down, as LIBERO stores it."""
    root.mkdir(parents=True, exist_ok=True)
    for number, steps in enumerate(data or episodes()):
        task = steps["language_instruction"][0].replace(" ", "_")
        with h5py.File(root / f"KITCHEN_SCENE1_{task}_demo.hdf5", "a") as file:
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = steps["action"]
            demo["obs/ee_states"] = steps["observation/state"][:, :6]
            demo["obs/gripper_states"] = steps["observation/state"][:, 6:]
            for key, camera in zip(("agentview_rgb", "eye_in_hand_rgb"), CAMERAS, strict=True):
                demo[f"obs/{key}"] = steps[camera][:, ::-1, ::-1]
    return root


def rlbench(root, data=None):
    names = ("rlbench", "rlbench.demo", "rlbench.backend", "rlbench.backend.observation")
    modules = {name: types.ModuleType(name) for name in names}

    def instance(module, name, **fields):
        if not hasattr(modules[module], name):
            setattr(modules[module], name, type(name, (), {"__module__": module}))
        made = getattr(modules[module], name)()
        vars(made).update(fields)
        return made

    misc = {
        "intrinsics": np.array([[-40.0, 0, 16], [0, -40, 16], [0, 0, 1]]),
        "extrinsics": np.eye(4),
    }
    misc = {
        f"front_camera_{key}": value for key, value in (misc | {"near": 0.1, "far": 4.0}).items()
    }
    for number, steps in enumerate(data or episodes()):
        folder = root / f"task/all_variations/episodes/episode{number}"
        observations = [
            instance(
                names[3],
                "Observation",
                gripper_pose=state[:7],
                gripper_open=float(action[6] < 0),
                gripper_joint_positions=np.abs(state[6:]),
                joint_velocities=action * 0 + 0.5,
                misc=misc,
            )
            for state, action in zip(steps["observation/state"], steps["action"], strict=True)
        ]
        with mock.patch.dict(sys.modules, modules):
            demo = instance("rlbench.demo", "Demo", _observations=observations)
            write(folder / "low_dim_obs.pkl", pickle.dumps(demo, 3 + number % 3))
        write(
            folder / "variation_descriptions.pkl", pickle.dumps(steps["language_instruction"][:1])
        )
        for step in range(len(observations)):
            for kind, camera in zip(("front_rgb", "front_depth"), CAMERAS, strict=True):
                write(folder / kind / f"{step}.png", png(steps[camera][step]))
    return root


WRITERS = {
    "rlds": rlds,
    "lerobot": lerobot,
    "irasim": irasim,
    "hdf5": raw_libero,
    "rlbench": rlbench,
}


def change_table(path, **columns):
    """Replace columns of a parquet file; None drops one."""
    values = pq.read_table(path).to_pydict() | columns
    pq.write_table(pa.table({key: v for key, v in values.items() if v is not None}), path)


def frames_shown(dataset, episode, camera="image"):
    steps = range(dataset.episodes[episode].length)
    return [step_shown(frame) for frame in dataset.images(episode, steps, camera)]
