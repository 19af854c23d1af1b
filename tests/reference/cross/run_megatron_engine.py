"""megatron-core 0.21 with stand-ins for Transformer Engine's layers and its `FusedAdam`. Topology: tp, pp, dp, ep."""

from __future__ import annotations

import shlex
from functools import partial
from unittest import mock

import recipe
import run_megatron

# isort: split
import cpu_shim
import engine_shim
import precision_aware
import spec

# What a CPU needs, and what a user adds. None of it describes the model or the optimizer.
ON_CPU = f"""--distributed-backend gloo --no-persist-layer-norm --no-rope-fusion --no-gradient-accumulation-fusion
--no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion --no-one-logger --mock-data
--moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none --eval-iters 0 --eval-interval 1000
--train-iters {recipe.TOTAL_STEPS}"""


class WithEngine(run_megatron.Megatron):
    def __init__(self, job: recipe.Job) -> None:
        engine_shim.install()
        cpu_shim.use_group_step_adam()
        with mock.patch.object(cpu_shim, "use_group_step_adam", partial(precision_aware.install, not job.old_engine)):
            super().__init__(job)

    def arguments(self, job: recipe.Job, own: spec.Spec) -> list[str]:
        if job.line:
            return shlex.split(f"{job.line} {ON_CPU} {job.flags}")
        # A job of the user's own saves flat buffers, which is Megatron's default.
        usual = [word for word in super().arguments(job, own) if word != "--dist-ckpt-optim-fully-reshardable"]
        return [*usual, "--transformer-impl", "transformer_engine", *job.flags.split()]


if __name__ == "__main__":
    recipe.main(lambda job: spec.launch(lambda: recipe.run(job, WithEngine), job.world) == 0)
