import collections
import signal

import jax
import numpy as np
import pytest
import shapes  # noqa: F401  # it must come before latentkit

from latentkit._compile import runtime
from latentkit.cli import commands as cli

jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_configure(config):
    """Most of the tests' time is compiling, and many compile the same programs."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `matrix(every=n)`, CI runs every nth case. The others become studies."""
    seen = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("matrix"):
            if seen[item.function] % marker.kwargs["every"]:
                item.add_marker("study")
            seen[item.function] += 1


@pytest.fixture
def interruptible():
    """Lets Ctrl-C raise KeyboardInterrupt. A job started in the background inherits that the signal is ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def rng():
    """A test's own generator, so that its data does not depend on which tests ran before."""
    return np.random.default_rng(1)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, after writing any `file` as data.csv, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_set_up_jax", lambda: None)

    def command(*arguments, file=None):
        if file is not None:
            (tmp_path / "data.csv").write_bytes(file.encode() if isinstance(file, str) else file)
        cli.app(list(map(str, arguments)), result_action="return_value")
        return capsys.readouterr().out

    return command


@pytest.fixture
def compilations():
    """A list that grows by one name for each program that JAX compiles."""
    names = []
    if runtime._programs.size > runtime._Programs.BUDGET / 2:  # else they might be dropped in the middle of the test
        runtime._programs = runtime._Programs()

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
