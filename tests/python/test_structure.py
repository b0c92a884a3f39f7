"""The package's shape: its layers, what it links, and what a debugger sees."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
import traceback
from pathlib import Path

import isotrain
import pytest
from helpers import Small, in_order

PACKAGE = Path(isotrain.__file__).parent
LAYERS = [
    "_native",
    "_base",
    "_device",
    "_distributed",
    "_state",
    "_data",
    "_kernels",
    "_parallel",
    "_optim",
    "_weights",
    "_runner",
    "_openmmlab",
    "mmengine",
    "_doctor",
]


def imports_of(file):
    package = ".".join(["isotrain", *file.parent.relative_to(PACKAGE).parts])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from [source, *(f"{source}.{alias.name}" for alias in node.names)]


def test_a_module_imports_only_from_its_own_layer_and_earlier_ones_and_in_no_circle():
    files = {
        ".".join(["isotrain", *file.relative_to(PACKAGE).with_suffix("").parts]): file
        for file in PACKAGE.rglob("*.py")
        if file.stem != "__init__"
    }
    graph = {name: {*imports_of(file)} & files.keys() for name, file in files.items()}
    assert "isotrain._parallel.replica" in graph["isotrain._runner.loop"]
    graphlib.TopologicalSorter(graph).prepare()
    for name, imported in graph.items():
        own = LAYERS.index(name.split(".")[1])
        assert all(LAYERS.index(other.split(".")[1]) <= own for other in imported), name


@pytest.mark.skipif(sys.platform != "linux", reason="uses ldd")
def test_the_native_module_links_neither_torch_nor_the_cpp_library():
    listed = subprocess.check_output(["ldd", isotrain._native.__file__], text=True)
    libraries = [line.split()[0] for line in listed.splitlines()]
    assert "libc.so.6" in libraries
    assert not [name for name in libraries if "torch" in name or "c10" in name or "c++" in name]


def test_only_python_stands_between_the_script_and_its_step():
    class Fails(Small):
        def train_step(self, batch):
            raise KeyError("the user's own")

    running = []

    def profile(_frame, event, function):
        if event == "c_call":
            running.append(function)
        elif event in ("c_return", "c_exception") and running:
            running.pop()
        elif event == "call" and _frame.f_code is Fails.train_step.__code__:
            native_callers.append(list(running))

    native_callers = []
    runner = isotrain.Runner(Fails(), isotrain.SGD(0.1), max_iters=1)
    sys.setprofile(profile)
    try:
        with pytest.raises(KeyError) as raised:
            runner.run(in_order())
    finally:
        sys.setprofile(None)
    assert native_callers == [[]]
    files = [Path(frame.filename).name for frame in traceback.extract_tb(raised.tb)]
    assert list(dict.fromkeys(files))[1:] == [
        "runner.py",
        "loop.py",
        "replica.py",
        "turns.py",
        "passes.py",
        "steps.py",
    ]
