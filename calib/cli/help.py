"""`calib list`, and `--help`: every key with its value and the comment in its YAML file."""

import argparse
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

import yaml
from omegaconf import DictConfig

from calib.base import registry
from calib.base.paths import user_path
from calib.base.terminal import print_table
from calib.cli.composition import GROUPS, check_config_dir, compose, files_used, options_of, plain

Meanings = Callable[[Mapping[str, Any], Sequence[str]], Mapping[str, tuple[Any, str]]]
"""Takes a configuration and its overrides, and gives the true value and a comment for each key of
a group that the command uses in its own way."""

_COLUMN = 30
_NARROWEST_COMMENT = 30
_OF_EVERY_FAMILY = (
    *("plugin", "checkpoint", "revision", "num_steps", "absent_cameras"),
    *("adapter_base", "lora_alpha", "ignore"),
)


def list_options(arguments: Sequence[str]) -> None:
    """List the options of each group, and the plugins behind them."""
    parser = argparse.ArgumentParser("calib list", description=list_options.__doc__)
    parser.add_argument("--config-dir", metavar="DIR", type=user_path, help="your own options")
    if own := parser.parse_args(arguments).config_dir:
        check_config_dir(own)
    rows = []
    for group in GROUPS:
        rows += [(f"{group}={name}", about) for name, about in options_of(group, own).items()]
        rows.append(("", ""))
    groups: tuple[registry.Group, ...] = (*registry.ALL_GROUPS, "target")
    rows += [(f"{group} plugins", ", ".join(registry.names(group))) for group in groups]
    print_table(None, rows)


def help_text(
    config_name: str,
    overrides: Sequence[str],
    folder: Path | None,
    meanings: Meanings | None = None,
) -> str:
    """Hydra's own help shows no comments, and takes half a second longer."""
    config = compose(config_name, overrides, folder)
    groups = [group for group in GROUPS if group in config.hydra.runtime.choices]
    lines = [f"{group}: {', '.join(options_of(group, folder, groups))}\n" for group in groups]
    comments = dict(_options_chosen(config, folder))
    for package, text in files_used(config_name, overrides, folder):
        comments |= {f"{package}.{key}".lstrip("."): said for key, said in _comments(text)}
    values = plain(config, complete=False)
    for key, (value, said) in meanings(values, overrides).items() if meanings else ():
        group, _, name = key.partition(".")
        values[group][name], comments[key] = value, said
    if config.hydra.runtime.choices.get("model") == "auto":
        stated = values["model"].items()
        values["model"] = {k: v for k, v in stated if k in _OF_EVERY_FAMILY or v is not None}
        comments["model"] += " Add model=FAMILY to see its own keys, which work here too."
    keys = "\n".join(_lines(values, comments))
    return Template(config.hydra.help.template).substitute(GROUPS="".join(lines), CONFIG=keys)


def _options_chosen(config: DictConfig, folder: Path | None) -> Iterator[tuple[str, str]]:
    for group, option in config.hydra.runtime.choices.items():
        if group in GROUPS:
            about = options_of(group, folder).get(option, "")
            unchosen = f"null is none. Add {group}=OPTION to see its keys."
            yield group, f"{group}={option}: {about}" if option else unchosen
            yield f"{group}.plugin", "the code behind this option"


def _comments(text: str) -> Iterator[tuple[str, str]]:
    """Each key's comment. YAML's scanner drops them, so they are read behind the last token."""
    lines, marks = text.splitlines(), (token.end_mark for token in yaml.scan(text))
    ends = {mark.line: mark.column for mark in marks}

    def within(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            line = key.start_mark.line
            if said := lines[line][ends[line] :].partition("#")[2].strip():
                yield prefix + key.value, said
            yield from within(value, f"{prefix}{key.value}.")

    return within(yaml.compose(text), "")


def _lines(
    config: Mapping[str, Any], comments: Mapping[str, str], group: str = ""
) -> Iterator[str]:
    """The configuration as YAML, with one line for each key of the command and of its groups."""
    for key, value in sorted(config.items(), key=lambda item: _rank(item[0], group)):
        is_group = not group and isinstance(value, dict) and bool(value)
        flow = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**30)
        entry = f"{'  ' if group else ''}{key}:{'' if is_group else ' ' + flow.strip()[1:-1]}"
        said = comments.get(f"{group}.{key}".lstrip("."))
        line = _commented(entry, said) if said else entry
        yield from ("", line, *_lines(value, comments, key)) if is_group else (line,)


def _commented(entry: str, comment: str) -> str:
    """A terminal gets the comment wrapped to its width, and a pipe gets one line for grep."""
    start = f"{entry:{_COLUMN}} # "
    if not sys.stdout.isatty():
        return start + comment
    width = max(shutil.get_terminal_size().columns, _COLUMN + _NARROWEST_COMMENT)
    return textwrap.fill(
        comment,
        width,
        initial_indent=start,
        subsequent_indent=f"{'':{_COLUMN}} # ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _rank(key: str, group: str) -> int:
    """A group opens with its plugin. The groups follow the command's own keys, the model first."""
    if group:
        return key != "plugin"
    last = ("threads", *GROUPS, "wandb")
    return last.index(key) if key in last else -1
