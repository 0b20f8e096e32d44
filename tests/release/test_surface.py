"""Every public name, argument and flag of release 4b1ec55 is still there, and has a program."""

import json
import pkgutil
import re
from pathlib import Path

import pytest
from release import surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())
# These are written otherwise today, and mean the same.
RESTATED = {
    "layout='deepep'": "layout=None",  # It is the class's own layout.
    # DeepEP's own arguments were taken without being named.
    "*events, **more_events": "previous_event=None, async_finish=False, "
    "allocate_on_comm_stream=False",
}


def parse(parameters):
    """Returns the positional parameters, the keyword ones, and which of * and ** take more."""
    positional, keywords, more = [], set(), set()
    for parameter in filter(None, parameters.split(", ")):
        if stars := re.match(r"\*+(?=\w)", parameter):
            more.add(stars[0])
        if parameter.startswith("*"):
            keywords.add("*")
        else:
            (keywords.add if keywords else positional.append)(parameter)
    return positional, keywords - {"*"}, more


@pytest.mark.parametrize(("name", "parameters"), RELEASED["python"].items())
def test_every_call_still_binds_with_the_same_defaults(name, parameters):
    found = pkgutil.resolve_name(name)
    if parameters is None:
        return
    for old, new in RESTATED.items():
        parameters = parameters.replace(old, new)
    positional, keywords, more = parse(parameters)
    new_positional, new_keywords, new_more = parse(surface.parameters(found))
    for old, new in zip(positional, new_positional[: len(positional)], strict=True):
        assert new == old or new.startswith(f"{old}=")
    added = {*new_positional[len(positional) :], *new_keywords}
    assert keywords <= added and more <= new_more
    assert all("=" in parameter for parameter in added - keywords)


def test_every_flag_is_still_there():
    commands = dict(surface.commands())
    for name, flags in RELEASED["commands"].items():
        assert {flag for flag in flags if flag.startswith("-")} <= set(commands[name])


def test_each_has_a_program():
    words = set(re.findall(r"[\w-]+", "".join(p.read_text() for p in HERE.glob("test_*s.py"))))
    wanted = {name.rpartition(".")[2] for name in RELEASED["python"]} - {"__init__", "__getitem__"}
    wanted |= {name.split(".")[-2] for name in RELEASED["python"]}
    for name, flags in RELEASED["commands"].items():
        wanted |= {name, *(flag for flag in flags if flag.startswith("-"))}
    assert not wanted - words
