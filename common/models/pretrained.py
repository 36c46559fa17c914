"""Loading a pretrained codec or speech recogniser, from the hub or a folder."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from common.cli.errors import UserError

SAMPLED_VALUES = 1024  # of each tensor, for a checksum


@contextmanager
def loading(name: str, flag: str) -> Iterator[None]:
    """Around the imports and downloads for the model `name`: a failure is a UserError, and torch's rng is untouched."""
    try:
        with torch.random.fork_rng([]):
            yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(f"{name} needs the extra `sound` ({error}): pip install '.[sound]'.") from None
    except Exception as error:  # the hub's and safetensors' errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} cannot be loaded: {cause} {flag} takes a hub id or a folder.") from None


def whole_model(model_class: Any, name: str, device: torch.device) -> Any:
    """The model in fp32 and eval mode. transformers would fill missing weights at random, with only a warning."""
    model, report = model_class.from_pretrained(name, use_safetensors=True, output_loading_info=True)
    if report["missing_keys"]:
        raise UserError(f"{name} is not a {model_class.__name__}: it lacks {min(report['missing_keys'])}.")
    return model.float().to(device).eval()


def encoder_checksum(codec: torch.nn.Module) -> str:
    """A checksum of the weights that decide a codec's tokens. It leaves out their names, which libraries change."""
    samples = []
    for name, tensor in codec.state_dict().items():
        if not name.startswith(("decoder", "upsample")):
            samples.append(tensor.flatten()[:SAMPLED_VALUES].float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]
