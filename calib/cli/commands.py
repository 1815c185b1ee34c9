"""The commands that take a set or a compact policy: their arguments, and what each prints."""

import argparse
from collections.abc import Callable, Sequence

import numpy as np

from calib.base.errors import CalibError, DamagedDataError
from calib.base.options import check_name
from calib.base.paths import user_path
from calib.base.terminal import format_size, printable
from calib.sets.calibration_set import CalibrationSet
from calib.tracking.artifacts import (
    find_index,
    is_policy,
    load_set,
    local_path,
    pull,
    push,
    read_stored,
    require_whole,
)
from calib.tracking.runs import TrackingOptions

_SET = "a set's folder, any of its files, or wandb://ENTITY/PROJECT/NAME:ALIAS"
_SET_OR_POLICY = f"{_SET}; or a compact or ONNX policy"
_OVERWRITE = "replace a different result of the same name"
_OUT = "the folder to write to"


def run_command(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("calib", usage="calib COMMAND … (see calib --help)")
    commands = parser.add_subparsers(required=True, prog="calib")

    def command(name: str, action: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        added = commands.add_parser(name, description=action.__doc__)
        added.set_defaults(action=action)
        return added

    def rewriting(added: argparse.ArgumentParser, default_format: str = "") -> None:
        added.add_argument("--overwrite", action="store_true", help=_OVERWRITE)
        formats = f"bin, safetensors or another format of calib list{default_format}"
        added.add_argument("--format", metavar="NAME", required=not default_format, help=formats)
        added.add_argument(
            "--attention",
            choices=["causal", "bidirectional"],
            help="the attention of a .bin from ActQuant's script, which records none",
        )

    command("verify", _verify).add_argument("set", metavar="SET", help=_SET_OR_POLICY)
    inspect = command("inspect", _inspect)
    others = "a dataset, a checkpoint, a quantized policy, a sweep's folder or a folder of sets"
    inspect.add_argument("locations", metavar="SET", nargs="+", help=f"{_SET}; or {others}")
    inspect.add_argument("--html", type=user_path, metavar="FILE", help="write a comparison's page")
    inspect.add_argument("--json", action="store_true", help="print all of it, as JSON")
    inspect.add_argument("--split", help="a dataset's split (default: train, or the only one)")
    convert = command("convert", _convert)
    convert.add_argument("set", metavar="SET", help=_SET)
    convert.add_argument("output", metavar="OUT_DIR", type=user_path, help=_OUT)
    rewriting(convert)
    merge = command("merge", _merge)
    merge.add_argument("sets", metavar="SET", nargs="+", help=_SET)
    merge.add_argument("--output", metavar="OUT_DIR", type=user_path, required=True, help=_OUT)
    merge.add_argument("--name", default="merged", help="the files' stem (default: merged)")
    rewriting(merge, " (default: the first set's)")
    push = command("push", _push)
    push.add_argument("set", metavar="SET", help=_SET_OR_POLICY)
    push.add_argument("--entity", help="the W&B team or user (default: your own)")
    push.add_argument("--project", help="the W&B project (default: $WANDB_PROJECT, or calib)")
    pull = command("pull", _pull)
    pull.add_argument(
        "address", metavar="ENTITY/PROJECT/NAME:ALIAS", help="ALIAS is latest if left out"
    )
    pull.add_argument("output", metavar="OUT_DIR", type=user_path, help=_OUT)
    pull.add_argument("--overwrite", action="store_true", help=_OVERWRITE)
    parsed = parser.parse_args(arguments)
    parsed.action(parsed)


def _inspect(arguments: argparse.Namespace) -> None:
    """Summarise a set, a dataset or a checkpoint. Compare several sets, or those of a sweep."""
    from calib.cli.inspection import inspect_or_compare

    inspect_or_compare(arguments.locations, arguments.split, arguments.json, arguments.html)


def _verify(arguments: argparse.Namespace) -> None:
    """Check the files of a set or a quantized policy. The exit status is 1 if one is damaged."""
    path = local_path(arguments.set)
    if index := find_index(path):
        require_whole(index)
        if not is_policy(index):
            load_set(path)
        stored = read_stored(index)
        print(printable(f"OK: the {len(stored.files)} files of {stored.name} are intact."))
        return
    samples = load_set(path)
    for frame in range(len(samples)):
        if not np.isfinite(samples.stored(frame)["inputs_embeds"]).all():
            raise DamagedDataError(f"Frame {frame} of {path} is not finite. Make the set again.")
    print(f"OK: {samples.name} is whole and finite. It has no checksums to compare with.")


def _convert(arguments: argparse.Namespace) -> None:
    """Write a set again in another format."""
    from calib.sets.rewrite import convert

    source = load_set(arguments.set, arguments.attention)
    _announce(convert(source, arguments.output, arguments.format, arguments.overwrite))


def _merge(arguments: argparse.Namespace) -> None:
    """Join sets of one checkpoint and layout, in the order given."""
    from calib.job.merge import merge

    try:
        name = check_name(arguments.name)
    except ValueError as error:
        raise CalibError(f"--name is not valid: {error}.") from None
    sources = [load_set(location, arguments.attention) for location in arguments.sets]
    _announce(merge(sources, arguments.output, name, arguments.format, arguments.overwrite))


def _push(arguments: argparse.Namespace) -> None:
    """Upload a set or a quantized policy to W&B."""
    options = TrackingOptions(entity=arguments.entity, project=arguments.project)
    print(f"Uploaded wandb://{push(local_path(arguments.set), options)}")


def _pull(arguments: argparse.Namespace) -> None:
    """Download a set or a quantized policy from W&B, and verify it."""
    if is_policy(index := pull(arguments.address, arguments.output, arguments.overwrite)):
        policy = read_stored(index)
        print(printable(f"{policy.name}: {format_size(policy.size)} in {index.parent}"))
    else:
        _announce(load_set(index))


def _announce(samples: CalibrationSet) -> None:
    print(f"{samples.name}: {len(samples)} frames in {samples.path}")
