"""Draw docs/evs.png: what `evs_prune` keeps of a clip in which a ball crosses a still landscape. It needs Pillow."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trt_graphs import evaluate, load_recipe

FRAMES, CELLS, PATCH, RATIO = 6, 14, 12, 0.72
SIDE, GAP, CAPTION = CELLS * PATCH, 8, 26


def draw_frame(t: int) -> Image.Image:
    frame = Image.new("RGB", (SIDE, SIDE), "#9fd0f0")
    pen = ImageDraw.Draw(frame)
    pen.ellipse((126, 10, 154, 38), "#ffe066")
    pen.polygon([(0, 130), (50, 62), (92, 112), (124, 84), (SIDE, 130)], "#6f8399")
    pen.rectangle((0, 130, SIDE, SIDE), "#5aa45a")
    x, y = 22 + 25 * t, 36 + 15 * (t - 2.5) ** 2
    pen.ellipse((x - 16, y - 16, x + 16, y + 16), "#e03131")
    return frame


# A token's embedding is its own pixels, centred, with a little sensor noise.
clip = np.stack([np.asarray(draw_frame(t)) for t in range(FRAMES)])
patches = clip.reshape(FRAMES, CELLS, PATCH, CELLS, PATCH, 3).swapaxes(2, 3).reshape(FRAMES, CELLS**2, -1)
embeds = patches - 127.5 + np.random.default_rng(0).normal(0, 1, patches.shape)
recipe = load_recipe("evs_prune", hidden_size=embeds.shape[2], pruning_ratio=RATIO)
pruned = evaluate(recipe.define().network, {"embeds": embeds})

kept = pruned["keep"].reshape(FRAMES, CELLS, CELLS, 1).repeat(PATCH, 1).repeat(PATCH, 2)
faded = np.where(kept, clip, 222 + clip // 10)
picture = Image.new("RGB", (GAP + FRAMES * (SIDE + GAP), 2 * (SIDE + GAP) + CAPTION), "white")
for t, count in enumerate(pruned["kept_per_frame"]):
    left = GAP + t * (SIDE + GAP)
    picture.paste(Image.fromarray(clip[t]), (left, GAP))
    picture.paste(Image.fromarray(faded[t]), (left, SIDE + 2 * GAP))
    caption = f"frame {t}: {count} of {CELLS**2}"
    ImageDraw.Draw(picture).text((left, 2 * (SIDE + GAP) + 4), caption, "black", ImageFont.load_default(14))
picture.save(Path(__file__).parents[1] / "docs" / "evs.png", optimize=True)
