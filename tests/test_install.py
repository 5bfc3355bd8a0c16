"""A wheel and a git URL each install, and run outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.checks import ROOT, python
from tests.support.files import add_tokenizer

RUN = """
import importlib.util, os, sys
os.chdir(site := sys.argv.pop(1))
sys.path[0] = site
import lowvram.cli, lowvram.triton_kernels.tiles as tiles
assert tiles.__file__.startswith(site) and tiles.entries("sm_61", "int4")
assert not os.path.exists("triton_kernels") and not os.path.exists("recipes")
lowvram.cli.main()
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_answers(route, folder, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    if route == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)  # by way of an sdist
        requirement = next((tmp_path / "dist").glob("*.whl"))
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
        ):
            subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, requirement)
    add_tokenizer(folder)
    done = python("-c", RUN, site, "run", folder, "w20", "--precision", "int4", "--max-new-tokens", 3)
    assert len(done.stdout.split()) == 3
    assert (site / "lowvram-lm-eval.pth").exists()
    assert sys.platform == "win32" or (site / "bin" / "lowvram").exists()
