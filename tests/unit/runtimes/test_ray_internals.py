"""Ray's private names: all that internals.py uses still exist, and no other module uses any."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import raydata_feed
from raydata_feed.runtimes.ray import internals

INTERNALS = Path(internals.__file__)
OTHERS = sorted(set(Path(raydata_feed.__file__).parent.rglob("*.py")) - {INTERNALS})

# Each is module:attribute, with the keywords that it must take.
NAMES = {
    "ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled": "create_token_if_missing",
    "ray._private.node:Node": "head shutdown_at_exit spawn_reaper ray_init_cluster",
    "ray._private.node:Node.gcs_address": "",
    "ray._private.node:Node.is_head": "",
    "ray._private.node:Node.start_api_server": "",
    "ray._private.parameter:RayParams": "temp_dir session_name plasma_store_socket_name raylet_socket_name no_monitor "
    "dashboard_agent_listen_port resources _system_config",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": "",
    "ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "",
    "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV": "",
    "ray._private.services:find_gcs_addresses.cache_clear": "",
    "ray._private.utils:set_sigterm_handler": "",
    "ray._private.worker:_global_node": "",
    "ray._private.worker:global_worker": "",
    "ray._private.worker:logger": "",
    "ray._raylet:CoreWorker.get_owner_address": "",
    "ray.core.generated.common_pb2:Address": "",
    "ray.job_config:JobConfig": "_py_driver_sys_path",
    "ray.train._internal.session:get_session": "",
    "ray.train.v2.api.train_fn_utils:get_context": "",
    "ray.util.scheduling_strategies:NodeAffinitySchedulingStrategy": "_spill_on_unavailable",
}
OF_A_HANDLE = ("_actor_id", "_ray_actor_creation_function_descriptor", "__ray_ready__")
# Private names of others than Ray that the package uses on objects that are not its own.
NOT_RAYS = {"_replace", "_make", "_fields", "_asdict", "_exit", "_current_frames", "_get_default_store"}
PRIVATE_MODULE = re.compile(r"ray(\.\w+)*\.(_[a-z]\w*|generated|v2)(\.\w+)*")


def is_private(name):
    return bool(re.match(r"_[a-zA-Z]|__ray", name))


def own_names(trees):
    """What the package itself defines or assigns to `self`."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.arg(name):
                names.add(name)
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
    return names


def private_names(tree):
    """The private modules of Ray, and the private attributes and keywords of anything, that code names."""
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                found.update(filter(PRIVATE_MODULE.fullmatch, (alias.name for alias in aliases)))
            case ast.ImportFrom(module, aliases):
                found.update(filter(PRIVATE_MODULE.fullmatch, (f"{module}.{alias.name}" for alias in aliases)))
            case ast.Constant(str(text)) if PRIVATE_MODULE.fullmatch(text):
                found.add(text)
            case (
                ast.Attribute(attr=name)
                | ast.keyword(str(name))
                | ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_])
            ) if is_private(name):
                found.add(name)
    return found


def has_gone(name, keywords):
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return [name]
    return [f"{name}({word}=)" for word in keywords.split() if word not in inspect.signature(found).parameters]


@pytest.mark.parametrize("package", ["core", pytest.param("train", marks=pytest.mark.slow)])
def test_ray_has_every_name(package):
    names = [name for name in NAMES if name.startswith("ray.train") == (package == "train")]
    # In another process, since importing Ray Train changes how pyarrow reads tensors.
    code = f"from {Path(__file__).stem} import *; print(*(gone for n in {names} for gone in has_gone(n, NAMES[n])))"
    path = f"import sys; sys.path.append({str(Path(__file__).parent)!r})"
    result = subprocess.run([sys.executable, "-c", f"{path}; {code}"], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (0, []), result.stderr


def test_a_name_that_has_gone_is_named():
    assert has_gone("json:nothing", "") == ["json:nothing"]
    assert has_gone("json.nothing:loads", "") == ["json.nothing:loads"]
    assert has_gone("json:loads", "cls nothing") == ["json:loads(nothing=)"]


def test_a_ray_actors_handle_has_every_name(ray_cluster):
    import ray

    @ray.remote(num_cpus=0)
    class Empty:
        pass

    actor = Empty.remote()
    assert not [name for name in OF_A_HANDLE if not hasattr(actor, name)]
    assert internals.class_name_of(actor).endswith("Empty")


def test_the_lists_hold_every_name_in_use():
    listed = set(re.findall(r"\w+", " ".join([*NAMES, *NAMES.values(), *OF_A_HANDLE])))
    used = private_names(ast.parse(INTERNALS.read_text()))
    assert not [name for name in used if not listed.issuperset(name.split("."))]


def test_no_other_module_uses_a_private_name():
    trees = {path: ast.parse(path.read_text()) for path in OTHERS}
    allowed = own_names(trees.values()) | NOT_RAYS
    near_ray = [path for path in OTHERS if re.search(r"\bray\b", f"{path.parent.name} {path.read_text()}")]
    assert len(near_ray) > 15
    assert not {str(path): names for path in near_ray if (names := private_names(trees[path]) - allowed)}


@pytest.mark.parametrize(
    "code",
    [
        "import ray._private.worker",
        "from ray import _raylet",
        "from ray.core.generated import common_pb2",
        "sys.modules.get('ray.train._internal.session')",
        "ray._private.worker",
        "actor._actor_id",
        "actor.__ray_terminate__.remote()",
        "getattr(actor, '_actor_id')",
        "ray.init(_temp_dir='a')",
    ],
)
def test_each_way_to_use_one_is_seen(code):
    assert private_names(ast.parse(code))


def test_importing_the_package_does_not_import_ray():
    code = f"import sys, raydata_feed, {internals.__name__}; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
