"""torchvision's transform, in the graph. B images of C channels.

Both forms return the padded batch [B,C,H,W], and `bounds`: the resized width, height, width, height as [B or 1,1,4].
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .settings import Settings


def blue_first(images: Tensor) -> Tensor:
    """[B,C,H,W] with its first and third channels exchanged."""
    channel = torch.arange(images.shape[1], device=images.device)
    return images.index_select(1, torch.where(channel < 3, 2 - channel, channel))


class _Normaliser(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: Settings, white: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.register_buffer("mean", torch.tensor(settings.image_mean).view(1, -1, 1, 1) * white)
        self.register_buffer("std", torch.tensor(settings.image_std).view(1, -1, 1, 1) * white)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class FixedSizePreprocess(_Normaliser):
    """Frames of one size, as a camera or a tensor library gives them. `white` is their value for the model's 1."""

    bounds: Tensor

    def __init__(
        self,
        settings: Settings,
        resized: tuple[int, int],
        padded: tuple[int, int],
        dtype: torch.dtype,
        *,
        white: float,
        channels_last: bool,
        bgr: bool,
    ) -> None:
        super().__init__(settings, white, dtype)
        self.resized, self.channels_last, self.bgr = resized, channels_last, bgr
        self.padding = (0, padded[1] - resized[1], 0, padded[0] - resized[0])
        self.register_buffer("bounds", torch.tensor([[resized[::-1] * 2]], dtype=torch.float32))

    def forward(self, images: Tensor, image_sizes: None = None) -> tuple[Tensor, Tensor]:
        images = images.float()  # first: TensorRT cannot even transpose uint8
        if self.channels_last:
            images = images.permute(0, 3, 1, 2)
        if self.bgr:
            images = blue_first(images)
        images = self.normalise(images)
        if images.shape[2:] != self.resized:
            images = functional.interpolate(images, self.resized, mode="bilinear", align_corners=False)
        images = images.to(self.dtype)
        return functional.pad(images, self.padding) if any(self.padding) else images, self.bounds


class AnySizePreprocess(_Normaliser):
    """Images that the host has resized and padded, with each one's height and width in `image_sizes` [B,2]."""

    def __init__(self, settings: Settings, dtype: torch.dtype) -> None:
        super().__init__(settings, 1.0, dtype)

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
        height, width = image_sizes[:, None, :1].float(), image_sizes[:, None, 1:].float()
        rows, columns = (torch.arange(side, device=images.device).float() for side in images.shape[2:])
        inside = (rows < height)[..., None] & (columns < width)[:, :, None]
        # torchvision pads after normalising, so the padding must come out as zero.
        normalised = torch.where(inside, self.normalise(images), 0.0)
        return normalised.to(self.dtype), torch.cat([width, height, width, height], dim=2)
