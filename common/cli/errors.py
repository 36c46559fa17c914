"""How a command ends when it cannot go on: a message and a status, never a traceback."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

from common.cli import log
from common.cli.typos import intended

NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|killed by signal: Killed")


class Halt(Exception):
    """Ends the command with its message and `status`."""

    status = 1


class UserError(Halt):
    """A flag, file or variable is wrong. The message says which, why, and what to do."""

    status = 2


class Diverged(Halt):
    """The weights were not finite, or the loss or gradient norm was not for too many steps in a row."""

    status = 3


class Stopped(Halt):
    """A signal ended the run after a save. The status is EX_TEMPFAIL, so that `train && export` does not go on."""

    status = 75


class DryRunDone(SystemExit):
    """A dry run has checked everything, and stops before training. It is raised with the status 0.

    It is a `SystemExit`, so that a program which does not catch it ends quietly and successfully.
    """


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known word that was mistyped, or lists a short choice; it starts with a space."""
    choices = sorted(map(str, known))
    closest = intended(str(word), choices)
    if closest:
        return f" Did you mean {closest}?"
    return f" Use one of {', '.join(choices)}." if 0 < len(choices) <= 20 else ""


def lacks_host_memory(error: BaseException) -> bool:
    """Whether an allocation in host memory failed. torch reports that as a plain RuntimeError."""
    return isinstance(error, MemoryError) or bool(NO_HOST_MEMORY.search(str(error)))


def run_command(main: Callable[[], object]) -> NoReturn:
    """Runs a module's `main` and exits; an integer result is the status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # else one odd file name in a warning could end a run
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        result = main()
    except Halt as halt:
        log.note(str(halt) if isinstance(halt, Stopped) else f"error: {halt}")
        sys.exit(halt.status)
    except BrokenPipeError:  # as in `| head`
        log.silence(sys.stdout)
        sys.exit(141)
    except OSError as error:
        if error.filename:
            log.note(f"error: {error.filename}: {error.strerror}")
            sys.exit(UserError.status)
        log.note(f"error: {error}")
        sys.exit(Halt.status)
    except (MemoryError, RuntimeError) as error:
        if not lacks_host_memory(error):
            raise
        log.note("error: this machine ran out of memory. Use smaller sizes or fewer workers, or allow more memory.")
        sys.exit(Halt.status)
    except KeyboardInterrupt:
        log.say("Interrupted.", sys.stderr)
        sys.exit(130)
    sys.exit(result if isinstance(result, int) else 0)
