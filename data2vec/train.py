"""Pretrains or fine-tunes a ViT, from fairseq's command line and YAML files.

  quintet data2vec train --config-name base_images_only_task task.data=imagenet
  quintet data2vec train --config-name mae_imagenet_clean task.data=imagenet model.model_path=FILE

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
from typing import TYPE_CHECKING

from common.cli.errors import DryRunDone, Stopped, UserError, run_command
from common.cli.flags import Parser, build
from common.cli.options import CHOICES, RunOptions
from common.cluster.signals import requeue
from common.dist import Node, is_worker, split_address
from common.workers import start_workers
from data2vec.compat.config import HERE, Config, Outputs, compose, read_config
from data2vec.compat.hydra import jobs_of
from data2vec.floor import require_torch
from data2vec.settings import FINETUNING, GROUPS, Cluster, Optimization

if TYPE_CHECKING:
    from common.train.run import Launch

SIZE_KEY = "distributed_training.distributed_world_size"
Jobs = list[tuple[Config, Outputs]]


def _key_help() -> str:
    """The end of --help: the presets, and every config key by group."""
    presets = sorted(path.stem for path in (HERE / "presets").glob("*.yaml"))
    lines = [f"presets: {', '.join(presets)}"]
    all_groups = [group for groups in GROUPS.values() for group in groups]
    for group in dict.fromkeys(all_groups):  # both tasks share some
        title = (group.__doc__ or "").rstrip(".")
        lines += ["", f"{title}:"]
        for field in dataclasses.fields(group):
            default = "" if field.default is None else f" (default: {field.default})"
            lines.append(f"  {field.metadata['key']}\n      {field.metadata['help']}{default}")
    return "\n".join(lines)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The flags, and the words that are Hydra overrides."""
    parser = Parser("data2vec.train", __doc__)
    parser.usage = "%(prog)s --config-name NAME [flags] [key=value ...]"
    parser.epilog = _key_help()
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    path_actions = [
        parser.add_argument("--config-name", "-cn", "--config", metavar="NAME", help="A preset, or a YAML file."),
        parser.add_argument("--config-dir", "-cd", "--config-path", "-cp", metavar="DIR", help="That file's folder."),
    ]
    parser.add_argument("--multirun", "-m", action="store_true", help="key=1,2 runs a job for each value, in turn.")
    parser.add_argument("--cfg", "-c", choices=["job"], help="Print the config, and stop.")
    parser.add_argument(
        "--report_to", "--report-to", nargs="+", choices=CHOICES, help="Sets common.report_to: the trackers."
    )
    parser.add_options(RunOptions)

    # A path may hold "=" or start with "~" too, so the word after a path flag is never an override.
    path_flags = {name for action in path_actions for name in action.option_strings}
    flag_words = []
    override_words = []
    for previous, word in zip(["", *argv], argv):
        if previous not in path_flags and re.match(r"[+~]|[^-=][^=]*=", word):
            override_words.append(word)
        elif word.strip() not in ("\\", ""):  # the original launch script ends in a stray backslash
            flag_words.append(word)
    return parser.read(flag_words), override_words


def read_command_line(argv: Sequence[str]) -> tuple[argparse.Namespace, Jobs]:
    """The flags, and the config and output folders of each job. Only a sweep has several jobs."""
    flags, override_words = _parse(argv)
    if not flags.config_name:
        raise UserError("--config-name is required: a YAML file, or a preset such as base_images_only_task.")
    if flags.report_to:
        override_words.append(f"common.report_to=[{','.join(flags.report_to)}]")
    file_keys, notices = read_config(flags.config_dir, flags.config_name)

    # A job's label is made of the overrides that vary across the sweep.
    sweep = jobs_of(override_words, flags.multirun)
    varied = [index for index, values in enumerate(zip(*sweep)) if len(set(values)) > 1]
    jobs = []
    for number, overrides in enumerate(sweep):
        config = compose(file_keys, overrides, notices)
        label = " ".join(f"{overrides[index].key}={overrides[index].text}" for index in varied)
        jobs.append((config, Outputs.of(config, flags.multirun, number, label)))

    first_config, _ = jobs[0]
    if any(config[Cluster] != first_config[Cluster] for config, _ in jobs):
        raise UserError("the jobs of a sweep share their ranks, so common.cpu and distributed_training.* cannot vary.")
    return flags, jobs


