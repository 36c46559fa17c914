"""Pretraining ViT-B on 16 images x 16 clones. All contenders share one loader, which decodes JPEGs and draws masks.

`eager fp16` runs the model as fairseq does: half weights with an fp32 master copy, attention as two matmuls and a
softmax, and a teacher averaged tensor by tensor. The other peers are the same modules with PyTorch's best settings.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from common.cli.options import RunOptions
from common.data.sampler import load_batches, steps_from, to_device
from common.train.run import launched
from data2vec import recipe
from data2vec.compat.config import Config, Outputs
from data2vec.data.images import Reader
from data2vec.data.sampler import Batches, Epochs
from data2vec.data.sources import scan
from data2vec.models.pretrainer import pretraining_flops
from data2vec.models.reference import MEAN, STD, position_table
from data2vec.settings import Data, Decoding, Masking, Network, Objective, Unlabelled, Views
from data2vec.train import read_command_line
from scripts.bench.case import Case, Contender, Stepper, also_with_kept_memory

LOSS_SCALE = 2.0**-3  # of the summed loss; low enough that no step overflows


def write_photos(folder: Path, count: int, large: bool = False) -> Path:
    """JPEGs of ImageNet's usual size, 500 x 375 in about 110 kB; or `large` ones, 2048 x 1536 in about 900 kB."""
    size, detail, quality = ((2048, 1536), (192, 256), 88) if large else ((500, 375), (94, 125), 91)
    (folder / "train").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (*detail, 3), np.uint8))
        coarse.resize(size, Image.Resampling.BICUBIC).save(folder / "train" / f"{number}.jpg", quality=quality)
    return folder


def job(tiny: bool, scratch: Path, more: Sequence[str] = ()) -> tuple[Config, Outputs]:
    quiet = "checkpoint.save_interval=1000000 checkpoint.save_interval_updates=0 probe.images=0 common.log_format=none"
    workers = 0 if tiny else min(10, os.cpu_count() or 1)
    words = [*quiet.split(), "common.tensorboard_logdir=null", f"dataset.num_workers={workers}"]
    words += ["optimization.max_update=1000000", f"task.data='{scratch}'", f"checkpoint.save_dir='{scratch / 'out'}'"]
    return read_command_line(["-cn", "tiny" if tiny else "base_images_only_task", *words, *more])[1][0]


def ours(
    tiny: bool,
    precision: str,
    device: torch.device,
    scratch: Path,
    more: Sequence[str] = (),
    graphs: bool | None = None,
) -> Stepper:
    config, outputs = job(tiny, write_photos(scratch, 64 if tiny else 512), more)

    def steps() -> Iterator[float]:
        options = RunOptions(precision=precision, fresh=True, cuda_graphs=graphs)
        with launched(options, cpu=device.type == "cpu") as launch:
            yield from (step.items for step in recipe.train(config, outputs, launch))

    return partial(next, steps())


class EagerBlock(nn.Module):
    def __init__(self, net: Network, sdpa: bool) -> None:
        super().__init__()
        self.heads = net.heads
        self.sdpa = sdpa
        self.qkv = nn.Linear(net.hidden_size, 3 * net.hidden_size)
        self.proj = nn.Linear(net.hidden_size, net.hidden_size)
        self.mlp = nn.Sequential(
            nn.Linear(net.hidden_size, net.intermediate_size),
            nn.GELU(),
            nn.Linear(net.intermediate_size, net.hidden_size),
        )
        self.norm1 = nn.LayerNorm(net.hidden_size, net.eps)
        self.norm2 = nn.LayerNorm(net.hidden_size, net.eps)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.sdpa:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        x = self.norm1(x + self.proj(mixed.transpose(1, 2).flatten(2)))
        branch = self.mlp(x)
        return self.norm2(x + branch), branch


