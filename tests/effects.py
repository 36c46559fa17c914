"""What the tests of optional features share. Each compares a run that has a feature with a run that lacks it."""

from dataclasses import dataclass, field
from unittest import mock

import torch

from common.resume.state import read_state, saved_states

ROUNDING = 1e-3  # a relative change above this is an effect, and not another order of summing


def last_state(folder):
    return read_state(list(saved_states(folder))[-1])


def first_gradient(folder, beta1=0.9):
    """The gradient that Adam was given in a run of one step, as one vector. It is read from the first moment."""
    state = last_state(folder)
    assert state.updates == 1
    moments = [state.exp_avg[name].flatten() for name in sorted(state.exp_avg)]
    return torch.cat(moments) / (1 - beta1)


def gradient_norm(folder):
    return first_gradient(folder).norm().item()


def gradient_change(folder, baseline):
    """How far the gradients of two runs of one step lie apart, relative to the baseline's."""
    difference = first_gradient(folder) - first_gradient(baseline)
    return difference.norm().item() / gradient_norm(baseline)


def changed_weights(folder, baseline):
    """The names of the tensors in which two runs end differently."""
    weights = last_state(folder).weights
    return {name for name, tensor in last_state(baseline).weights.items() if not torch.equal(tensor, weights[name])}


def matrices(folder):
    return {name for name, tensor in last_state(folder).weights.items() if tensor.ndim > 1}


@dataclass
class Inputs:
    """The keyword arguments of a model's `forward`, for each micro-batch."""

    training: list = field(default_factory=list)
    validation: list = field(default_factory=list)


def record_inputs(model_class, train, *args):
    """Calls `train(*args)`, and returns what the model was given."""
    inputs = Inputs()
    forward = model_class.forward

    def recording(model, **batch):
        batches = inputs.training if model.training else inputs.validation
        batches.append(batch)
        return forward(model, **batch)

    with mock.patch.object(model_class, "forward", recording):
        train(*args)
    return inputs
