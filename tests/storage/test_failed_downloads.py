"""What a failed download or a copy of a Hugging Face cache leaves is named for what it is."""

import pytest

from tests.corpus import case

LEFT = {
    b"\r\n" * 50 + b"<!DOCTYPE html><html>": "web page",
    b"Access to model a/b is restricted. You must have access to it and be authenticated.": "error message",
    b'{"error":"Invalid username or password."}': "error message",
}


@pytest.mark.parametrize("content", LEFT)
def test_a_server_s_answer_in_place_of_the_weights(content, tmp_path, run):
    root = case("hf/gpt2").copy(tmp_path)
    (root / "model.safetensors").write_bytes(content)
    result = run("verify", root)
    assert (result.exit_code, LEFT[content] in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("name", "pattern", "exit_code"),
    [("hf/llama-sharded", "model-00001*", 1), ("dcp/fsdp2-dp3", "__1_0.distcp", 1), ("hf/llama-sharded", "*", 2)],
)
def test_links_that_lead_nowhere(name, pattern, exit_code, tmp_path, run):
    root = case(name).copy(tmp_path)
    for path in list(root.rglob(pattern)):
        path.unlink()
        path.symlink_to("../../blobs/abc")
    result = run("verify", root)
    assert result.exit_code == exit_code
    assert "is a symbolic link to ../../blobs/abc, which is not there" in result.stdout + result.stderr
