"""The examples and the manual's code run as printed."""

import re
import runpy
import subprocess
import sys

import jax
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.quick_compilation

# What each example must print.
EXAMPLES = {
    "nile": r"converged +True.*likelihood +-632\.545.*cov +1469\..*cov +15098\.",
    "track_noise": r"converged +True.*guessed noise: position error 1\.[89].*error 0\.[89]",
    "neural_transition": r"before training 1\..*after training 0\.[01]",
    "em": r"EM alone: -632\.54.*Adam: -632\.54.*L-BFGS: -632\.54",
    "radar": r"error 6\d\..*error 3\d\..*error 1\d\.",
    "sensor_fusion": r"alone +position error 6\..*both sensors +position error 0\.",
    "localisation": r"error 2\..*error 0\.[23].*error 0\.[23]",
    "sensor_fault": r"\[60, 130, 3.*alarm at step 3\d\d",
    "transforms": r"exact +mean y 0\.941.*y 1\.000.*y 0\.940.*y 0\.94",
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [f"{name}.py", "--plot", str(tmp_path / "figure.png")])
    monkeypatch.syspath_prepend(ROOT / "examples")
    with jax.enable_x64(False):
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert re.search(EXAMPLES[name], capsys.readouterr().out, re.DOTALL)
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "page",
    [page.name for page in sorted(ROOT.glob("docs/*.md")) if "```python" in page.read_text("utf-8")]
    + ["../README.md"],
)
def test_code_blocks(page):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL
    )
    assert blocks
    with jax.enable_x64(False):
        exec("\n".join(blocks), {})


def test_importing_changes_no_setting():
    program = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import jaxfilter
assert before[0] == dict(os.environ) and before[1].items() <= jax.config.values.items()
assert not {"matplotlib", "pandas"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-W", "error", "-c", program]).returncode == 0
