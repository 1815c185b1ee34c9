"""Rotations in float64. Angles are roll, pitch and yaw with R = Rz(yaw) · Ry(pitch) · Rx(roll)."""

import numpy as np

from calib.contracts.conventions import Rotation
from calib.files.arrays import Array

_GIMBAL_LOCK = 1e-6


def to_matrix(values: Array, kind: Rotation) -> Array:
    values = np.asarray(values, np.float64)
    if kind == "euler":
        about_x, about_y, about_z = (_exponential(axis) for axis in np.diag(values))
        return np.asarray(about_z @ about_y @ about_x)
    if kind == "quaternion":
        sine = np.linalg.norm(values[:3])
        values = values[:3] * (2 * np.arctan2(sine, values[3]) / sine if sine else 0)
    return _exponential(values)


def to_angles(m: Array) -> Array:
    """Roll, pitch and yaw, each in (-π, π]. At gimbal lock the yaw is 0."""
    cosine = np.hypot(m[0, 0], m[1, 0])
    if cosine >= _GIMBAL_LOCK:
        roll, yaw = np.arctan2(m[2, 1], m[2, 2]), np.arctan2(m[1, 0], m[0, 0])
    else:
        roll, yaw = np.arctan2(-m[1, 2], m[1, 1]), 0.0
    angles = np.array([roll, np.arctan2(-m[2, 0], cosine), yaw])
    return np.where(angles <= -np.pi, np.pi, angles)


def canonical_quaternion(xyzw: Array) -> Array:
    """The same rotation as a quaternion of length 1 whose w is not negative."""
    unit = xyzw / np.linalg.norm(xyzw)
    return np.asarray(-unit if unit[3] < 0 else unit)


def _exponential(vector: Array) -> Array:
    """The rotation about a vector by its length (Rodrigues' formula)."""
    angle = np.linalg.norm(vector)
    cross = np.cross(np.eye(3), vector / angle if angle else vector)
    return np.asarray(np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross)


def pose_in_frame(poses: Array, frame: Array) -> Array:
    """Poses as seen from another. Each is x, y, z and the first two rows of its rotation."""
    back = _from_rows(frame).swapaxes(-1, -2)
    return _pose(back @ (poses[..., :3] - frame[..., :3])[..., None], back @ _from_rows(poses))


def pose_from_frame(poses: Array, frame: Array) -> Array:
    """The inverse of `pose_in_frame`."""
    turn = _from_rows(frame)
    return _pose(turn @ poses[..., :3, None] + frame[..., :3, None], turn @ _from_rows(poses))


@np.errstate(invalid="ignore")  # Rows of zeros give NaN, which the callers refuse.
def _from_rows(pose: Array) -> Array:
    """The rotation, made orthonormal by Gram and Schmidt's method."""
    first, second = pose[..., 3:6].astype(np.float64), pose[..., 6:9].astype(np.float64)
    first /= np.linalg.norm(first, axis=-1, keepdims=True)
    second -= (first * second).sum(axis=-1, keepdims=True) * first
    second /= np.linalg.norm(second, axis=-1, keepdims=True)
    return np.stack([first, second, np.cross(first, second)], axis=-2)


def _pose(position: Array, rotation: Array) -> Array:
    return np.concatenate([position[..., 0], rotation[..., 0, :], rotation[..., 1, :]], axis=-1)
