"""The commands that take a set or a compact policy: their arguments, and what each prints."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from calib.base import registry
from calib.base.errors import CalibError, DamagedDataError
from calib.base.paths import user_path
from calib.base.terminal import format_size, print_table, printable

if TYPE_CHECKING:
    from calib.contracts.sample import Attention
    from calib.sets.calibration_set import CalibrationSet

_SET = "a set's folder, any of its files, or wandb://ENTITY/PROJECT/NAME:ALIAS"
_OUT = "the folder to write to"


def run_command(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("calib", usage="calib COMMAND … (see calib --help)")
    commands = parser.add_subparsers(required=True, prog="calib")

    def command(name: str, action: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        added = commands.add_parser(name, description=action.__doc__)
        added.set_defaults(action=action)
        if name in ("verify", "convert", "push"):
            other = "" if name == "convert" else "; or a compact policy"
            added.add_argument("set", metavar="SET", help=_SET + other)
        if name in ("convert", "merge", "pull"):
            added.add_argument("--overwrite", action="store_true", help="replace different files")
        if name in ("convert", "merge"):
            usual = " (default: the first set's)" if name == "merge" else ""
            added.add_argument(
                "--format", metavar="NAME", required=not usual, help=f"see calib list{usual}"
            )
            added.add_argument(
                "--attention",
                choices=["causal", "bidirectional"],
                help="the pattern of a .bin from the original script, which records none",
            )
        return added

    command("list", _list).add_argument(
        "--config-dir", metavar="DIR", type=user_path, help="a folder with options of your own"
    )
    command("verify", _verify)
    inspect = command("inspect", _inspect)
    others = "a dataset, a checkpoint, a compact policy, a sweep's folder or a folder of sets"
    inspect.add_argument("locations", metavar="SET", nargs="+", help=f"{_SET}; or {others}")
    inspect.add_argument("--html", type=user_path, metavar="FILE", help="write a comparison's page")
    inspect.add_argument("--json", action="store_true", help="print all of it, as JSON")
    inspect.add_argument("--split", help="of a dataset (default: train, or the only one)")
    command("convert", _convert).add_argument(
        "output", metavar="OUT_DIR", type=user_path, help=_OUT
    )
    merge = command("merge", _merge)
    merge.add_argument("sets", metavar="SET", nargs="+", help=_SET)
    merge.add_argument("--output", metavar="OUT_DIR", type=user_path, required=True, help=_OUT)
    merge.add_argument("--name", default="merged", help="the files' stem (default: merged)")
    push = command("push", _push)
    push.add_argument("--entity", help="the W&B team or user (default: your own)")
    push.add_argument("--project", help="the W&B project (default: $WANDB_PROJECT, or calib)")
    pull = command("pull", _pull)
    pull.add_argument(
        "address", metavar="ENTITY/PROJECT/NAME:ALIAS", help="ALIAS is latest if left out"
    )
    pull.add_argument("output", metavar="OUT_DIR", type=user_path, help=_OUT)
    parsed = parser.parse_args(arguments)
    parsed.action(parsed)


def _load(location: str | Path, attention: "Attention | None" = None) -> "CalibrationSet":
    from calib.tracking.artifacts import load_set

    return load_set(location, attention)


def _list(arguments: argparse.Namespace) -> None:
    """List the options of each group, and the plugins behind them."""
    from calib.cli.composition import GROUPS, check_config_dir, options_of

    if own := arguments.config_dir:
        check_config_dir(own)
    rows = []
    for group in GROUPS:
        rows += [(f"{group}={name}", about) for name, about in options_of(group, own).items()]
        rows.append(("", ""))
    groups: tuple[registry.Group, ...] = (*registry.ALL_GROUPS, "target")
    rows += [(f"{g} plugins", ", ".join(registry.names(g))) for g in groups]
    print_table(None, rows)


def _inspect(arguments: argparse.Namespace) -> None:
    """Summarise a set, a dataset or a checkpoint. Compare several sets, or those of a sweep."""
    from calib.cli.comparison import print_comparison, rows_to_compare
    from calib.cli.inspection import inspect

    if rows := rows_to_compare(arguments.locations):
        print_comparison(rows, arguments.json, arguments.html)
    elif arguments.html:
        raise CalibError("--html writes a comparison. Give several sets, or a sweep's folder.")
    else:
        inspect(arguments.locations[0], arguments.split, arguments.json)


def _verify(arguments: argparse.Namespace) -> None:
    """Check a set's or a compact policy's files. The exit status is 1 if one is damaged."""
    from calib.tracking.artifacts import local_path
    from calib.tracking.stored import find_index, is_policy, read_stored, require_whole

    path = local_path(arguments.set)
    if index := find_index(path):
        require_whole(index)
        if not is_policy(index):
            _load(path)
        stored = read_stored(index)
        print(printable(f"OK: the {len(stored.files)} files of {stored.name} are intact."))
        return
    import numpy as np

    samples = _load(path)
    for frame in range(len(samples)):
        if not np.isfinite(samples.stored(frame)["inputs_embeds"]).all():
            raise DamagedDataError(f"Frame {frame} of {path} is not finite. Make the set again.")
    print(f"OK: {samples.name} is whole and finite. It has no checksums to compare with.")


def _convert(arguments: argparse.Namespace) -> None:
    """Write a set again in another format."""
    from calib.sets.rewrite import convert

    source = _load(arguments.set, arguments.attention)
    _announce(convert(source, arguments.output, arguments.format, arguments.overwrite))


def _merge(arguments: argparse.Namespace) -> None:
    """Join sets of one checkpoint and layout, in the order given."""
    from calib.base.options import check_name
    from calib.job.merge import merge

    try:
        name = check_name(arguments.name)
    except ValueError as error:
        raise CalibError(f"--name is not valid: {error}.") from None
    sources = [_load(location, arguments.attention) for location in arguments.sets]
    _announce(merge(sources, arguments.output, name, arguments.format, arguments.overwrite))


def _push(arguments: argparse.Namespace) -> None:
    """Upload a set or a compact policy to W&B."""
    from calib.tracking.artifacts import local_path, push
    from calib.tracking.options import TrackingOptions
    from calib.tracking.stored import require_index

    options = TrackingOptions(entity=arguments.entity, project=arguments.project)
    print(f"Uploaded wandb://{push(require_index(local_path(arguments.set)), options)}")


def _pull(arguments: argparse.Namespace) -> None:
    """Download a set or a compact policy from W&B, and verify it."""
    from calib.tracking.artifacts import pull
    from calib.tracking.stored import is_policy, read_stored

    if is_policy(index := pull(arguments.address, arguments.output, arguments.overwrite)):
        policy = read_stored(index)
        print(printable(f"{policy.name}: {format_size(policy.size)} in {index.parent}"))
    else:
        _announce(_load(index))


def _announce(samples: "CalibrationSet") -> None:
    print(f"{samples.name}: {len(samples)} frames in {samples.path}")