class EagerEncoder(nn.Module):
    positions: Tensor

    def __init__(self, net: Network, sdpa: bool) -> None:
        super().__init__()
        self.cls = nn.Parameter(torch.randn(1, 1, net.hidden_size))
        self.norm = nn.LayerNorm(net.hidden_size, net.eps)
        self.patches = nn.Conv2d(3, net.hidden_size, net.patch, net.patch)
        self.blocks = nn.ModuleList(EagerBlock(net, sdpa) for _ in range(net.blocks))
        self.register_buffer("positions", position_table(net.side, net.hidden_size))

    def forward(self, images: Tensor, visible: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        x = self.patches(images).flatten(2).mT + self.positions
        branches = []
        if visible is not None:
            x = x.repeat_interleave(len(visible) // len(x), 0).gather(1, visible)
        x = self.norm(torch.cat([self.cls.expand(len(x), -1, -1), x], 1))
        for block in self.blocks:
            x, branch = block(x)
            if visible is None:
                branches.append(branch[:, 1:])
        return x, branches


class Eager(nn.Module):
    def __init__(self, config: Config, sdpa: bool) -> None:
        super().__init__()
        net = config[Network]
        d = config[Decoding]
        self.net = net
        self.masking = config[Masking]
        self.objective = config[Objective]
        self.encoder = EagerEncoder(net, sdpa)
        self.proj = nn.Linear(d.width, net.hidden_size)
        self.convs = nn.ModuleList(
            nn.Conv2d(d.width, d.width, d.kernel, padding="same", groups=d.groups) for _ in range(d.layers)
        )
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)

    def forward(self, images: Tensor, cells: Tensor) -> Tensor:
        net = self.net
        masking = self.masking
        count = self.masking.visible(self.net.patches)
        with torch.no_grad():
            layers = self.teacher(images)[1][-self.objective.top_layers :]
            mean = torch.stack([F.instance_norm(layer.float().mT).mT for layer in layers]).mean(0)
            targets = F.layer_norm(mean, [net.hidden_size]).repeat_interleave(masking.clones, 0)
        visible, hidden = cells[..., None].expand(-1, -1, net.hidden_size).tensor_split([count], 1)
        tokens = self.encoder(images, visible)[0]
        noise = masking.noise * torch.randn(targets.shape, dtype=tokens.dtype, device=tokens.device)
        x = noise.scatter(1, visible, tokens[:, 1:]).mT.unflatten(2, (net.side, net.side))
        for conv in self.convs:
            x = x + F.gelu(F.layer_norm(conv(x).transpose(1, 3), x.shape[1:2]).transpose(1, 3))
        patches = self.proj(x.flatten(2).mT).gather(1, hidden).float()
        wanted = targets.gather(1, hidden)
        self.spreads = [(x.detach().flatten(0, 1).var(0) + 1e-6).sqrt().mean() for x in (patches, wanted)]
        cls = F.mse_loss(tokens[:, 0].float(), targets.mean(1), reduction="sum") * self.objective.cls
        return (F.mse_loss(patches, wanted, reduction="sum") + cls * hidden[..., 0].numel()) * net.hidden_size**-0.5


def peer(tiny: bool, style: str, device: torch.device, scratch: Path, more: Sequence[str] = ()) -> Stepper:
    config = job(tiny, write_photos(scratch, 64 if tiny else 512), more)[0]
    half = style == "fairseq"
    images = scan(scratch / "train")
    data = config[Data]
    batches = Batches(images, Reader(), config[Network], config[Views])
    load = partial(batches.masked, masking=config[Masking], task=config[Unlabelled])
    order = Epochs(len(images), data.batch_size, 1, data.seed, True, load)
    own = ((indices.micro_batches[0], False) for indices in steps_from(order, 0))
    loader = load_batches(load, own, data.workers, device)
    model = Eager(config, sdpa=not half).to(device, torch.float16 if half else torch.float32)
    trained = [x for x in model.parameters() if x.requires_grad]
    teacher = list(model.teacher.parameters())
    masters, averages = ([x.detach().float() for x in side] if half else side for side in (trained, teacher))
    optimizer = torch.optim.AdamW(masters, 1e-5, (0.9, 0.95), weight_decay=0.05, fused=True)
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (MEAN, STD))
    forward: Any = torch.compile(model) if "compile" in style else model

    def step() -> float:
        batch = next(loader)
        inputs = to_device(batch, device)
        with torch.autocast(device.type, torch.bfloat16, enabled=not half and "fp32" not in style):
            loss = forward(((inputs["images"] - mean) / std).to(trained[0].dtype), inputs["cells"])
        (loss * (LOSS_SCALE if half else 1 / batch.denominator)).backward()
        for master, param in zip(masters, trained) if half else ():
            assert param.grad is not None
            master.grad = param.grad.float().div_(LOSS_SCALE * batch.denominator)
        if nn.utils.clip_grad_norm_(masters, 4).isfinite().logical_not():
            raise FloatingPointError("the peer's gradient is not finite")
        optimizer.step()
        model.zero_grad()
        with torch.no_grad():
            if half:
                for master, param in zip(masters, trained):
                    param.copy_(master)
                for average, narrow, param in zip(averages, teacher, model.encoder.parameters()):
                    narrow.copy_(average.mul_(0.9998).add_(param.float(), alpha=0.0002))
            else:
                torch._foreach_lerp_(averages, list(model.encoder.parameters()), 0.0002)  # type: ignore[arg-type]
        return batch.items

    return step


def _flops(config: Config) -> float:
    return pretraining_flops(config[Network], config[Masking], config[Decoding])


def _described(tiny: bool, config: Config) -> str:
    return f"{'a tiny ViT' if tiny else 'ViT-B/16'}, {config[Data].batch_size} images x {config[Masking].clones} clones"


def cases(tiny: bool) -> dict[str, Case]:
    config = job(tiny, Path())[0]
    contenders = {
        "quintet": Contender(partial(ours, tiny, "auto")),
        "quintet fp8": Contender(partial(ours, tiny, "fp8")),
        "eager fp16, as fairseq": Contender(partial(peer, tiny, "fairseq")),
        "eager bf16 + SDPA": Contender(partial(peer, tiny, "autocast")),
        "torch.compile bf16": Contender(partial(peer, tiny, "compile")),
    }
    if not tiny:
        contenders["quintet, --cuda_graphs false"] = Contender(partial(ours, tiny, "auto", graphs=False))
    return {"data2vec": Case(_described(tiny, config), "images", contenders, _flops(config))}


def _cpu_case(tiny: bool, more: Sequence[str]) -> Case:
    config = job(tiny, Path(), more)[0]
    contenders = {
        "quintet": Contender(partial(ours, tiny, "auto", more=more)),
        "eager fp32 + SDPA": Contender(partial(peer, tiny, "fp32", more=more)),
        "torch.compile fp32": Contender(partial(peer, tiny, "fp32 compile", more=more)),
    }
    case = Case(_described(tiny, config), "images", contenders, _flops(config))
    return also_with_kept_memory(case, "eager fp32 + SDPA", "torch.compile fp32")


def cpu_cases() -> dict[str, Case]:
    return {
        "data2vec_tiny": _cpu_case(True, ()),
        "data2vec_base": _cpu_case(False, ("dataset.batch_size=1", "dataset.num_workers=0")),
    }
