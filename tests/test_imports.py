"""Modules import only from their own layer and lower ones, and the light ones import no heavy library."""

import ast
import subprocess
import sys
from importlib.util import resolve_name

import pytest
from server_process import REPOSITORY_ROOT
from tiny_models import create_tiny_checkpoint

from clearhead_service.llm import AsyncLLM
from clearhead_service.settings import Settings

# Lowest first. A module belongs to the longest prefix that matches it.
MODEL_LAYERS = [
    "disk_cache errors params upload",
    "config interventions pooled_heads",
    "runner.input_batch capture",
    "models",
    "loader",
    "backends.base",
    "models.stack models.encoder_outputs",
    "models.transformer",
    "runner",
    "backends",
]
SERVICE_LAYERS = [
    "errors hosts metrics resources",
    "settings protocol heads.names heads.pruning_file",
    "limits text",
    "engine grammar",
    "processing",
    "llm",
    "api client",
    "heads ray_serve",
    "cli __main__",
]
RANKS = {
    f"{package}.{name}": rank
    for rank, (package, names) in enumerate(
        [("clearhead_model", names) for names in MODEL_LAYERS]
        + [("clearhead_service", names) for names in SERVICE_LAYERS]
    )
    for name in names.split()
}
WEB_LIBRARIES = {"fastapi", "starlette", "uvicorn"}
SLOW_MODULES = {"numba.np.linalg", "sympy", "torch._dynamo", "transformers.models", "triton"}


def find_prefix(module):
    return max((prefix for prefix in RANKS if f"{module}.".startswith(f"{prefix}.")), key=len, default=None)


def list_imports():
    """Yield each source module with each dotted name that it imports, also inside functions."""
    for root in "model", "service":
        for path in sorted((REPOSITORY_ROOT / root).glob("clearhead_*/**/*.py")):
            *package, name = path.relative_to(REPOSITORY_ROOT / root).with_suffix("").parts
            module = ".".join([*package, name])
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import):
                    yield from ((module, alias.name) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    source = resolve_name("." * node.level + (node.module or ""), ".".join(package))
                    yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def test_modules_import_only_from_lower_layers():
    imports = [(module, name) for module, name in list_imports() if name.startswith("clearhead")]
    assert len(imports) > 500
    assert [pair for pair in imports if not all(map(find_prefix, pair))] == []
    violations = [
        (module, name)
        for module, name in imports
        if find_prefix(module) != find_prefix(name) and RANKS[find_prefix(name)] > RANKS[find_prefix(module)]
    ]
    assert violations == []


def test_only_the_api_imports_web_libraries():
    importers = {find_prefix(module) for module, name in list_imports() if name.partition(".")[0] in WEB_LIBRARIES}
    assert importers == {"clearhead_service.api", "clearhead_service.ray_serve"}


@pytest.mark.parametrize(
    ("modules", "excluded"),
    [
        ("clearhead, clearhead_service.cli, clearhead_service.protocol.openai", {"torch", "transformers"}),
        ("clearhead_model.config, clearhead_model.params, clearhead_model.interventions", {"torch", "transformers"}),
        ("clearhead_service.engine.async_engine", {"pydantic", *WEB_LIBRARIES}),
    ],
)
@pytest.mark.slow
def test_module_does_not_load_excluded_libraries(modules, excluded):
    script = f"import sys, {modules}; print(*sys.modules)"
    assert not excluded & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.slow
def test_second_start_does_not_load_slow_modules(tmp_path):
    model = str(create_tiny_checkpoint(tmp_path))
    AsyncLLM(Settings(model=model, device="cpu", threads=1))  # fills the caches of kernels and metadata
    script = (
        "import sys; from clearhead_service.api.server import Settings, create_server_app; "
        "create_server_app(Settings(model=sys.argv[1], device='cpu', threads=1)); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, model], text=True).split()
    assert not SLOW_MODULES.intersection(modules)
