"""How a command ends when it cannot go on: a message and a status, never a traceback."""

from __future__ import annotations

import difflib
import io
import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

from common.cli import log


class Halt(Exception):
    """Ends the command with its message and `status`."""

    status = 1


class UserError(Halt):
    """A flag, file or variable is wrong. The message says which, why, and what to do."""

    status = 2


class Diverged(Halt):
    """Too many steps in a row had a loss or gradient norm that was not finite."""

    status = 3


class Stopped(Halt):
    """A signal ended the run after a save. The status is EX_TEMPFAIL, so that `train && export` does not go on."""

    status = 75


class DryRunDone(SystemExit):
    """A dry run has checked everything, and stops before training. It is raised with the status 0.

    It is a `SystemExit`, so that a program which does not catch it ends quietly and successfully.
    """


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or lists a short choice; it starts with a space."""
    choices = sorted(map(str, known))
    closest = difflib.get_close_matches(str(word), choices, n=1)
    if closest:
        return f" Did you mean {closest[0]}?"
    return f" Use one of {', '.join(choices)}." if 0 < len(choices) <= 20 else ""


def run_command(main: Callable[[], object]) -> NoReturn:
    """Runs a module's `main` and exits; an integer result is the status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # else one odd file name in a warning could end a run
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        result = main()
    except Halt as halt:
        log.say(str(halt) if isinstance(halt, Stopped) else f"error: {halt}", sys.stderr)
        sys.exit(halt.status)
    except BrokenPipeError:  # as in `| head`
        log.silence(sys.stdout)
        sys.exit(141)
    except OSError as error:
        if error.filename:
            log.say(f"error: {error.filename}: {error.strerror}", sys.stderr)
            sys.exit(UserError.status)
        log.say(f"error: {error}", sys.stderr)
        sys.exit(Halt.status)
    except KeyboardInterrupt:
        log.say("Interrupted.", sys.stderr)
        sys.exit(130)
    sys.exit(result if isinstance(result, int) else 0)
