"""Adding plugin layers, and remembering which libraries a network then needs."""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ._dims import Size
from ._operands import graph_of
from ._tensor import Tensor


class Library(NamedTuple):
    path: Path
    sha256: str


# By network. The plugins are held too, since Python owns them and the builder calls them later.
_plugins: weakref.WeakKeyDictionary[Any, list[tuple[Any, Library]]] = weakref.WeakKeyDictionary()


def add_plugin(plugin: Any, library: Library, inputs: Sequence[Tensor], shape: Sequence[Size]) -> Tensor:
    """The output of an `IPluginV3` from `library`. `shape` supplies the names of its dynamic axes."""
    graph = graph_of(*inputs)
    layer = graph.network.add_plugin_v3([tensor.trt for tensor in inputs], [], plugin)
    _plugins.setdefault(graph.network, []).append((plugin, library))
    return graph._emit(layer, shape, *inputs)


def libraries_of(network: Any) -> list[Library]:
    """The libraries that `add_plugin` has used in `network`."""
    return list(dict.fromkeys(library for _, library in _plugins.get(network, [])))
