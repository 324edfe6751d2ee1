from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field

from .. import reference
from .._dtypes import Array
from .._errors import InputError
from .._feeds import TensorSpec
from ..graph import Tensor
from ..graph._selection import MAX_TOP_K
from ..reference._audit import Mismatch, audit_beam_search
from ..speculative import beam_search
from ..weights import Drafter, load_drafter, random_drafter
from ..weights._checkpoint import DrafterSizes, read_sizes
from ..weights._embedding import is_hub_name
from ._beams import BeamRecipe
from ._recipe import MAX_VOCAB, MAX_WIDTH, Integer, Verdict, refuse, spec

_MAX_BEAM_LENGTH = 64  # rounds are unrolled, and the builder's time grows faster than their number
_MAX_LAYERS = 64
_MAX_WEIGHTS = 2**33


class BeamSearch(BeamRecipe):
    """Draft beams with a ReDrafter head."""

    name = "beam_search"

    beam_length: Integer = Field(5, ge=2, le=_MAX_BEAM_LENGTH, description="Tokens in a beam, the root included")
    checkpoint: str | None = Field(None, min_length=1, description="The drafter: a folder in Apple's format")
    embedding: str | None = Field(
        None, min_length=1, description="The base model's table: a safetensors file, a model folder or a hub name"
    )
    draft_top_k: Integer = Field(50, description="Candidates in each row, clamped to num_beams..vocab_size")
    log_probs: bool = Field(False, description="Add the output draft_log_probs, which validate_drafts reads")
    random_weights: Integer | None = Field(None, ge=0, description="A seed for random weights, without a checkpoint")
    random_ties: bool = Field(False, description="Make some tokens of a random drafter tie exactly")
    vocab_size: Integer | None = Field(None, ge=1, le=MAX_VOCAB, description="The checkpoint's, or required")
    hidden_size: Integer | None = Field(None, ge=1, le=MAX_WIDTH, description="The checkpoint's, or required")
    exit_dim: Integer | None = Field(None, ge=1, le=2 * MAX_WIDTH, description="The checkpoint's, or 2·hidden_size")
    num_layers: Integer | None = Field(None, ge=0, le=_MAX_LAYERS, description="The checkpoint's, or 2")
    rnn: bool | None = Field(None, description="The checkpoint's, or true. False sums the embeddings")

    @classmethod
    def _shrunk(cls, params: dict[str, Any]) -> dict[str, Any]:
        small = {"random_weights": 0, "random_ties": True, "vocab_size": 1031, "hidden_size": 16, "exit_dim": 24}
        return params if "checkpoint" in params or "embedding" in params else small | params

    @classmethod
    def _exemplified(cls, params: dict[str, Any]) -> dict[str, Any]:
        example = {"random_weights": 0, "vocab_size": 32_000, "hidden_size": 4096}
        return params if "checkpoint" in params else example | params

    @classmethod
    def _anchored(cls, params: dict[str, Any], folder: Path) -> dict[str, Any]:
        anchored = dict(params)
        for key in "checkpoint", "embedding":
            path = params.get(key)
            if path and isinstance(path, str) and not (key == "embedding" and is_hub_name(path, folder)):
                anchored[key] = str(folder / Path(path).expanduser())
        return anchored

    def _completed(self) -> Self:
        super()._completed()
        sizes = self._random_sizes() if self.checkpoint is None else self._checkpoint_sizes(Path(self.checkpoint))
        recipe = self.model_validate(self._params() | sizes._asdict())
        vocab, hidden, width, layers, _ = sizes
        if self.num_beams > vocab:
            raise InputError(f"num_beams is {self.num_beams}, but vocab_size is only {vocab}.")
        if recipe._top_k > MAX_TOP_K:
            raise InputError(f"draft_top_k is {self.draft_top_k}, but TensorRT's limit is {MAX_TOP_K}.")
        if (count := vocab * (hidden + width) + layers * width**2 + 2 * hidden * (hidden + width)) > _MAX_WEIGHTS:
            raise InputError(f"this drafter has about {count:,} weights, but the limit is {_MAX_WEIGHTS:,}.")
        return recipe

    def _random_sizes(self) -> DrafterSizes:
        if self.random_weights is None or self.embedding is not None:
            raise InputError(
                "beam_search needs a drafter. Set checkpoint and embedding, or else "
                "random_weights=SEED with vocab_size and hidden_size."
            )
        if self.vocab_size is None or self.hidden_size is None:
            raise InputError(f"random_weights needs {'hidden_size' if self.vocab_size else 'vocab_size'} as well.")
        layers = 2 if self.num_layers is None else self.num_layers
        width = self.exit_dim or 2 * self.hidden_size
        return DrafterSizes(self.vocab_size, self.hidden_size, width, layers, self.rnn is not False)

    def _checkpoint_sizes(self, checkpoint: Path) -> DrafterSizes:
        if self.random_weights is not None or self.random_ties:
            raise InputError("a checkpoint cannot be combined with random_weights or random_ties.")
        sizes = read_sizes(checkpoint)
        if self.embedding is None:
            raise InputError(
                "a checkpoint holds no embedding table. Set embedding to the base model's: "
                "a safetensors file, a model folder or a hub name."
            )
        for name, stored in sizes._asdict().items():
            if getattr(self, name) not in (None, stored):
                raise InputError(f"{name} is set to {getattr(self, name)}, but is {stored} in {checkpoint}.")
        return sizes

    @property
    def _sizes(self) -> DrafterSizes:
        return DrafterSizes._make(getattr(self, name) for name in DrafterSizes._fields)

    @property
    def _top_k(self) -> int:
        return min(max(self.draft_top_k, self.num_beams), self._sizes.vocab_size)

    @property
    def _options(self) -> dict[str, Any]:
        return self.model_dump(include={"num_beams", "beam_length", "draft_top_k", "log_probs"})

    @cached_property
    def _drafter(self) -> Drafter:
        if self.checkpoint is not None and self.embedding is not None:
            return load_drafter(self.checkpoint, self.embedding, self._float)
        seed = self.random_weights or 0
        return random_drafter(seed, **self._sizes._asdict(), ties=self.random_ties, dtype=self._float)

    def _inputs(self) -> list[TensorSpec]:
        return [spec("hidden", self._float, "batch", self._sizes.hidden_size), spec("token", "int32", "batch")]

    def _outputs(self) -> list[TensorSpec]:
        beams = ("batch", self.num_beams)
        dense = spec("draft_log_probs", self._float, *beams, self.beam_length - 1, self._sizes.vocab_size)
        always = [spec("beams", "int32", *beams, self.beam_length), spec("scores", "float32", *beams)]
        return [*always, dense] if self.log_probs else always

    def _emit(self, **inputs: Tensor) -> Mapping[str, Any]:
        return beam_search(inputs["hidden"], inputs["token"], self._drafter, **self._options)._asdict()

    def _reference(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return reference.beam_search(feeds["hidden"], feeds["token"], self._drafter, **self._options)

    def _sample(self, rng: np.random.Generator, sizes: Mapping[str, int]) -> dict[str, Array]:
        vocab, hidden = self._sizes[:2]
        token = rng.integers(vocab, size=sizes["batch"], dtype=np.int32)
        token[1::8], token[2::8] = vocab - 1, 0
        return {"hidden": rng.standard_normal((len(token), hidden)).astype(self._float), "token": token}

    def _check_values(self, feeds: Mapping[str, Array]) -> None:
        token, vocab = feeds["token"], self._sizes.vocab_size
        refuse("token", token, (token < 0) | (token >= vocab), f"the vocabulary has {vocab} ids, from 0")

    def _review(self, feeds: Mapping[str, Array], outputs: Mapping[str, Array], found: Mismatch) -> Verdict:
        mismatch = audit_beam_search(feeds["hidden"], feeds["token"], self._drafter, self._top_k, outputs)
        return Verdict(mismatch, near_ties=mismatch is None and found.tensor == "beams")
