"""How a command ends when it cannot go on: a message and a status, never a traceback."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from common.cli import log

NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|killed by signal: Killed")
ENDINGS = ("s", "es", "ed", "ing")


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


def module_command(module: str) -> list[str]:
    """`python -m module`, except that it imports as this process does, and not first from the working folder."""
    path = [str(entry) for entry in sys.path]
    run = "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; import runpy; {run}", module]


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


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _is_slip(typed: str, known: str) -> bool:
    """Whether two words differ by an ending, or by one letter that is added, dropped, changed or swapped."""
    if re.findall(r"\d+", typed) != re.findall(r"\d+", known):  # fp16 is not fp8
        return False
    short, long = sorted((typed, known), key=len)
    if len(long) < 3:  # top_k is not top_p
        return False
    if any(short + ending == long for ending in ENDINGS):
        return True
    if len(short) < len(long):
        return any(long[:index] + long[index + 1 :] == short for index in range(len(long)))
    changed = [index for index in range(len(long)) if short[index] != long[index]]
    if len(changed) == 1:
        return len(long) > 3  # cpu is not gpu
    return len(changed) == 2 and changed[1] == changed[0] + 1 and sorted(short) == sorted(long)


def _has_slips(typed: list[str], known: list[str]) -> bool:
    return len(typed) == len(known) and all(a == b or _is_slip(a, b) for a, b in zip(typed, known))


def intended(name: str, known: Sequence[str]) -> str | None:
    """The known name that differs only in case and punctuation, else by slips, else by further words at its end.

    If several different names fit equally, none is chosen.
    """
    typed = _words(name)
    candidates = {choice: _words(choice) for choice in known}
    respelt = [choice for choice, words in candidates.items() if "".join(words) == "".join(typed)]
    mistyped = [choice for choice, words in candidates.items() if _has_slips(typed, words)]
    cut_short = [choice for choice, words in candidates.items() if len(typed) > 1 and words[: len(typed)] == typed]
    matches = respelt or mistyped or cut_short
    meanings = {"".join(candidates[choice]) for choice in matches}
    return matches[0] if len(meanings) == 1 else None
