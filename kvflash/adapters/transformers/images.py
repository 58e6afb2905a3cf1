"""Finds which of a call's pixels belong to which tokens, and hashes them."""

from typing import Any

import torch

from kvflash.adapters.transformers.fingerprint import hash_tensor
from kvflash.adapters.transformers.prompt import Image

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_Inputs = dict[str, torch.Tensor]


def is_image_input(name: str) -> bool:
    return name.startswith(("pixel_", "image_", "spatial_shapes")) and "video" not in name


def find_images(
    placeholders: list[torch.Tensor], inputs: _Inputs, marked_by: list[str]
) -> list[tuple[Image, ...]] | None:
    """The images of each row, given where its placeholder tokens are. None if that is unclear.

    `marked_by` names the token types that were passed, since they change the attention mask.
    """
    total = sum(map(len, placeholders))
    items, weights, axis = _split(inputs)
    if not total or not sum(weights):
        return None
    if any(total * weight % sum(weights) for weight in weights):
        items, weights, axis = [inputs], [1], 0
    counts = [total * weight // sum(weights) for weight in weights]
    waiting, rows = list(zip(items, counts, strict=True)), []
    for positions in placeholders:
        images: list[Image] = []
        while len(positions):
            item, count = waiting.pop(0)
            if not 0 < count <= len(positions):
                return None
            span = int(positions[0]), int(positions[count - 1]) + 1
            images.append(Image(*span, _digest(item, marked_by), item, axis))
            positions = positions[count:]
        rows.append(tuple(images))
    return rows


def _split(inputs: _Inputs) -> tuple[list[_Inputs], list[int], int]:
    """Each image's inputs and its share of the tokens, and the axis that they were cut along.

    A form that is not known here counts as one image, which is exact but hits less often.
    """
    pixels: Any = inputs.get("pixel_values")
    if set(inputs) == {"pixel_values", "image_grid_thw"} and pixels.ndim == 2:
        grids: Any = inputs["image_grid_thw"]
        patches = grids.prod(-1).tolist()
        if sum(patches) == len(pixels):
            pairs = zip(pixels.split(patches), grids.split(1), strict=True)
            return [{"pixel_values": p, "image_grid_thw": grid} for p, grid in pairs], patches, 0
    elif set(inputs) == {"pixel_values"} and pixels.ndim == 4:
        return [{"pixel_values": each} for each in pixels.split(1)], [1] * len(pixels), 0
    elif set(inputs) == {"pixel_values", "pixel_attention_mask"} and pixels.ndim == 5:
        # `[row, tile, ...]`, where tiles of zeros pad the rows.
        tiles = [
            {name: tensor[row : row + 1, tile : tile + 1] for name, tensor in inputs.items()}
            for row, tile in pixels.flatten(2).any(-1).nonzero().tolist()
        ]
        return tiles, [1] * len(tiles), 1
    return [inputs], [1], 0


def _digest(inputs: _Inputs, marked_by: list[str]) -> bytes:
    parts = [
        f"{name}:{tensor.dtype}:{tuple(tensor.shape)}:{hash_tensor(tensor).hex()}"
        for name, tensor in sorted(inputs.items())
    ]
    return ";".join([*parts, *sorted(marked_by)]).encode()
