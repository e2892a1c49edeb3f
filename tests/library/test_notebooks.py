"""Every notebook runs from top to bottom, and its charts can be drawn without the internet."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
import vl_convert
from nbclient import NotebookClient
from traitlets.config import Config

from appliance.demo import story
from appliance.shipped import shipped_folder

NOTEBOOKS = sorted(shipped_folder("notebooks").glob("*.ipynb"))
# The newest kind that JupyterLab draws by itself.
VEGA_LITE = "application/vnd.vegalite.v5+json"
# What each must find in the demo's history.
FINDINGS = {
    "1-tour": "as their counts and prices give",
    "2-revenue-and-margin": "the whole box",
    "3-tenants": f"0  {story.ABUSIVE}",
    "4-latency": "gpu_throttled",
    "5-prefix-cache": "and saved",
    "6-capacity": "always 4",
}


def run(paths, home, monkeypatch):
    """In one kernel. Gives the charts, and all the text."""
    monkeypatch.setenv("TOKENBOOTH_HOME", str(home))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    sources = [
        # A day takes the same path as a week.
        cell.source.replace('REPLAY_SINCE = "7d"', 'REPLAY_SINCE = "1d"')
        for path in paths
        for cell in nbformat.read(path, 4).cells
        if cell.cell_type == "code"
    ]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
    with tempfile.TemporaryDirectory() as folder:
        # Over TCP, five free ports are chosen seconds before the kernel binds them.
        config = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        NotebookClient(
            notebook, timeout=280, startup_timeout=200, kernel_name="python3", config=config
        ).execute()
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    bundles = [output.get("data") or {"text/plain": output.text} for output in outputs]
    charts = [bundle.pop(VEGA_LITE) for bundle in bundles if VEGA_LITE in bundle]
    return charts, "\n".join(str(text) for bundle in bundles for text in bundle.values())


def test_there_are_six_and_they_hold_no_outputs():
    assert [path.stem for path in NOTEBOOKS] == list(FINDINGS)
    for path in NOTEBOOKS:
        assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)


@pytest.mark.slow
@pytest.mark.xdist_group("demo")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_on_the_demo(path, demo, monkeypatch):
    charts, text = run([path], demo.demo.home.root, monkeypatch)
    assert FINDINGS[path.stem] in text
    assert "<script" not in text
    assert "sk-tb-" not in text
    assert len(charts) >= 2
    for chart in charts:
        assert all(chart["datasets"].values()), chart["title"]
        drawn = vl_convert.vegalite_to_svg(chart, vl_version="5.20", allowed_base_urls=[])
        assert "Generated demo data" in drawn


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_they_run_on_a_young_box_and_the_tour_leaves_it_alone(box, monkeypatch):
    assert box.tenant().chat().is_success
    charts, _ = run(NOTEBOOKS, box.home.root, monkeypatch)
    assert box.query("SELECT name FROM tenants WHERE name = 'tour'") == []
    labelled = ["Generated" in chart["title"]["subtitle"] for chart in charts]
    assert labelled[:2] == [True, True]
    assert not any(labelled[2:])
