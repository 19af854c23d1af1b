"""Formats that are recognised and not read get exit 2 and their name, from any path into them."""

import pytest

from tests.corpus import case

ZARR = {"metadata.json": '{"sharded_backend": "zarr"}', "common.pt": "", "embedding.weight/.zarray": "{}"}
LAYOUTS = {
    "zarr": {"latest_checkpointed_iteration.txt": "5"} | {f"iter_0000005/{name}": text for name, text in ZARR.items()},
    ".nemo archive": {"model.nemo": "./model_config.yaml"},
    "Orbax": {"100/_CHECKPOINT_METADATA": "{}", "100/state/_METADATA": "{}", "100/state/manifest.ocdbt": ""},
}
PATHS = {
    "zarr": ["", "iter_0000005", "iter_0000005/common.pt"],
    ".nemo archive": ["", "model.nemo"],
    "Orbax": ["", "100", "100/state", "100/state/_METADATA"],
}


def assert_refused(run, path, name, out):
    for command in (["inspect", path], ["verify", path], ["convert", path, out, "--to", "safetensors"]):
        result = run(*command)
        assert (result.exit_code, name in result.output.replace(str(path), "")) == (2, True), result.output
    assert not out.exists()


@pytest.mark.parametrize(("name", "path"), [(name, path) for name, paths in PATHS.items() for path in paths])
def test_refused_by_name(name, path, run, tmp_path_factory):
    root = tmp_path_factory.mktemp("unread")
    for relative, text in LAYOUTS[name].items():
        (root / "run" / relative).parent.mkdir(parents=True, exist_ok=True)
        (root / "run" / relative).write_text(text)
    assert_refused(run, root / "run" / path, name, root / "out")


def test_zero_with_swap_files(run, tmp_path):
    root = case("deepspeed/zero3_bf16_dp3").copy(tmp_path)
    (root / (root / "latest").read_text().strip() / "offloaded_tensors/rank0").mkdir(parents=True)
    assert_refused(run, root, "NVMe offload", tmp_path / "out")


def test_an_archive_is_not_taken_for_the_checkpoint_beside_it(run, tmp_path):
    root = case("hf/qwen3").copy(tmp_path)
    (root / "model.nemo").write_text("./model_config.yaml")
    assert_refused(run, root / "model.nemo", ".nemo archive", tmp_path / "out")
    assert run("verify", root).exit_code == 0
