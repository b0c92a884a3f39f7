"""Runs the examples of the README and the docs."""

import doctest
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import isotrain
import pytest
import torch
from helpers import (
    COMMAND,
    ENGINE,
    ENVIRONMENT,
    ROOT,
    TEST_DATA,
    blocks,
    launcher,
    run,
    with_engine,
    with_test_data,
)

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = [ROOT / f"docs/{name}.md" for name in ["python", "from-ddp", "loaders"]]
TUTORIAL = ROOT / "docs/tutorial.md"
PUBLIC = sorted({*isotrain.__all__} - {"__version__"})
PYTHON_PAGES = [
    ROOT / "README.md",
    TUTORIAL,
    *MANUAL,
    *(ROOT / f"docs/{name}.md" for name in ["replicas", "openmmlab-parts", "speed", "verifying"]),
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PYTHON_PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_on_two_ranks(page, tmp_path):
    assert blocks(page, "python")
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run(launcher(2), tmp_path / "page.py", cwd=tmp_path)


@pytest.mark.slow
@with_engine
def test_the_readmes_commands_run(tmp_path):
    (commands,) = [block for block in blocks(PAGES[0], "sh") if "cmp " in block]
    variables = ENVIRONMENT | {"PATH": f"{ENGINE.parent}:{ENVIRONMENT['PATH']}"}
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=variables, check=True)


@pytest.mark.slow
@pytest.mark.long
def test_the_tutorials_commands_run(tmp_path):
    (tmp_path / "train.py").write_text("\n".join(blocks(TUTORIAL, "python")[:3]))
    folders = [Path(sys.executable).parent, Path(COMMAND).parent, ENVIRONMENT["PATH"]]
    variables = ENVIRONMENT | {"PATH": ":".join(map(str, folders))}
    commands = ["sh", "-ec", "".join(blocks(TUTORIAL, "sh"))]
    subprocess.run(commands, cwd=tmp_path, env=variables, check=True, timeout=300)
    assert (tmp_path / "runs/third/starts.jsonl").read_text().count('"start"') == 2


def test_the_docstrings_examples_run(tmp_path, monkeypatch):
    runner, names = doctest.DocTestRunner(), {"isotrain": isotrain, "torch": torch}
    for name in PUBLIC:
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        for test in doctest.DocTestFinder().find(getattr(isotrain, name), name, False, names):
            runner.run(test)
    assert runner.tries > len(PUBLIC) and not runner.failures


def test_the_reference_has_every_public_name_and_argument():
    page = (ROOT / "docs/reference.md").read_text()
    assert sorted(re.findall(r"::: isotrain\.(\w+)", page)) == PUBLIC
    for public in [getattr(isotrain, name) for name in PUBLIC]:
        if inspect.isfunction(public) or "Args:" in public.__doc__:
            function = public.__init__ if inspect.isclass(public) else public
            for name in inspect.signature(function).parameters.keys() - {"self"}:
                assert re.search(rf"^ +\**{name}:", public.__doc__, re.MULTILINE), (public, name)


def test_the_manual_names_everything_that_is_public():
    manual = "".join(page.read_text() for page in MANUAL)
    names = {*PUBLIC}
    for public in [getattr(isotrain, name) for name in names]:
        assert public.__doc__, public
        if inspect.isfunction(public) or "__init__" in vars(public):
            parameters = inspect.signature(public).parameters.values()
            names |= {arg.name for arg in parameters if arg.kind == arg.KEYWORD_ONLY}
    assert not {name for name in names if not re.search(rf"\b{name}\b", manual)}


@pytest.mark.slow
@with_engine
@with_test_data
def test_the_commands_results_are_read_as_the_docs_say(tmp_path):
    shutil.copy(TEST_DATA / "coco/instances.json", tmp_path / "instances_val.json")
    brief = "--set train.steps=1 --set data.size=64 --set train.batch_size=4"
    for command in [
        f"train image-folder {brief} --set data.root={TEST_DATA}/flowers",
        "export runs/image-folder --format timm --out exported",
        f"train detection {brief} --set data.root={TEST_DATA}/coco",
        "eval runs/detection --coco-results found.json",
    ]:
        subprocess.run([ENGINE, *command.split()], cwd=tmp_path, check=True)
    others = [
        block for page in PAGES if page not in PYTHON_PAGES for block in blocks(page, "python")
    ]
    (tmp_path / "pages.py").write_text("\n".join(others))
    run(launcher(0), tmp_path / "pages.py", cwd=tmp_path)
    assert (tmp_path / "model.onnx").exists()
