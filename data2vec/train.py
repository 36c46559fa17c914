"""Pretrains or fine-tunes data2vec 2.0 on images, from fairseq's command line and YAML files.

  python -m data2vec.train --config-name base_images_only_task task.data=imagenet
  python -m data2vec.train --config-name mae_imagenet_clean task.data=imagenet model.model_path=FILE

a.b=value and +a.b=value set a key, and ~a.b deletes one. The same command goes on from where it stopped.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from common.cli import report_to
from common.cli.errors import Stopped, UserError, run_command
from common.cli.flags import Parser, build
from common.cli.options import RunOptions
from common.cluster.signals import requeue
from common.dist import Node, is_worker, split_address
from common.workers import start_workers
from data2vec.floor import require_torch
from data2vec.formats.config import HERE, Config, compose, read_recipe
from data2vec.formats.hydra import jobs_of
from data2vec.formats.run_folder import Outputs
from data2vec.settings import GROUPS, Cluster, Optimization

if TYPE_CHECKING:
    from common.train.run import Launch

SIZE_KEY = "distributed_training.distributed_world_size"
Jobs = list[tuple[Config, Outputs]]


def _key_help() -> str:
    lines = [f"presets: {', '.join(sorted(path.stem for path in (HERE / 'presets').glob('*.yaml')))}"]
    for group in dict.fromkeys(group for groups in GROUPS.values() for group in groups):
        lines += ["", f"{(group.__doc__ or '').rstrip('.')}:"]
        for field in dataclasses.fields(group):
            default = "" if field.default is None else f" (default: {field.default})"
            lines.append(f"  {field.metadata['key']}\n      {field.metadata['help']}{default}")
    return "\n".join(lines)


def read_command_line(argv: Sequence[str]) -> tuple[argparse.Namespace, Jobs]:
    parser = Parser("data2vec.train", __doc__)
    parser.usage, parser.epilog = "%(prog)s --config-name NAME [flags] [key=value ...]", _key_help()
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    valued = [
        parser.add_argument("--config-name", "-cn", "--config", metavar="NAME", help="A preset, or a YAML file."),
        parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help="That file's folder."),
    ]
    parser.add_argument("--multirun", "-m", action="store_true", help="key=1,2 runs a job for each value, in turn.")
    parser.add_argument("--cfg", "-c", choices=["job"], help="Print the config, and stop.")
    parser.add_argument(
        "--report_to", "--report-to", nargs="+", choices=report_to.CHOICES, help="Sets common.report_to: the trackers."
    )
    parser.add_options(RunOptions)
    takes_path = {name for action in valued for name in action.option_strings}
    rest, words = [], []
    for before, word in zip(["", *argv], argv):
        if before not in takes_path and re.match(r"[+~]|[^-=][^=]*=", word):
            words.append(word)
        elif word.strip() not in ("\\", ""):  # the original launch script ends in a stray backslash
            rest.append(word)
    flags = parser.read(rest)
    if not flags.config_name:
        raise UserError("--config-name is required: a YAML file, or a preset such as base_images_only_task.")
    if flags.report_to:
        words.append(f"common.report_to=[{','.join(flags.report_to)}]")
    recipe, notices = read_recipe(flags.config_dir, flags.config_name)
    sweep, jobs = jobs_of(words, flags.multirun), []
    varied = [place for place, overrides in enumerate(zip(*sweep)) if len(set(overrides)) > 1]
    for number, overrides in enumerate(sweep):
        config = compose(recipe, overrides, notices)
        label = " ".join(f"{overrides[place].key}={overrides[place].text}" for place in varied)
        jobs.append((config, Outputs.of(config, flags.multirun, number, label)))
    if any(config[Cluster] != jobs[0][0][Cluster] for config, _ in jobs):
        raise UserError("the jobs of a sweep share their ranks, so common.cpu and distributed_training.* cannot vary.")
    return flags, jobs


def own_workers(cluster: Cluster, devices: int) -> Node | None:
    """Without a launcher, fairseq starts a worker for each GPU of the node."""
    workers = min(cluster.size, cluster.per_node or max(1, devices))
    if workers == cluster.size or not cluster.address or not (cluster.per_node or devices):
        return Node(workers) if workers > 1 else None
    if cluster.size % workers or cluster.first_rank % workers or cluster.first_rank >= cluster.size:
        raise UserError(
            f"{SIZE_KEY} ({cluster.size}) and a lower distributed_rank ({cluster.first_rank}) must both be multiples "
            f"of this node's {workers} workers."
        )
    return Node(workers, cluster.size // workers, cluster.first_rank // workers, *split_address(cluster.address))


def options_for(config: Config, options: RunOptions) -> RunOptions:
    """As in fairseq, a config that asks for neither fp16 nor bf16 trains in fp32."""
    narrow = config[Optimization].fp16 or config[Optimization].bf16
    return options if narrow or options.precision != "auto" else dataclasses.replace(options, precision="fp32")


def run_job(config: Config, outputs: Outputs, launch: Launch) -> None:
    from data2vec.training import opened

    # A dry run ends by exiting, but a sweep has more jobs to check.
    with suppress(*[SystemExit] * launch.options.dry_run), opened(config, outputs, launch) as routine:
        for _ in routine.steps():
            pass


def run_jobs(jobs: Jobs, options: RunOptions) -> None:
    from common.train.run import launched

    first = jobs[0][0]
    cluster = first[Cluster]
    if cluster.port > 0:
        os.environ.setdefault("MASTER_PORT", str(cluster.port))
    with launched(options, cluster.address, cluster.cpu) as launch:
        world = launch.group.world
        if first.given.typed(SIZE_KEY) and cluster.size != world.size and not options.dry_run:
            raise UserError(
                f"{SIZE_KEY} is {cluster.size}, but {world.size} were started (launcher: {world.launcher}). "
                f"Start {cluster.size} with srun or torchrun, or leave that key out."
            )
        for number, (config, outputs) in enumerate(jobs):
            # A signal during a job's last step or save does not stop that job, which is complete.
            received = [0.0] if not number else launch.group.gather_numbers(launch.signals.received)[0]
            if stop := signal.SIGUSR1 if signal.SIGUSR1 in received else int(max(received)):
                how = launch.group.on_main(lambda: requeue(stop))
                raise Stopped(f"Stopped by {signal.Signals(stop).name} after job {number} of {len(jobs)}. {how}")
            run_job(config, outputs, dataclasses.replace(launch, options=options_for(config, launch.options)))
            gc.collect()  # the next job needs the device's memory


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    flags, jobs = read_command_line(argv)
    options, cluster = build(RunOptions, flags), jobs[0][0][Cluster]
    if flags.cfg:
        print("---\n".join(config.as_yaml() for config, _ in jobs), end="")
        return 0
    require_torch()
    import torch

    alone = not is_worker(os.environ) and not options.dry_run
    if alone and (node := own_workers(cluster, 0 if cluster.cpu else torch.cuda.device_count())):
        return start_workers(node, "data2vec.train", argv)
    run_jobs(jobs, options)
    return 0


if __name__ == "__main__":
    run_command(main)
