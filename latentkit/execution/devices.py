"""Windows that are sharded over the local devices, and summed there in one program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed
from latentkit.execution.windows import Block, Cost, Window, pad_blocks

DEVICE_VALUES = 2**26  # the most values in the working arrays of the windows that an accelerator takes at once
_AXIS = "rows"


class Shards(NamedTuple):
    """The windows, stacked with each device's share in its own memory.

    The leading axes are the device, the turn, and the windows that a device takes at once in a turn.
    """

    mesh: Mesh
    windows: Window

    @classmethod
    def of(cls, windows: list[Window], cost: Cost, on_accelerator: bool) -> "Shards":
        devices = jax.local_devices()
        first = windows[0]
        rows, block = len(first.batch.x), first.block
        per_device = -(-len(windows) // len(devices))
        at_once = 1
        if on_accelerator:
            at_once = int(np.clip(DEVICE_VALUES // (rows * cost.width(first.batch.x.shape[1])), 1, per_device))
            if block.rows and first.edges is None:
                block = Block(rows, False)  # one block for a window, since only a large kernel pays for its launch
        if block != first.block:
            pad_blocks(windows[-1].batch, int(windows[-1].extent.stop), rows)
        mesh = Mesh(np.array(devices), (_AXIS,))
        shape = (len(devices), -(-per_device // at_once), at_once)
        filled = [each._replace(block=block) for each in windows]
        filled += [_without_rows(filled[0])] * (int(np.prod(shape)) - len(filled))

        def placed(*leaves: Any) -> jax.Array:
            def share(index: Any) -> np.ndarray:
                own = np.arange(len(leaves)).reshape(shape)[index[0]]
                return np.stack([leaves[i] for i in own.ravel()]).reshape(*own.shape, *np.shape(leaves[0]))

            sharding = NamedSharding(mesh, PartitionSpec(_AXIS))
            return jax.make_array_from_callback((*shape, *np.shape(leaves[0])), sharding, share)

        with jax.enable_x64(True):
            return cls(mesh, jax.tree.map(placed, *filled))

    def sum(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The sum of `function(window, *arguments)` over the windows."""
        total = compiled(_sum_over_devices)(Packed.of((self.mesh, function)), self.windows, *arguments)
        return jax.tree.map(np.asarray, total)


def _without_rows(window: Window) -> Window:
    """A window with no real rows, to fill the last turn."""
    extent = jax.tree.map(lambda _: window.extent.first, window.extent)
    return window._replace(batch=window.batch._replace(extent=extent))


def _sum_over_devices(static: Packed, shards: Window, *arguments: Any) -> Any:
    mesh, function = static.unpack()

    def on_device(own: Window, *arguments: Any) -> Any:
        def turn(windows: Window) -> Any:
            if len(windows.batch.x) == 1:
                return function(jax.tree.map(lambda leaf: leaf[0], windows), *arguments)
            return _total(jax.vmap(lambda window: function(window, *arguments))(windows))

        return jax.lax.psum(_total(jax.lax.map(turn, jax.tree.map(lambda leaf: leaf[0], own))), _AXIS)

    specs = PartitionSpec(_AXIS), *[PartitionSpec()] * len(arguments)
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
    return sharded(shards, *arguments)


def _total(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), tree)
