"""The examples and the manual's code run as printed."""

import re
import runpy
import subprocess
import sys

import jax
import pytest

from tests.helpers import ROOT, SHARED_DATA, needs_shared_data, shared_table

pytestmark = [pytest.mark.quick_compilation, pytest.mark.usefixtures("default_promotions")]

# What each example must print.
EXAMPLES = {
    "nile": r"converged +True.*likelihood +-632\.545.*cov +1469\..*cov +15098\.",
    "track_noise": r"converged +True.*guessed noise: position error 1\.[89].*error 0\.[89]",
    "neural_transition": r"before training 1\..*after training 0\.[01]",
    "encoder": r"one variance: held-out error 0\.[34].*per frame: held-out error 0\.1",
    "em": r"EM alone: -632\.54.*Adam: -632\.54.*L-BFGS: -632\.54",
    "airline": r"likelihood +244\.696.*p-value 0\.3.*1961-01-01 +450\.0",
    "radar": r"error 6\d\..*error 3\d\..*error 1\d\.",
    "sensor_fusion": r"alone +position error 6\..*both sensors +position error 0\.",
    "localisation": r"error 2\..*error 0\.[23].*error 0\.[23]",
    "sensor_fault": r"\[60, 130, 3.*alarm at step 3\d\d",
    "transforms": r"exact +mean y 0\.941.*y 1\.000.*y 0\.940.*y 0\.94",
    "coins": r"step  1: 0\.713 0\.581.*step 10: 0\.797 0\.520",
    "tightening": r"N = +10:.*N = 10000: mean off by 0\.0[0-3]",
    "low_rank": r"rank  1: +39\..*rank 20: +6\.",
    "fixed_target": r"likelihood +bias.{30}7\..*sampled MMSE +bias.{30}6\.",
    "posterior": r"noise: 12\d ± 1\d.*wander: [34]\d ± 1\d",
    "clusters": r"lowest BIC: 3 components",
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        figure = tmp_path / "figure.png"
        monkeypatch.setattr(sys, "argv", [name, "--plot", *map(str, (figure, *arguments))])
        monkeypatch.syspath_prepend(ROOT / "examples")
        sys.modules.pop("figures", None)  # it holds the parser of the arguments
        with jax.enable_x64(False):
            runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        assert figure.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name, run):
    assert re.search(EXAMPLES[name], run(name), re.DOTALL)


@needs_shared_data
def test_tokyo_from_each_kind_of_file(run, tmp_path, capsys):
    printed = run("tokyo", SHARED_DATA / "tokyo_monthly.csv")
    assert re.search(r"-703\.8361.*1\.2152.*1\.3084.*1\.3036", printed, re.DOTALL)

    download, tidy = SHARED_DATA / "tokyo_jma_download_daily_sjis.csv", tmp_path / "tidy.csv"
    shared_table("tokyo_daily")["2022-10-20":].to_csv(tidy)
    assert run("tokyo", download, "--jma") == run("tokyo", tidy)
    with pytest.raises(SystemExit):
        run("tokyo", download)
    assert "pass --jma" in capsys.readouterr().err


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
assert not {"matplotlib", "pandas", "optax", "scipy.special"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-W", "error", "-c", program]).returncode == 0
