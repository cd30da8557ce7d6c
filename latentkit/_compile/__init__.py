"""Compilation: the only code that depends on the inner structure of JAX programs."""
