"""What the tests of trackers share: stand-ins for both libraries, and readers of the real ones' offline files."""

import json
import struct
import zipfile

# Each call is appended to calls.jsonl beside the module. FAULT is a statement that runs in every logging call.
STAND_IN = """
import json, os, sys, time

def note(call, **values):
    with open(os.path.join(os.path.dirname(__file__), "calls.jsonl"), "a") as file:
        print(json.dumps({"library": __name__, "call": call, "pid": os.getpid(), **values}), file=file)

class Run:
    def log(self, values, step, epoch=None):
        note("log", values=values, step=step, epoch=epoch)
        FAULT
    def log_parameters(self, values):
        note("parameters", values=values)
    def finish(self):
        note("finish")
    log_metrics = log
    end = finish

def init(**arguments):
    note("start", **arguments)
    return Run()

start = init
ExperimentConfig = dict
"""


class StandIns:
    """`wandb` and `comet_ml`, ahead of the real ones on the path of this process and of those that it starts."""

    def __init__(self, folder, monkeypatch, fault="pass"):
        self.folder = folder / "stand-ins"
        self.folder.mkdir()
        for library in ("wandb", "comet_ml"):
            (self.folder / f"{library}.py").write_text(STAND_IN.replace("FAULT", fault))
        monkeypatch.syspath_prepend(self.folder)

    def calls(self, library, call):
        path = self.folder / "calls.jsonl"
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [row for row in rows if (row["library"], row["call"]) == (library, call)]

    def tags(self, library):
        return {tag for row in self.calls(library, "log") for tag in row["values"]}


def board_tags(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return set(EventAccumulator(str(folder)).Reload().Tags()["scalars"])


def _wandb_records(path):
    """The records of a LevelDB log: pieces with 7-byte headers, in blocks of 32 KiB, after W&B's own 7 bytes."""
    data = path.read_bytes()
    at = 7
    record = b""
    while at + 7 <= len(data):
        left_in_block = -at % 32768
        if left_in_block < 7:
            at += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield record
            record = b""


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    return map(Record.FromString, _wandb_records(path))


def wandb_points(path, tag):
    """{step: value} in an offline `.wandb` file."""
    points = {}
    for record in wandb_records(path):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        if tag in row:
            points[record.history.step.num] = row[tag]
    return points


def comet_points(path, tag):
    """The experiment's key, and {step: value}, in an offline archive."""
    with zipfile.ZipFile(path) as archive:
        key = json.loads(archive.read("experiment.json"))["offline_id"]
        messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
    metrics = [message["metric"] for message in messages if message.get("metric")]
    return key, {metric["step"]: metric["metricValue"] for metric in metrics if metric["metricName"] == tag}
