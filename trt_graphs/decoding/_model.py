"""A Hugging Face causal model that reads trees, with a KV cache that keeps only the accepted path."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from .._dtypes import Array
from .._errors import InputError

_UNLIMITED = 2**30
_ATTENTION_WINDOWS = ("sliding_window", "attention_chunk_size")


class Rows(NamedTuple):
    """What the model gives for each live node, with requests back to back. Both are PyTorch tensors."""

    logits: Any  # [N, V]
    hidden: Any  # [N, H], after the final norm


class TargetModel:
    """A transformers `model` and its `tokenizer`. One thread may use it at a time.

    Wrapping a model proves, on a small tree, that it obeys the mask, the positions and the compacted cache.
    """

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        config = model.config.get_text_config()
        if config.is_encoder_decoder or model.get_output_embeddings() is None:
            raise self._undrivable("it is not a decoder-only language model")
        if "local" in getattr(config, "attention_layers", ()):
            raise self._undrivable("its local attention counts cache rows, not positions")
        self.vocab_size, self.hidden_size = model.get_output_embeddings().weight.shape
        self.context_length = _context_length(config)
        # transformers is renaming this argument.
        self._cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._probe()

    @classmethod
    def load(cls, name: str) -> TargetModel:
        """A model from the hub or a folder: on the GPU in its own type, or else on the CPU in float32."""
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise ValueError(f"its type, {config.model_type}, is not a decoder-only language model.")
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # the hub's client, the file formats and each architecture have their own
            raise InputError(f"cannot load the model '{name}' from a folder or the hub: {_first_line(error)}") from None
        return cls(model.to(device), tokenizer)

    @property
    def embedding(self) -> Array:
        """The [V, H] token embeddings, which a drafter reads."""
        return np.asarray(self.model.get_input_embeddings().weight.detach().float().cpu().numpy())

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens that end a text, by the model's generation config."""
        tokens = self.model.generation_config.eos_token_id
        return [tokens] if isinstance(tokens, int) else list(tokens or [])

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """The tokens of a prompt: plain text, or with `chat`, a user's message in the model's template."""
        if chat and not self.tokenizer.chat_template:
            raise InputError(f"{self.model.name_or_path} has no chat template. Give it plain text.")
        if chat:
            message = {"role": "user", "content": text}
            text = self.tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        return list(self.tokenizer(text, add_special_tokens=not chat, verbose=False).input_ids)

    def decode(self, tokens: Sequence[int], *, after: Sequence[int] = ()) -> str:
        """The text that `tokens` add `after` a prompt. Some tokenizers drop a leading space from tokens alone."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, whole = (self.tokenizer.decode(ids, **options) for ids in (list(after), [*after, *tokens]))
        return str(whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(tokens, **options))

    def check_prompt(self, tokens: Sequence[int], what: str = "the prompt") -> None:
        """Refuse a prompt that the model cannot continue."""
        if not 0 < len(tokens) < self.context_length:
            raise InputError(
                f"{what} has {len(tokens)} tokens, but must have 1 to {self.context_length - 1}: "
                f"the model's context length is {self.context_length}."
            )
        for token in tokens:
            if not isinstance(token, int | np.integer) or not 0 <= token < self.vocab_size:
                raise InputError(f"{what} holds {token!r}, but token ids run from 0 to {self.vocab_size - 1}.")

    def read_prompts(self, prompts: Sequence[Sequence[int]]) -> Rows:
        """Start a new cache that holds `prompts`, and give the row of each one's last token."""
        self._cache = transformers.DynamicCache()
        self._cached = np.array([len(prompt) for prompt in prompts])
        column = np.arange(self._cached.max())
        tokens = np.array([[*prompt, *[0] * (len(column) - len(prompt))] for prompt in prompts])
        # Padding lies to the right, where the model's own causal mask hides it.
        return self._forward(tokens, np.tile(column, (len(prompts), 1)), None, column == self._cached[:, None] - 1)

    def read_trees(self, tokens: Array, positions: Array, mask: Array, lengths: Array) -> Rows:
        """Read trees, as `beams_to_tree` gives them. Their rows wait behind the cache until `keep` is called."""
        width = lengths.max()
        self._tree_start = self._cached.max()
        sees_cache = np.arange(self._tree_start) < self._cached[:, None, None]
        sees = np.concatenate([sees_cache.repeat(width, 1), mask[:, :width, :width]], 2)
        # Drafts past the context's end need some position, though the budget keeps them out of the text.
        positions = np.minimum(positions[:, :width], self.context_length - 1)
        return self._forward(tokens[:, :width], positions, sees, np.arange(width) < lengths[:, None])

    def keep(self, path: Array) -> None:
        """Move the rows of the nodes in `path` [B, P], padded with -1, to the end of each request's cache."""
        request, depth = np.nonzero(path >= 0)
        source, destination = self._tree_start + path[request, depth], self._cached[request] + depth
        self._cached = self._cached + (path >= 0).sum(1)
        for layer in self._cache.layers:
            for rows in layer.keys, layer.values:
                rows[request, :, destination] = rows[request, :, source]
            layer.keys, layer.values = (rows[:, :, : self._cached.max()] for rows in (layer.keys, layer.values))

    def _forward(self, tokens: Array, positions: Array, sees: Array | None, wanted: Array) -> Rows:
        device, dtype = self.model.device, self.model.dtype
        mask = None
        if sees is not None:  # additive, since eager attention misreads a boolean mask
            mask = torch.zeros(sees.shape, dtype=dtype).masked_fill(torch.tensor(~sees), torch.finfo(dtype).min)
            mask = mask[:, None].to(device)
        hidden = []

        # The head's input is the hidden state that a drafter reads, and only wanted rows need logits.
        def select(head: Any, inputs: tuple[Any, ...]) -> Any:
            hidden.append(inputs[0][torch.tensor(wanted, device=device)])
            return hidden[0][None]

        with torch.no_grad(), self.model.get_output_embeddings().register_forward_pre_hook(select):
            output = self.model(
                input_ids=torch.tensor(tokens, dtype=torch.long, device=device),
                position_ids=torch.tensor(positions, dtype=torch.long, device=device),
                attention_mask=mask,
                use_cache=True,
                **{self._cache_keyword: self._cache},
            )
        return Rows(output.logits[0], hidden[0])

    def _probe(self) -> None:
        """Reach one text through a tree with a wrong branch and a padded cache, and compare it with a plain read."""
        a, b, c, d, wrong = (int(token) for token in np.linspace(0, self.vocab_size - 1, 7)[1:6])
        branch = np.eye(6, dtype=bool)
        branch[:, 0] = True
        ones = np.ones((2, 1), int)
        try:
            plain = self.read_prompts([[a, b, c, d]]).logits[0].float()
            self.read_prompts([[a], [wrong] * 6])
            tokens, positions = np.array([b, *[wrong] * 4, c]), np.array([1, 2, 2, 2, 2, 2])
            self.read_trees(ones * tokens, ones * positions, np.stack([branch, branch]), ones[:, 0] * 6)
            self.keep(ones * [0, 5])
            drafted = self.read_trees(ones * d, ones * 3, ones[..., None] > 0, ones[:, 0]).logits[0].float()
        except Exception as error:  # each architecture objects in its own way
            raise self._undrivable(
                f"it does not take a tree mask and a plain KV cache ({_first_line(error)})"
            ) from None
        tolerance = max(1e-3, 32 * torch.finfo(self.model.dtype).eps) * plain.abs().max()
        if not (plain - drafted).abs().max() <= tolerance:
            raise self._undrivable("it gives other logits for a tree than for plain text")

    def _undrivable(self, reason: str) -> InputError:
        return InputError(f"{type(self.model).__name__} cannot decode speculatively: {reason}.")


def silence_transformers() -> None:
    """Keep its progress bars and advice off the terminal, where an error is one message."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _context_length(config: Any) -> int:
    """How far the model attends to every token in one way. We apply no window, so one ends the context."""
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", *_ATTENTION_WINDOWS)]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # it changes every frequency past this point
        limits.append(rope.get("original_max_position_embeddings"))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=_UNLIMITED)


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
