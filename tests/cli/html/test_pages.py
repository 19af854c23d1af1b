"""The HTML pages, as headless Chromium shows them."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckpttool
from ckpttool.cli.html.checkpoint import checkpoint_sections
from ckpttool.cli.html.page import page as whole_page
from ckpttool.core.arrays.boxes import Box
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.inspect.rank_shards import RankShard, RankShards, rank_shards
from tests.corpus import case, snapshot
from tests.operations.runs.folders import DEEPSPEED, TITAN, diverge, tear
from tests.small_runs import spoiled_run

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not on PATH; install it, or set CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def show(browser):
    """Open a file offline. The page must ask for nothing else, and log no error."""
    tab, faults = browser.new_context(offline=True).new_page(), []
    tab.on("pageerror", faults.append)
    tab.on("console", lambda message: faults.append(message.text))

    def opened(file):
        tab.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))
        tab.goto(file.as_uri())
        return tab

    yield opened
    tab.context.close()
    assert faults == []


def test_rank_shards_are_those_of_the_dcp_index():
    from torch.distributed.checkpoint import FileSystemReader

    folder, name = case("dcp/fsdp2-dp2-tp2").checkpoint, "model.layers.0.mlp.down_proj.weight"
    stored = FileSystemReader(folder).read_metadata().storage_data.items()
    expected = {(f"rank {at.relative_path[2]}", tuple(i.offset)) for i, at in stored if i.fqn == f"model.{name}"}
    held = rank_shards(folder, (), ReadOptions(), {f"model/{name}"}).maps[f"model/{name}"]
    assert len(expected) == 4
    assert {(piece.rank, piece.box.start) for piece in held} == expected


def test_a_page_replaces_no_other_kind_of_file(tmp_path, run):
    folder, saves = DEEPSPEED.run(tmp_path, 3)
    before = snapshot(folder)
    for target in (folder, saves[3] / "mp_rank_00_model_states.pt"):
        assert run("inspect", folder, "--html", target).exit_code == 2
    assert snapshot(folder) == before


def test_a_run_whose_newest_save_is_unreadable_keeps_its_timeline(tmp_path, run):
    folder, saves = TITAN.run(tmp_path, 3, 4)
    (saves[4] / ".metadata").unlink()
    assert run("inspect", folder, "--html", tmp_path / "run.html").exit_code == 1
    assert "save-incomplete" in (tmp_path / "run.html").read_text("utf-8")


@pytest.mark.slow
def test_a_run(tmp_path, run, show):
    folder, saves = TITAN.run(tmp_path, 1, 2, 10)
    tear(saves[1])
    diverge(saves[10])
    run("inspect", folder, "--stats", "--html", tmp_path / "run.html")
    tab = show(tmp_path / "run.html")
    tips = tab.locator("#timeline g title").all_text_contents()
    assert [(tip.split()[0], "DAMAGED" in tip) for tip in tips] == [("step-1", 1), ("step-2", 0), ("step-10", 1)]
    assert tab.locator("#ranks g").count() == 2
    assert "optimizer" in tab.locator("#resume .there").all_inner_texts()
    assert tab.locator("#norms h3").all_inner_texts()[0] == "model"
    tab.fill("#search", "model/tok_embeddings")
    assert tab.locator("#pieces td:first-child").all_inner_texts() == ["rank 0", "rank 1"]


@pytest.mark.slow
def test_names_stay_text(tmp_path, run, show):
    name = "0.</script><b id=bold>'\"&amp;<!--\x1b[31m"
    save_file({name: np.ones(3, np.float32), name[2:]: np.ones(3, np.float32)}, tmp_path / "<b>.safetensors")
    done = run("inspect", tmp_path / "<b>.safetensors", "--stats", "--html", tmp_path / "page.html")
    assert "\\x1b[31m" in done.stdout
    tab = show(tmp_path / "page.html")
    assert tab.locator("b").count() == 0
    assert "model/" + name.replace("\x1b", "\\x1b") in tab.locator("option").all_text_contents()


@pytest.mark.slow
def test_sixteen_thousand_ranks(tmp_path, show):
    save_file({"weight": np.zeros((16384, 2), np.float32)}, tmp_path / "a.safetensors")
    pieces = tuple(RankShard(f"rank {rank}", Box((rank, 0), (1, 2)), False) for rank in range(16384))
    held = RankShards({piece.rank: {"model": 8} for piece in pieces}, {"model/weight": pieces}, 0)
    sections = checkpoint_sections(ckpttool.inspect(tmp_path / "a.safetensors", tensors=True), held)
    (tmp_path / "page.html").write_text(whole_page("big", "", sections), "utf-8")
    tab = show(tmp_path / "page.html")
    assert tab.locator("*").count() < 2000
    tab.fill("#rank", "9001")
    assert tab.locator("#pieces td").all_inner_texts() == ["rank 9001", "[9001:9002, 0:2]", ""]


@pytest.mark.slow
def test_the_interval_plot(tmp_path, run, show):
    run("interval", "--mtbf", "3.09h", "--pause", "3m", "--every", "1h", "--html", tmp_path / "page.html")
    tab = show(tmp_path / "page.html")
    curve = [tuple(map(float, p.split(","))) for p in tab.locator("polyline").get_attribute("points").split()]
    best = tab.locator("circle").first
    assert float(best.get_attribute("cy")) == pytest.approx(min(y for _, y in curve), abs=0.1)
    assert "78.82%" in tab.locator("#share .legend").inner_text()


def test_a_diagnosis_marks_the_layer_and_the_step(show, run, tmp_path):
    assert run("diagnose", spoiled_run(tmp_path / "run").folder, "--html", tmp_path / "page.html").exit_code == 1
    tab = show(tmp_path / "page.html")
    assert "Proved at step 15" in tab.inner_text("#findings")
    for figure in ("update", "gradient", "first_moment", "largest_weight"):
        cell = tab.locator(f"#{figure} rect", has_text="step 15, layer 1:").bounding_box()
        (mark,) = (own.bounding_box() for own in tab.locator(f"#{figure} rect.finding").all())
        assert tab.locator(f"#{figure} rect title").count() == 5 * 4
        assert [mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2] == pytest.approx(
            [cell["x"] + cell["width"] / 2, cell["y"] + cell["height"] / 2], abs=1
        )
