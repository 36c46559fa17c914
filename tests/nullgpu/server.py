"""Runs commands on the null GPU for the tests: a JSON request a line on stdin, and a JSON answer a line on stdout.

Each command is a fork of one process, which saves importing torch's CUDA build again.
"""

import dataclasses
import json
import runpy
import sys

import nullgpu

from tests import support


def serve():
    for line in sys.stdin:
        request = json.loads(line)
        ranks = support.Ranks(__spec__.name, request["command"], request["envs"], request["cwd"])
        print(json.dumps(dataclasses.asdict(ranks.wait(request["seconds"]))), flush=True)


def run_forked():
    """A fork ends without Python's exit handlers, so this writes the last line itself."""
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    finally:
        nullgpu.report_exit()


if __name__ == "__main__":
    run_forked() if sys.argv[1:] else serve()
