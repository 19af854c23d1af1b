"""The options printed for torchtitan are those of the release that the output is for."""

import ckpttool
from tests.corpus import case
from tests.damage import read

SOURCE = case("deepspeed/hf_trainer_zero3_dp2")


def converted(tmp_path, version, **settings):
    settings["version"] = version
    return ckpttool.convert(SOURCE.checkpoint, tmp_path / version, "torchtitan", settings=settings, dp=2)


def sections(launch):
    return {key: value for key, value in launch.items() if key.startswith(("checkpoint", "training"))}


def test_a_conversion(tmp_path):
    old = sections(converted(tmp_path, "0.2").launch)
    batch = old["training.global_batch_size"]
    assert old == {"training.global_batch_size": batch, "checkpoint.exclude_from_loading": "dataloader"}
    assert sections(converted(tmp_path, "0.4", sequence_length=16).launch) == {
        "training.num_tokens_per_train_step": batch * 16,
        "checkpointer.exclude_from_loading": "dataloader",
    }


def test_a_reshard(tmp_path):
    report = ckpttool.reshard(case("dcp/torchtitan-0.4-dp2").checkpoint, tmp_path / "out", dp=4, allow_loss="data")
    assert "training.num_tokens_per_microbatch_per_dp_rank" in report.launch
    assert not any("checkpoint." in text for text in [*report.launch, report.resume["data"].note])


def test_norms_keep_their_own_weight_decay(tmp_path):
    converted(tmp_path, "0.4")
    before = read(SOURCE.checkpoint).state.parameters
    after = read(tmp_path / "0.4").state.parameters
    assert before["model.embed_tokens.weight"].settings["weight_decay"] > 0
    assert after["tok_embeddings.weight"].settings == before["model.embed_tokens.weight"].settings
    assert {state.settings["weight_decay"] for name, state in after.items() if "norm" in name} == {0}
