"""Raising an error in a forked child. JAX's threads do not survive a fork, so it would wait for them for ever."""

import os
import sys

_forked = False


def _after_fork() -> None:
    """Note whether JAX had started. It has no public way to ask that without starting it."""
    global _forked
    bridge = sys.modules.get("jax._src.xla_bridge")
    _forked = bool(getattr(bridge, "_backends", None))


def refuse_if_forked() -> None:
    if _forked:
        raise RuntimeError(
            "This process was forked from one in which JAX had already run, and JAX cannot run in such a process. "
            'Start the workers by spawn: multiprocessing.get_context("spawn"), or joblib\'s default backend.'
        )


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)
