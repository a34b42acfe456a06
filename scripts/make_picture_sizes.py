"""Writes tests/data/media-files/sizes.json: the sizes that transformers' processors give pictures.

Each rule gets the same sizes, with the settings of a published model. Needs transformers.
"""

import json
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4
from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3
from transformers.models.lfm2_vl import image_processing_lfm2_vl as lfm2
from transformers.models.pixtral import image_processing_pil_pixtral as pixtral
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

OUT = Path(__file__).parent.parent / "tests/data/media-files/sizes.json"

# The width and the height of the whole picture's view, then the columns and the rows of tiles.
Cut = list[int]


def blank(width: int, height: int) -> np.ndarray:
    return np.broadcast_to(np.uint8(0), (3, height, width))


def area(width: int, height: int) -> Cut:
    return [*qwen.smart_resize(height, width, 28, 4 * 28**2, 16384 * 28**2)[::-1], 0, 0]


def fill(width: int, height: int) -> Cut:
    return [*gemma4.get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)[::-1], 0, 0]


def shrink(width: int, height: int) -> Cut:
    size = pixtral.get_resize_output_image_size(blank(width, height), 1540, 28, "channels_first")
    return [*size[::-1], 0, 0]


def tiles(width: int, height: int) -> Cut:
    processor = idefics3.Idefics3ImageProcessorPil()
    processor.resize = lambda image, size, **_: blank(size.width, size.height)
    first = blank(*idefics3.get_resize_output_image_size(blank(width, height), 2048)[::-1])
    canvas = processor.resize_for_vision_encoder(first, 512)
    _, rows, columns = processor.split_images(canvas, {"longest_edge": 512})
    return [first.shape[2], first.shape[1], columns, rows]


def grid(width: int, height: int) -> Cut:
    processor = lfm2.Lfm2VlImageProcessor()
    whole = processor.smart_resize(height, width, 2, 64, 256, 16)
    if not processor._is_image_too_large(height, width, 256, 16, 2, 2.0):
        return [*whole, 0, 0]
    return [*whole, *processor._get_grid_layout(height, width, 2, 10, 512)[:2]]


def main() -> None:
    rng = random.Random(0)
    # Cameras, screens, ties in rounding, and strips.
    sizes = [(4032, 3024), (3024, 4032), (8160, 6120), (1920, 1080), (1170, 2532), (512, 512)]
    sizes += [(42, 70), (48, 80), (1, 1), (13, 2000), (3000, 16)]
    sizes += [(int(2 ** rng.uniform(5, 12.5)), int(2 ** rng.uniform(5, 12.5))) for _ in range(90)]
    rules: list[Callable[[int, int], Cut]] = [area, fill, shrink, tiles, grid]
    rows = [json.dumps([size, *(rule(*size) for rule in rules)]) for size in sizes]
    OUT.write_text("[\n" + ",\n".join(rows).replace(" ", "") + "\n]\n")


if __name__ == "__main__":
    main()
