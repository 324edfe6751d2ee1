"""Write an untrained float16 drafter in Apple's format, with an embedding table beside it."""

import argparse
from pathlib import Path

from safetensors.numpy import save_file

from trt_graphs import random_drafter, save_drafter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--vocab-size", type=int, default=32_000)
parser.add_argument("--hidden-size", type=int, default=64)
options = parser.parse_args()

drafter = random_drafter(0, vocab_size=options.vocab_size, hidden_size=options.hidden_size, dtype="float16")
save_drafter(drafter, options.folder)
save_file({"weight": drafter.embedding}, options.folder / "embedding.safetensors")
print(f"Wrote an untrained drafter in Apple's format to {options.folder}")
