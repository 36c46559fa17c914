"""The times that the null H100 gives the autotuner: those measured on an H200, scaled to each trial's work.

They make the tests follow the choices that a real card would make. They are not this matmul's speeds. Nothing has
been measured on the other GPUs, so there all candidates tie.
"""

import dataclasses

from nullgpu import counts

HOPPER = 90
# By head size: the rows, their length and the query heads that were timed, causal; and ms forward and backward.
ATTENTION = {
    64: ((32, 2048, 12), {"flash": (0.77, 2.29), "cudnn": (0.52, 1.55), "triton": (0.60, 1.74)}),
    80: ((4, 4096, 32), {"flash": (1.37, 4.58), "cudnn": (0.89, 2.65), "triton": (0.87, 2.70)}),
    128: ((1, 15360, 16), {"flash": (3.09, 7.96), "cudnn": (1.53, 4.22), "triton": (1.93, 5.51)}),
}
# TFLOP/s of an FP8 matmul. Ours was timed with a promotion after every 128 terms.
FAST_SUMS = {"triton": 1318, "scaled_mm": 1316}
PROMOTED_SUMS = {"triton": 903, "scaled_mm": 1239}
BYTES_A_MS = 3.8e9  # the H200's memory, in passes over whole tensors


def attention_ms(shape, lengths, name):
    """cuDNN on padded rows is taken to run at its usual rate, on their padded lengths."""
    from quintet_kernels.vendor import bucket

    if name == "cudnn_padded":
        lengths = [bucket(length) for length in lengths]
        name = "cudnn"
    head_size = min(ATTENTION, key=lambda size: abs(size - shape.head_size))
    (rows, length, heads), times = ATTENTION[head_size]
    forward, backward = times[name]
    scores = sum(one**2 for one in lengths) * shape.heads * (1 if shape.causal else 2)
    work = scores * shape.head_size / (rows * length**2 * heads * head_size)
    return work * (forward + backward if shape.backward else forward)


def product_ms(entry, name):
    import torch

    from quintet_kernels.choices import needs_promotion

    linear = entry.linear
    is_weight_grad = entry.kind == "weight_grad"
    terms = {"output": linear.inputs, "input_grad": linear.outputs, "weight_grad": entry.tokens}[entry.kind]
    promoted = needs_promotion(terms, torch.float32 if is_weight_grad else torch.bfloat16)
    teraflops = (PROMOTED_SUMS if promoted else FAST_SUMS)[name]
    weights = linear.outputs * linear.inputs
    ms = 2 * entry.tokens * weights / (teraflops * 1e9)
    if is_weight_grad and name == "scaled_mm":  # adding it to the gradient reads two fp32 matrices, and writes one
        ms += 12 * weights / BYTES_A_MS
    return ms


def patch_trials(trials):
    """Our other tiles tie with the table's, which were the fastest there."""
    plain = trials.run_trial

    def run_trial(trial):
        outcome = plain(trial)
        entry = trial.entry
        if outcome.milliseconds is None or counts.setting("ARCH", HOPPER) != HOPPER:
            return outcome
        if entry.attention:
            ms = attention_ms(entry.attention, trials.trial_lengths(entry.attention), trial.kernel.name)
        elif entry.is_fp8_matmul:
            ms = product_ms(entry, trial.kernel.name)
        else:
            return outcome
        return dataclasses.replace(outcome, milliseconds=ms)

    trials.run_trial = run_trial
