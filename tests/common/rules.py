"""The core's commands under the rules of tests/test_rules.py."""

from tests.support import Writes

NO_DATA = "it reads no data set, and nothing that is derived from one"


def plot(folder):
    metrics = folder / "run" / "metrics.jsonl"
    metrics.parent.mkdir()
    metrics.write_text('{"step": 1, "loss": 2.0}\n')
    return Writes("loss.png", lambda output: [metrics.parent, "--output", output], [metrics], overwrite=False)


CASES = {
    "plot": {"writes": plot, "held_out": NO_DATA, "dropped": NO_DATA, "derived": NO_DATA},
    "workers": {
        "writes": "it only starts another command",
        "held_out": NO_DATA,
        "dropped": NO_DATA,
        "derived": NO_DATA,
    },
}
