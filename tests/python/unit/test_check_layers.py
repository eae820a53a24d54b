"""`scripts/check_layers.py` finds each kind of breach in small made-up packages, and no other."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "scripts/check_layers.py"))
FOR_TYPES = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    "


@pytest.fixture
def check(tmp_path):
    """Writes these files, and an `__init__.py` in each folder. Returns the script's complaints."""

    def write_and_check(files):
        for name, source in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            for folder in Path(name).parents:
                (tmp_path / folder / "__init__.py").touch()
            path.write_text(source)
        return SCRIPT["check"](tmp_path)

    return write_and_check


def test_imports_of_lower_layers_and_of_other_packages_are_fine(check):
    files = {
        "_base/say.py": "import os\nfrom monarch import _native",
        "actor/_mesh.py": "from monarch._base.say import say\nfrom json._hidden import _name",
        "actor/__init__.py": "from monarch.actor._mesh import Mesh",
        "ft/_run.py": "from monarch.actor import Mesh",
    }
    assert check(files) == []


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("import monarch.ft", 1),
        ("from monarch import ft", 1),
        ("from monarch.ft import run", 1),
        ("from ..ft import run", 1),
        ("def late():\n    import monarch.ft", 2),
        (FOR_TYPES + "import monarch.ft", 3),
    ],
)
def test_an_import_of_a_higher_layer_is_found_in_every_form(check, source, line):
    complaints = check({"actor/_mesh.py": source, "ft/_run.py": ""})
    assert complaints == [f"actor/_mesh.py:{line}: actor imports ft, which is a higher layer"]


def test_a_package_must_be_in_the_list_of_layers(check):
    complaints = check({"newcomer/a.py": "import monarch.actor", "actor/_mesh.py": ""})
    assert complaints == ["newcomer/a.py:1: newcomer is not in the list of layers"]


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("from monarch.actor._mesh import Mesh", "actor._mesh"),
        ("from monarch.actor import _mesh", "actor._mesh"),
        ("from monarch.actor.config import _switch", "actor.config._switch"),
        ("from monarch.ft._step import _helper", "ft._step._helper"),
    ],
)
def test_a_private_name_belongs_to_the_package_or_module_that_holds_it(check, source, private):
    files = {"actor/_mesh.py": "", "actor/config.py": "", "ft/_step.py": "", "ft/_run.py": source}
    assert check(files) == [f"ft/_run.py:1: {private} is private"]


def test_a_cycle_through_an_import_inside_a_function_is_found(check):
    files = {"ft/a.py": "from monarch.ft import b", "ft/b.py": "def f():\n    from . import a"}
    assert check(files) in (["ft: a cycle: a -> b -> a"], ["ft: a cycle: b -> a -> b"])


def test_imports_for_types_may_form_a_cycle_within_one_folder(check):
    assert check({"ft/a.py": "from . import b", "ft/b.py": FOR_TYPES + "from . import a"}) == []


def test_the_else_branch_of_a_guard_for_types_counts(check):
    source = FOR_TYPES + "pass\nelse:\n    from . import a"
    [complaint] = check({"ft/a.py": "from . import b", "ft/b.py": source})
    assert complaint.startswith("ft: a cycle")


@pytest.mark.parametrize("guard", ["", FOR_TYPES])
def test_folders_form_a_cycle_even_if_their_modules_do_not(check, guard):
    files = {
        "ft/left/a.py": "from monarch.ft.right import a",
        "ft/left/b.py": "",
        "ft/right/a.py": "",
        "ft/right/b.py": guard + "from monarch.ft.left import b",
    }
    [complaint] = check(files)
    assert complaint.startswith("ft: a cycle") and "left" in complaint and "right" in complaint


def test_a_folder_may_have_only_so_many_files(check):
    most = SCRIPT["FILES_MAX"]
    assert check({f"ft/m{number}.py": "" for number in range(most - 1)}) == []
    assert check({"ft/one_more.py": ""}) == [f"ft: {most + 1} files, but at most {most} may be"]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "_dynamo"),
        ("from torch._C import Store", "_C"),
        ("from torch.utils import _pytree as pytree", "_pytree"),
        ("import torch; torch._foreach_zero_([])", "_foreach_zero_"),
        ("import torch.nn; torch.nn.modules._hooks.clear()", "_hooks"),
        ("import torch.distributed as dist; dist.c10d._world", "_world"),
        ("from torch import Tensor; Tensor._make_subclass", "_make_subclass"),
        ("def f(tensors): return tensors[0]._version", "_version"),
        ("def f(module): return vars(module)['_buffers']", "_buffers"),
        ("def f(module): return module._buffers", "_buffers"),
    ],
)
def test_only_one_package_may_use_torchs_private_api(check, source, name):
    known = "def f(tensor, module): return tensor._version, getattr(module, '_buffers')"
    complaints = check({"_torch/known.py": known, "ft/a.py": source})
    assert complaints == [f"ft/a.py:1: {name} is private to torch, so only _torch may use it"]
    assert check({"_torch/more.py": source, "ft/a.py": ""}) == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch.__version__, torch.Tensor.add_",
        "def f(self, other): return self._version, super()._version, other._ours",
        "def _version(): pass",
        "import torchvision._internal",
    ],
)
def test_private_names_that_are_not_torchs_are_fine(check, source):
    assert check({"_torch/known.py": "def f(t): return t._version", "ft/a.py": source}) == []


def test_a_name_that_is_also_ours_is_allowed_only_in_its_folder(check):
    source = "def f(value): return value._values, value._replace()"
    [complaint] = check({"_torch/known.py": source, "actor/_a.py": source, "ft/a.py": source})
    assert complaint.startswith("ft/a.py:1: _values is private")
