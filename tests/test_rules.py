"""Every command obeys the four rules, future ones too.

Each package has a file tests/PACKAGE/rules.py with `CASES`: for each of its commands, a dict with all of the keys

writes    f(folder) -> Writes, for a command that writes anything at a path that the user names
held_out  f(folder) -> Refused, for one that has training and validation data: a whole file is in both
dropped   f(folder) -> Refused, for one that reads a data set: over half of it is malformed
derived   f(folder) -> Refused, for one that reads something derived: it does not belong to its source

A value may also be a list of such functions, or a sentence that says why the rule does not apply. A function gets an
empty folder, makes the inputs there, and must be quick. `Writes` and `Refused` are in tests/support.py.
"""

import importlib

import pytest

from tests.support import run
from tests.test_project import COMMANDS

RULES = {"writes", "held_out", "dropped", "derived"}
USERS_TEXT = b"a file of the user's\n"


def rules_of(command):
    package, name = command.split(".")
    return importlib.import_module(f"tests.{package}.rules").CASES.get(name, {})


def cases(*rules):
    found = []
    for command in COMMANDS:
        for rule in rules:
            value = rules_of(command).get(rule, "")
            for case in [] if isinstance(value, str) else value if isinstance(value, list) else [value]:
                found.append(pytest.param(command, case, id=f"{command}-{rule}-{case.__name__}"))
    return found


def contents(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def assert_kept(before):
    """Each file is as it was, or has moved whole to a folder `superseded` beside or above it."""
    for path, content in before.items():
        places = [path, *(moved for parent in path.parents[:3] for moved in parent.glob(f"superseded/**/{path.name}"))]
        assert any(place.is_file() and place.read_bytes() == content for place in places), path


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_a_case_or_a_reason_for_each_rule(command):
    rules = rules_of(command)
    assert set(rules) == RULES and all(rules.values())


@pytest.mark.parametrize(("command", "case"), cases("writes"))
def test_nothing_of_the_users_is_replaced(command, case, tmp_path):
    writes = case(tmp_path)
    output = tmp_path / writes.name
    force = ["--overwrite"] if writes.overwrite else []

    def call(path, *flags, status):
        return run(command, *writes.arguments(path), *flags, cwd=tmp_path, status=status)

    # An input is never an output, not even when asked for.
    inputs = contents(tmp_path)
    for path in writes.inputs:
        call(path, *force, status=2)

    # A file of another kind is never replaced. A run's folder moves one aside.
    for path in [output / name for name in writes.files] or [output]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(USERS_TEXT)
        call(output, *force, status=0 if writes.is_run else 2)
        assert_kept({path: USERS_TEXT})
        if not writes.is_run:
            path.unlink()

    # Its own output is replaced only with --overwrite, unless that is a plot or a report.
    call(output, status=0)
    if writes.overwrite:
        before = contents(tmp_path)
        assert "--overwrite" in call(output, status=2).err
        assert contents(tmp_path) == before
    call(output, *force, status=0)
    assert output.exists()
    assert_kept(inputs)


@pytest.mark.parametrize(("command", "case"), cases("held_out", "dropped", "derived"))
def test_data_that_breaks_a_rule_is_refused_with_the_cause(command, case, tmp_path):
    refused = case(tmp_path)
    before = contents(tmp_path)
    assert refused.message in run(command, *refused.arguments, cwd=tmp_path, status=2).err
    assert_kept(before)
    run(command, *refused.corrected, cwd=tmp_path)
