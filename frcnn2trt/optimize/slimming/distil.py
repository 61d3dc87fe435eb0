"""A short training of the narrow model to say what the original says."""

from collections.abc import Iterable, Sequence

import torch

from frcnn2trt.base.progress import Stage
from frcnn2trt.optimize.slimming.targets import Errors, Target
from frcnn2trt.static.description import Description
from frcnn2trt.static.wrapper import as_levels


def distil(
    model: Description,
    trained: Iterable[str],
    targets: Sequence[Target],
    errors: Errors,
    steps: int,
    stage: Stage,
    rate=0.01,
) -> None:
    """Train the named layers in place, on one target at each step."""
    layers = [model.layers.get_submodule(name) for name in trained]
    groups = [
        {"params": list(layer.parameters()), "lr": rate * float(layer.weight.square().mean().sqrt())}
        for layer in layers
    ]
    for layer in layers:
        layer.requires_grad_()
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 10, 1) * (1 - step / steps))
    generator = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(targets), generator=generator) for _ in range(steps // len(targets) + 1)])
    for step, index in enumerate(order[:steps].tolist()):
        stage.update("distilling", step, steps)
        target = targets[index]
        features = as_levels(model.backbone(target.batch.tensors))
        errors(model, features, target, generator).square().sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    model.layers.requires_grad_(False)
