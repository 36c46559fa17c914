"""The core that all trainers share. Importing it, `cli` or the text and file modules of `io` does not load torch.

Commands:
plot     Plots the metrics.jsonl of one or several runs to a PNG
workers  Starts a node's workers: `python -m common.workers --nproc_per_node 8 -m MODULE ...`

The rest:
dist       This process's rank, the world size and the rendezvous address, from the launcher's variables
old_names  Keeps the import paths of the first release, whose packages were flat
train/     The training loop, and what it is made of
cluster/   The ranks, their devices and their signals
models/    The decoder of the language models
data/      From a position in the data to batches on the device
infer/     Inference with a trained model
formats/   What a run saves, and how it finds that again
cli/       Flags, messages and exit statuses
io/        Reading and writing files safely
"""

from common.old_names import keep_old_names

# The modules of the first release, and where they are now.
OLD_NAMES = {
    "cache": "infer.kv_cache",
    "config": "cli.flags",
    "decoder": "models.decoder",
    "engine": "train.engine",
    "errors": "cli.errors",
    "feed": "data.feed",
    "files": "io.files",
    "group": "cluster.group",
    "hardware": "cluster.hardware",
    "hf": "models.hf",
    "job": "train.job",
    "layout": "formats.names",
    "log": "cli.log",
    "loop": "train.loop",
    "memory": "train.memory",
    "meter": "train.meter",
    "metrics": "train.metrics",
    "optim": "train.optim",
    "options": "cli.options",
    "origin": "formats.resume_search",
    "packing": "data.packing",
    "parallel": "io.process_map",
    "run": "train.run",
    "sampling": "infer.sampling",
    "saver": "formats.async_save",
    "signals": "cluster.signals",
    "start": "train.start",
    "state": "formats.resume_state",
    "tensors": "io.tensors",
    "text": "io.text",
    "yaml_file": "cli.yaml_file",
}
keep_old_names(__name__, OLD_NAMES)
