import gc
import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from server_process import Server, load_reference

import clearhead_model.loader.hub  # noqa: F401 (it limits the timeout of transformers' downloads too)
from clearhead_service.resources import limit_primitive_caches, trim_heap

# No shrinking: Hypothesis keeps the traceback of every failing attempt, whose frames hold whole attention maps.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
limit_primitive_caches()

MAX_RUNNING_SERVERS = 2  # each uses about 1 GB

if not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def serve():
    """`serve(model, *flags)` returns a client of a real server process, which tests with the same arguments share.

    Starting a server beyond MAX_RUNNING_SERVERS stops the least recently requested one and closes its client.
    """
    servers = OrderedDict()

    def get_client(*arguments):
        if arguments not in servers:
            if len(servers) == MAX_RUNNING_SERVERS:
                servers.popitem(last=False)[1].stop()
            servers[arguments] = Server(*arguments)
        servers.move_to_end(arguments)
        return servers[arguments].client

    yield get_client
    for server in servers.values():
        server.stop()


@pytest.fixture(scope="module", autouse=True)
def release_memory():
    """Free each module's models when it ends."""
    yield
    load_reference.cache_clear()
    gc.collect()
    trim_heap()


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory):
    """A server process of a tiny checkpoint, whose directory is `.model`."""
    from tiny_models import create_tiny_checkpoint

    model = create_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
    with Server(model, "--threads", 1) as server:
        server.model = model
        yield server


@pytest.fixture(scope="session")
def architecture_directories(tmp_path_factory):
    """A tiny checkpoint per architecture, with weights that are exact in bfloat16. Mistral's has a sliding window."""
    from tiny_models import ARCHITECTURES, create_tiny_checkpoint

    config_overrides = {"mistral": {"sliding_window": 70}}
    return {
        name: Path(
            create_tiny_checkpoint(
                tmp_path_factory.mktemp(name), name, dtype=torch.bfloat16, **config_overrides.get(name, {})
            )
        )
        for name in ARCHITECTURES
    }


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked exhaustive")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "xdist_group: declared here too, for runs without pytest-xdist")
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    config.addinivalue_line("markers", "slow: takes over 3 s or uses the serve fixture; make test-fast deselects it")
    config.addinivalue_line("markers", "bit_exact: needs the CPU kernels, so CLEARHEAD_KERNELS=torch skips it")


@pytest.hookimpl(tryfirst=True)  # -m and pytest-xdist read the markers in the same hook
def pytest_collection_modifyitems(items):
    """Mark the tests that use `serve` as slow, and assign the xdist groups.

    Each module runs on one worker. All modules that use `serve` share a worker, so only that worker starts its servers.
    """
    serving_paths = {item.path for item in items if "serve" in item.fixturenames}
    for item in items:
        if "serve" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.xdist_group("serve" if item.path in serving_paths else item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("exhaustive"):
        pytest.skip("needs --exhaustive")
    if item.get_closest_marker("bit_exact") and os.environ.get("CLEARHEAD_KERNELS") == "torch":
        pytest.skip("needs the CPU kernels")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
