"""The arguments in which a command differs from the baseline's."""

import re
from collections.abc import Sequence

from bisect_repro.baselines.edits.edit import Edit

_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"(?P<name>[-+]*[A-Za-z][\w.-]*)=(?P<value>.*)")
_GIVEN = "given"  # the value of an option that takes none


def command_edits(old_command: Sequence[str], new_command: Sequence[str]) -> list[Edit]:
    old, new = _arguments(old_command), _arguments(new_command)
    names = [name for name in new | old if old.get(name) != new.get(name)]
    return [Edit(None, old.get(name, ""), new.get(name, ""), name) for name in names]


def _arguments(command: Sequence[str]) -> dict[str, str]:
    """The words after each option. Those before the first, less the program and its script, have no name."""
    values: dict[str, list[str]] = {"": []}
    option = ""
    for word in command[1:]:
        if setting := _SETTING.fullmatch(word):
            values[setting["name"]] = [setting["value"]]
            option = ""
        elif _OPTION.fullmatch(word):
            option = word
            values.setdefault(option, [])
        elif word.endswith(".py"):  # a renamed script is no edit
            option = ""
        else:
            values[option].append(word)
    return {name: " ".join(words) or _GIVEN for name, words in values.items() if name or words}
