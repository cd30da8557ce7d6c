"""One EM engine in JAX for latent-variable models.

`__init__.pyi` lists the public names. Each loads on first use, so that importing the package, or asking the command
line for help, does not import JAX.
"""

import lazy_loader

# Importing `forking` lets it see a fork that comes before any other name is used.
from latentkit._util import forking as _forking  # noqa: F401
from latentkit._util.version import VERSION as __version__  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
