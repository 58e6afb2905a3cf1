"""One row of a call: its tokens without padding, and its images."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Image:
    """Fills the placeholder tokens from `start` up to `stop`."""

    start: int
    stop: int
    digest: bytes
    inputs: dict[str, torch.Tensor]
    """Its part of the model's arguments, such as `pixel_values`."""
    batch_axis: int = 0
    """The axis along which the inputs of several images are joined."""


@dataclass(frozen=True)
class Prompt:
    token_ids: torch.Tensor
    """`[1, tokens]`, on the CPU."""
    images: tuple[Image, ...] = ()
    token_types: dict[str, torch.Tensor] = field(default_factory=dict)
    """Arguments that mark the images' tokens."""
    positions: torch.Tensor | None = None
    """Only for a multimodal model, whose positions may have several dimensions."""

    def __len__(self) -> int:
        return self.token_ids.shape[1]

    def last_boundary(self, block_tokens: int) -> int:
        """The last block boundary that leaves a token to compute.

        Rounding depends on where prefill is split, so hits and misses both split there.
        """
        return (len(self) - 1) // block_tokens * block_tokens

    @property
    def images_end(self) -> int:
        return self.images[-1].stop if self.images else 0

    def can_split(self, tokens: int) -> bool:
        """Whether a forward pass may end here. It may not inside an image, whose tokens are
        encoded together and may attend to later ones."""
        return not any(image.start < tokens < image.stop for image in self.images)

    def image_inputs(self, start: int, stop: int) -> dict[str, Any]:
        """The model's arguments for the images among these tokens."""
        images = [image for image in self.images if start <= image.start < stop]
        if not images:
            return {}
        axis = images[0].batch_axis
        inputs = {
            n: torch.cat([image.inputs[n] for image in images], axis) for n in images[0].inputs
        }
        return inputs | {name: types[:, :stop] for name, types in self.token_types.items()}