def own_workers(cluster: Cluster, devices: int) -> Node | None:
    """Without a launcher, fairseq starts a worker for each GPU of the node."""
    workers = min(cluster.size, cluster.per_node or max(1, devices))
    multi_node = workers < cluster.size and cluster.address and (cluster.per_node or devices)
    if not multi_node:
        return Node(workers) if workers > 1 else None
    if cluster.size % workers or cluster.first_rank % workers or cluster.first_rank >= cluster.size:
        raise UserError(
            f"{SIZE_KEY} ({cluster.size}) and a lower distributed_rank ({cluster.first_rank}) must both be multiples "
            f"of this node's {workers} workers."
        )
    assert cluster.address
    host, port = split_address(cluster.address)
    return Node(workers, nodes=cluster.size // workers, node_rank=cluster.first_rank // workers, host=host, port=port)


def options_for(config: Config, options: RunOptions) -> RunOptions:
    """As in fairseq, a config that asks for neither fp16 nor bf16 trains in fp32."""
    mixed_precision = config[Optimization].fp16 or config[Optimization].bf16
    if options.precision == "auto" and not mixed_precision:
        return dataclasses.replace(options, precision="fp32")
    return options


def run_job(config: Config, outputs: Outputs, launch: Launch) -> None:
    from data2vec import recipe, recipe_finetuning

    train = recipe_finetuning.train if config.kind == FINETUNING else recipe.train
    try:
        for _ in train(config, outputs, launch):
            pass
    except DryRunDone as done:  # a sweep has more jobs to check
        if done.code != 0:
            raise


def _stop_if_signalled(launch: Launch, jobs_done: int, job_count: int) -> None:
    """A signal during a job's last step or save does not stop that job, which is complete, but the sweep."""
    received = launch.group.gather_numbers(launch.signals.received)[0]
    stop_signal = signal.SIGUSR1 if signal.SIGUSR1 in received else int(max(received))
    if stop_signal:
        advice = launch.group.on_main(lambda: requeue(stop_signal))
        name = signal.Signals(stop_signal).name
        raise Stopped(f"Stopped by {name} after job {jobs_done} of {job_count}. {advice}")


def run_jobs(jobs: Jobs, options: RunOptions) -> None:
    from common.train.run import launched

    first_config, _ = jobs[0]
    cluster = first_config[Cluster]
    if cluster.port > 0:
        os.environ.setdefault("MASTER_PORT", str(cluster.port))
    with launched(options, cluster.address, cluster.cpu) as launch:
        world = launch.group.world
        if first_config.given.typed(SIZE_KEY) and cluster.size != world.size and not options.dry_run:
            raise UserError(
                f"{SIZE_KEY} is {cluster.size}, but {world.size} were started (launcher: {world.launcher}). "
                f"Start {cluster.size} with srun or torchrun, or leave that key out."
            )
        for number, (config, outputs) in enumerate(jobs):
            if number > 0:
                _stop_if_signalled(launch, number, len(jobs))
            job_options = options_for(config, launch.options)
            run_job(config, outputs, dataclasses.replace(launch, options=job_options))
            gc.collect()  # the next job needs the device's memory


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    flags, jobs = read_command_line(argv)
    options = build(RunOptions, flags)
    if flags.cfg:
        print("---\n".join(config.as_yaml() for config, _ in jobs), end="")
        return 0
    require_torch()
    import torch

    if not is_worker(os.environ) and not options.dry_run:
        first_config, _ = jobs[0]
        cluster = first_config[Cluster]
        devices = 0 if cluster.cpu else torch.cuda.device_count()
        node = own_workers(cluster, devices)
        if node:
            return start_workers(node, "data2vec.train", argv)
    run_jobs(jobs, options)
    return 0


if __name__ == "__main__":
    run_command(main)
