import ast
import os
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fedmeta"
PLAIN = ["data", "models", "learning", "adapters", "attacks", "evaluation"]
FRAMEWORKS = ["flwr", "ray", "hydra", "omegaconf"]
LIBRARIES = ["privacy", "transparency", "release", "tables", "pages"]
LAYERS = [
    *PLAIN,
    *["federation", "config", "storage", "reports", "runtime", "experiment", "api"],
    *["deployment", "cli"],
]
FORBIDDEN = {name: LAYERS[n + 1 :] for n, name in enumerate(LAYERS)}
FORBIDDEN |= {name: [*FRAMEWORKS, *FORBIDDEN[name]] for name in PLAIN}
FORBIDDEN |= {name: [*FRAMEWORKS, "torch", *LAYERS] for name in LIBRARIES}
FORBIDDEN["core"] = [*LAYERS]
FORBIDDEN["federation.server"] = ["federation.clients", "attacks"]  # it knows no one's role
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")
}


@cache
def nodes(path):
    """Return a file's imports and calls, inside functions and for type checking too."""
    kinds = ast.Import | ast.ImportFrom | ast.Call
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(name):
    """Return the file of ours that an imported name comes from, as its dotted parts."""
    parent = name.rpartition(".")[0]
    candidates = [name, f"{name}.__init__", parent, f"{parent}.__init__"]
    return next((each.split(".") for each in candidates if each in MODULES), None)


def python(*arguments, **options):
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def loaded_by(modules):
    return set(python("-c", f"import sys, {', '.join(modules)}; print(*sys.modules)").split())


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_one_way(package):
    paths = [path for name, path in MODULES.items() if name.startswith(f"fedmeta.{package}.")]
    assert paths
    forbidden = tuple(f"{name}." for name in FORBIDDEN[package])
    for path in paths:
        used = [f"{name.removeprefix('fedmeta.')}." for name in imports(path)]
        assert not [name for name in used if name.startswith(forbidden)], path


def test_no_modules_or_packages_import_each_other_in_a_circle():
    """Among the children of each package, a subpackage counts as one."""
    graph = defaultdict(set)
    for name, path in MODULES.items():
        source = name.split(".")
        for target in filter(None, map(module_of, imports(path))):
            depth = len(os.path.commonprefix([source, target])) + 1  # noqa: RUF071 (of lists)
            if source != target:
                graph[".".join(source[:depth])].add(".".join(target[:depth]))
    assert "fedmeta.learning.accel.base" in graph["fedmeta.learning.accel.cpu"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle


@pytest.mark.slow
def test_the_learning_code_loads_no_framework_even_indirectly():
    names = [name for name in MODULES if name.split(".")[1] in PLAIN and "__" not in name]
    assert not loaded_by(names) & set(FRAMEWORKS)


def test_finding_the_components_loads_nothing_heavy():
    heavy = {"flwr", "ray", "torch", "numba", "scipy", "matplotlib"}
    code = "import sys, fedmeta.extend; from fedmeta.config.compose import compose_run"
    assert not set(python("-c", f"{code}; compose_run([]); print(*sys.modules)").split()) & heavy


def test_the_libraries_stand_alone_and_load_when_first_named():
    code = "import sys, fedmeta; fedmeta.privacy.Laplace, fedmeta.transparency.optimal_rule"
    loaded = set(python("-c", f"{code}; print(*sys.modules)").split())
    assert not loaded & {*FRAMEWORKS, "torch", "numba", "matplotlib", "opendp"}


def test_help_loads_nothing_heavy():
    assert not loaded_by(["fedmeta.cli.commands"]) & {*FRAMEWORKS, "numpy", "torch"}


def test_one_module_holds_flowers_internals():
    package = ROOT / "fedmeta"
    used = {path.relative_to(package): list(imports(path)) for path in package.rglob("*.py")}
    public = ("flwr.app.", "flwr.clientapp.", "flwr.serverapp.")
    private = {
        file.parent.name
        for file, names in used.items()
        if any(name.startswith("flwr") and not name.startswith(public) for name in names)
    }
    assert private == {"flower_internals"}


def test_no_module_unpickles():
    for path in MODULES.values():
        assert not [name for name in imports(path) if re.search("pickle|joblib|shelve", name)], path
        for call in (node for node in nodes(path) if isinstance(node, ast.Call)):
            if getattr(call.func, "attr", None) in ("load", "read_pickle"):
                said = ast.unparse(call)
                assert not re.search(r"torch\.load|read_pickle|allow_pickle=(?!False)", said), path


def test_flowers_telemetry_is_off_unless_asked_for():
    code = "import fedmeta, os; print(os.environ['FLWR_TELEMETRY_ENABLED'])"
    clean = {key: value for key, value in os.environ.items() if not key.startswith("FLWR")}
    assert python("-c", code, env=clean).strip() == "0"
    assert python("-c", code, env=clean | {"FLWR_TELEMETRY_ENABLED": "1"}).strip() == "1"


@pytest.mark.slow
def test_a_wheel_runs_from_any_folder(tmp_path, smoke, finished):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    python("-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    options["env"]["FEDMETA_CACHE"] = str(tmp_path / "cache")
    conf = python("-c", "from fedmeta.config.overrides import CONF; print(CONF)", **options)
    assert conf.strip() == str(site / "fedmeta" / "conf")
    python(site / "bin" / "fedmeta", "deploy", "init", "kits", "--host", "localhost", **options)
    assert (tmp_path / "kits" / "client-2" / "fedmeta-client.service").exists()
    assert finished.weights_sha256 in python(site / "bin" / "fedmeta", "run", *smoke, **options)


def test_no_method_knows_the_kernels():
    kinds = "adapters", "attacks", "learning.algorithms", "federation.defenses"
    methods = [p for name, p in MODULES.items() if name.removeprefix("fedmeta.").startswith(kinds)]
    assert len(methods) > 50
    for path in methods:
        assert not [name for name in imports(path) if ".accel." in name or ".fused." in name], path


@pytest.mark.parametrize(
    "name", ["Adapter", "Algorithm", "Attack", "Defense", "ReptileStrategy", "Trigger"]
)
def test_each_base_is_defined_once(name):
    assert sum(f"\nclass {name}(" in path.read_text() for path in MODULES.values()) == 1
