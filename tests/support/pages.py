"""The code of the manual's pages, as a reader would type it."""

import re
import shlex
from string import Template

from tests.support.running import ROOT


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"))


def commands(page):
    """The words of each shell command, with the variables that the page sets filled in."""
    variables, found = {}, []
    for line in re.split(r"\n|&&", "".join(blocks(page, "sh")).replace("\\\n", "")):
        if assignment := re.fullmatch(r"([A-Z]+)=(\S+)", line):
            variables[assignment[1]] = assignment[2]
        elif words := shlex.split(Template(line).substitute(variables), comments=True):
            found.append(words)
    return found


def arguments_of(program, page):
    return [words[1:] for words in commands(page) if words[0] == program]
