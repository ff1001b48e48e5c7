"""Training on two ranks with the interpreted kernels for experts, routing and AdamW, beside the same without them."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from fake_samples import FakeSamples
from interpreted_ranks import passed_cases, run_cases

from primus_hybrid import RunError, load_config
from primus_hybrid.kernels.check import relative_error

SMALL = ["model=ling_tiny", "hybrid_layer_pattern=*E", "hidden_size=32", "num_attention_heads=2", "num_query_groups=2"]
SMALL += ["num_experts=4", "moe_router_topk=2", "moe_router_num_groups=1", "moe_router_group_topk=1", "vocab_size=40"]
SMALL += ["seq_length=8", "micro_batch_size=1", "global_batch_size=4", "kernel_backend=fla", "mock_data=true"]
# Without a large epsilon AdamW would hide a wrong scale of the gradients.
SMALL += ["adam_eps=1e-3", "clip_grad=0.5"]
OFF, EP = "unfused=[experts,routing,optimizer]", "expert_model_parallel_size=2"


@pytest.mark.slow
def test_the_fusions_change_no_result_and_the_check_finds_their_faults():
    assert passed_cases(__file__) == [case.__name__ for case in CASES]


class Random(FakeSamples):
    def read(self, first, count):
        return np.random.default_rng(first).integers(40, size=(count, 9)), np.zeros((count, 9), bool)


def stepper_of(*words):
    from primus_hybrid import build_model
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    model = build_model(load_config("quickstart", [*SMALL, *words]))
    return Stepper(model, Optimizer(model), Random())


def trained(*words, prepare=lambda stepper: None):
    """Step 2 is skipped, and step 3 scales its gradients before the update."""
    stepper = stepper_of(*words)
    optimizer, model, figures = stepper.optimizer, stepper.model, []
    prepare(stepper)

    def state():
        return {(it.name, kind): x.clone() for it, _, runs in optimizer.local_states() for kind, x in runs.items()}

    start = state()
    for step in (1, 2, 3):
        optimizer.defer_scaling(step != 3)
        result = stepper.train(step, 0.01, lambda *_: "asked" if step == 2 else None)  # noqa: B023
        figures += [result.loss, result.grad_norm]
        assert result.grad_norm > 0.5
    for chunk in optimizer.chunks:
        chunk.start_param_sync(force_sync=True) if optimizer.distributed else None
    for part, first, runs in optimizer.local_states():
        in_model = part.view(part.param).flatten()[first : first + len(runs["weight"])]
        assert torch.equal(in_model, runs["weight"].to(in_model.dtype)), part.name
    return figures, {key: x - start[key] for key, x in state().items()}, model


def assert_alike(words, off=OFF, **options):
    (ours, changes, _), (theirs, right, _) = trained(*words, **options), trained(*words, off, **options)
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert changes.keys() == right.keys()
    errors = {key: relative_error(changes[key], right[key]) for key in right}
    assert max(errors.values()) < 1e-4, errors


def expert_parallelism_with_muon_and_qk_clip():
    assert_alike([EP, "optimizer=muon", "qk_clip_interval=1", "qk_clip_threshold=1e-3", "moe_aux_loss_coeff=0.01"])


def a_rank_without_tokens_and_tensors_of_different_ages():
    def prepare(stepper):
        stepper.model.routers[0].expert_bias[:2] = 10
        stepper.optimizer._adam.set_steps(lambda name: 50 * ("experts" in name))

    assert_alike([EP, "overlap_param_gather=true", "ddp_bucket_size=3000"], prepare=prepare)


def rates_of_their_own_beside_frozen_tensors():
    assert_alike(["relative_lr=true", "lr_multipliers=[moe.*=50,*.o_proj=20]", "freeze=[*.1.up_proj,moe.router]"])


def epsilons_and_decays_of_their_own_under_mup():
    assert_alike(["use_mup=true", "mup_base_hidden_size=128"], off="unfused=[optimizer]")


def shared_out_experts_in_bf16():
    """The other fusions round differently in bf16, so they stay on in both runs."""
    assert_alike(["precision=bf16", "optimizer=muon", "muon_num_ns_steps=1"], off="unfused=[optimizer]")


def each_fault_stops_the_run_and_names_its_switch():
    from primus_hybrid.kernels.gpu import adamw, grouped, routing
    from primus_hybrid.model import kernel_check
    from primus_hybrid.model.runtime import start_runtime

    runtime = start_runtime(config := stepper_of(EP).config)
    uses = [use for use in kernel_check.kernel_uses(config, runtime) if use.method == "grouped_linear"][:1]
    step, add, merge = adamw.OnePassAdamW.step, grouped._weight_gradient, routing.merge_senders
    with (
        mock.patch.object(kernel_check, "kernel_uses", return_value=uses),
        mock.patch.object(adamw.OnePassAdamW, "step", lambda *arguments: step(*arguments[:-1], 1.0)),
        mock.patch.object(grouped, "_weight_gradient", lambda *tensors, **_: add(*tensors, add=False)),
        mock.patch.object(routing, "merge_senders", lambda x, weights, counts: merge(x, weights, counts.T)),
    ):
        with pytest.raises(RunError, match=r"'unfused=\[experts,optimizer,routing\]'"):
            kernel_check.require_right_kernels(config, runtime)
        kernels = start_runtime(stepper_of(EP, OFF).config).kernels
        assert len(kernel_check.require_right_kernels(config, dataclasses.replace(runtime, kernels=kernels))) == 2


CASES = [
    expert_parallelism_with_muon_and_qk_clip,
    a_rank_without_tokens_and_tensors_of_different_ages,
    rates_of_their_own_beside_frozen_tensors,
    epsilons_and_decays_of_their_own_under_mup,
    shared_out_experts_in_bf16,
    each_fault_stops_the_run_and_names_its_switch,
]


if __name__ == "__main__":
    run_cases({case.__name__: case for case in CASES})
