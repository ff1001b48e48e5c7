"""muP: the coordinate check, Megatron-Core's rules where they overlap, and what must not change."""

import json
import runpy

import numpy as np
import pytest
import torch
from fake_samples import FakeSamples
from support import ROOT, on_ranks

from primus_hybrid import UserError, build_model, load_config
from primus_hybrid.planning.recipe import rule_values
from primus_hybrid.shapes import ModelShape

BASE = 64
MUP = ("use_mup=true", f"mup_base_hidden_size={BASE}")
# The mixers and experts are a quarter as wide as the stream, which keeps Muon cheap at width 1,024.
AT_BASE_WIDTH = {
    "hidden_size": BASE,
    "ffn_hidden_size": 16,
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads", "num_attention_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim", "mamba_state_dim"), 8),
    **dict.fromkeys(("kv_channels", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"), 8),
    **dict.fromkeys(("mamba_num_groups", "num_query_groups"), 1),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_latent_size"), 16),
    **dict.fromkeys(("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"), 16),
    "num_experts": 2,
    "moe_shared_expert_gate": True,
    "mla_output_gate": True,
    "qk_layernorm": True,
}
TIED_WITH_MTP = ("hybrid_layer_pattern=KGM*+-E/-", "init_method=quiet")
UNTIED_WITH_POSITIONS = (
    *("hybrid_layer_pattern=KGM*+-E", "init_method=primus", "normalization=LayerNorm"),
    *("untie_embeddings_and_output_weights=true", "num_learned_positions=16"),
)
LENGTH = 16


class OneBatch(FakeSamples):
    def read(self, first, count):
        tokens = np.random.default_rng(0).integers(257, size=(count, LENGTH + 1))
        return tokens, np.zeros(tokens.shape, bool)


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    path = tmp_path_factory.mktemp("mup") / "narrow.yaml"
    training = {"seq_length": LENGTH, "global_batch_size": 2, "micro_batch_size": 2}
    path.write_text(json.dumps({"defaults": ["quickstart", "_self_"], "model": AT_BASE_WIDTH, "training": training}))
    return path


def stepper_of(experiment, *overrides):
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    model = build_model(load_config(experiment, overrides))
    return Stepper(model, Optimizer(model), OneBatch())


def activations(stepper):
    """What each layer gives, the stream as it enters them, and each head's logits."""
    from primus_hybrid.layers.sublayer import Sublayer
    from primus_hybrid.model.batch import micro_batch

    model, found = stepper.model, {}

    def keep(name):
        return lambda _module, _inputs, output: found.update({name: output.clone()})

    modules = {module.label: module.layer for module in model.modules() if isinstance(module, Sublayer)}
    modules["embedding"] = model.chunks[0].embedding
    hooks = [module.register_forward_hook(keep(name)) for name, module in modules.items()]
    batch = micro_batch(*OneBatch().read(0, 2), model.config, model.runtime)
    with torch.no_grad():
        logits = model.run_stage(model.chunks[0], batch, lambda head: list(map(head.logits, range(head.depths))))
    for hook in hooks:
        hook.remove()
    return found | {f"logits.{depth}": values for depth, values in enumerate(logits)}


def changes_over_five_steps(experiment, overrides, widths):
    """For each activation, the root mean square of its change at each width."""
    changes = {}
    for width in widths:
        stepper = stepper_of(experiment, *overrides, f"width={width}")
        before = activations(stepper)
        for step in range(1, 6):
            stepper.train(step, 2e-3)
        for name, after in activations(stepper).items():
            changes.setdefault(name, []).append(float((after - before[name]).square().mean().sqrt()))
    return changes


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("stack", [TIED_WITH_MTP, UNTIED_WITH_POSITIONS], ids=["tied", "untied"])
def test_five_steps_change_each_layer_alike_at_every_width(experiment, stack, optimizer):
    overrides = [*stack, *MUP, f"optimizer={optimizer}"]
    changes = on_ranks(1, changes_over_five_steps, experiment, overrides, (BASE, 256, 1024))[0]
    assert len(changes) >= 9
    # What the head's random initial weights add to the logits fades with the width. In MTP's that is most at first.
    mtp_logits = changes.pop("logits.1", [0])
    assert max(mtp_logits) == mtp_logits[0]
    assert {name: sizes for name, sizes in changes.items() if not max(sizes) < 2 * min(sizes)} == {}


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_without_mup_the_change_grows_with_the_width(experiment, optimizer):
    overrides = [*UNTIED_WITH_POSITIONS, f"optimizer={optimizer}"]
    changes = on_ranks(1, changes_over_five_steps, experiment, overrides, (BASE, 1024))[0]
    assert [name for name, (narrow, wide) in changes.items() if not wide > 2 * narrow] == ["embedding"]


def stated_and_found_roles(experiment):
    """Of each matrix and vector. Its sizes at two widths show which of its sides grow."""
    runpy.run_path(str(ROOT / "recipes" / "custom_mixer.py"))
    stack = [*UNTIED_WITH_POSITIONS, "num_learned_positions=null", "hybrid_layer_pattern=CKGM*+-E/-"]
    models = [load_config(experiment, [*stack, f"width={width}"]).model for width in (BASE, 4 * BASE)]
    narrow, wide = (ModelShape.from_model(model).tensors() for model in models)
    by_growth = {(True, True): "hidden", (True, False): "input", (False, True): "output", (False, False): "fixed"}
    stated, found = {}, {}
    for name, spec in wide.items():
        if spec.trained:
            columns_grow = spec.shape[1:] != narrow[name].shape[1:]
            rows = zip(spec.matrix_rows, narrow[name].matrix_rows, strict=True)
            stated[name] = spec.roles
            found[name] = tuple(by_growth[now > before, columns_grow] for now, before in rows)
    return stated, found


def test_a_tensors_role_says_which_of_its_sides_grow_also_in_a_registered_mixer(experiment):
    stated, found = on_ranks(1, stated_and_found_roles, experiment)[0]
    assert stated["layers.0.conv"] == ("input",)
    # A table's rows are its inputs, and the final norms stand in for the heads.
    exceptions = dict.fromkeys(("embedding", "output"), ("input",))
    exceptions |= {name: ("output",) for name in stated if "final_norm" in name}
    assert stated == found | exceptions


def weights_of(stepper):
    return stepper.model.whole_tensors()


def at_the_base_width(experiment):
    for optimizer in ("adam", "muon"):
        results = []
        for mup in (MUP, ()):
            stepper = stepper_of(experiment, *TIED_WITH_MTP, f"optimizer={optimizer}", *mup)
            losses = [stepper.train(step, 0.01).loss for step in (1, 2)]
            results.append((losses, weights_of(stepper)))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_at_the_base_width_it_changes_nothing(experiment):
    on_ranks(1, at_the_base_width, experiment)


def beside_megatrons_mup(experiment):
    from megatron.core.optimizer import OptimizerConfig, get_mup_config_overrides
    from megatron.core.transformer import TransformerConfig

    theirs = TransformerConfig(
        num_layers=1, hidden_size=256, num_attention_heads=8, use_mup=True, mup_base_hidden_size=BASE
    )
    # Epsilon is near the gradients, so that a wrong one shows.
    (hidden,) = get_mup_config_overrides(OptimizerConfig(lr=0.01, adam_eps=1e-4), theirs.mup_width_mult).values()
    words = ["hybrid_layer_pattern=*-", "init_method=primus", "adam_eps=1e-4", "weight_decay=0", "clip_grad=0"]
    stepper = stepper_of(experiment, *words, *MUP, "width=256")
    start = weights_of(stepper)
    stepper.train(1, 0.01)
    gradients, moved = stepper.model.whole_tensors(lambda param: param.main_grad), weights_of(stepper)

    assert start["final_norm"].unique().tolist() == [theirs.mup_output_mult]
    drawn = torch.empty(256, 256)
    torch.testing.assert_close(start["embedding"].std(), theirs.embedding_init_method(drawn).std(), rtol=0.03, atol=0)
    for name in ("layers.0.qkv_proj", "layers.0.o_proj", "layers.1.up_proj", "layers.1.down_proj"):
        torch.testing.assert_close(start[name].std(), theirs.init_method(drawn).std(), rtol=0.03, atol=0)
        weight = start[name].clone()
        weight.grad = gradients[name]
        torch.optim.Adam([weight], lr=hidden["max_lr"], eps=hidden["eps"]).step()
        torch.testing.assert_close(moved[name], weight, rtol=0, atol=1e-7)


def test_hidden_matrices_and_the_logits_follow_megatrons_mup(experiment):
    on_ranks(1, beside_megatrons_mup, experiment)


def one_update(experiment, gradient_of, *overrides):
    """The weights before and after an update by made-up gradients."""
    stepper = stepper_of(experiment, *TIED_WITH_MTP, *MUP, "clip_grad=0", *overrides)
    before = weights_of(stepper)
    torch.manual_seed(0)
    for param in stepper.model.parameters():
        param.main_grad.copy_(gradient_of(param))
    stepper.optimizer.update(0.01, float(stepper.optimizer.grad_norm()))
    return before, weights_of(stepper)


def decay_alone(experiment):
    for optimizer in ("adam", "muon"):
        before, after = one_update(
            experiment, torch.zeros_like, "width=256", f"optimizer={optimizer}", "weight_decay=5"
        )
        decayed = {name: weight * 0.95 if weight.ndim == 2 else weight for name, weight in before.items()}
        torch.testing.assert_close(after, decayed, rtol=1e-6, atol=0)


def test_weight_decay_takes_the_same_share_of_every_matrix_as_at_the_base_width(experiment):
    on_ranks(1, decay_alone, experiment)


def largest_gains(experiment, width):
    """By how much Muon's update can change the size of a matrix's outputs, for inputs of size 1."""
    before, after = one_update(experiment, torch.randn_like, f"width={width}", "optimizer=muon", "weight_decay=0")
    updates = {name: after[name] - before[name] for name in before}
    matrices = {name: updates[f"layers.0.{name}"] for name in ("q_proj", "o_proj", "f_a_proj", "f_b_proj")}
    matrices["latent"], matrices["shared key"] = updates["layers.4.kv_a_proj"].tensor_split([-8])
    return {name: float(torch.linalg.matrix_norm(x, 2)) * (x.shape[1] / len(x)) ** 0.5 for name, x in matrices.items()}


def muon_at_two_widths(experiment):
    return largest_gains(experiment, BASE), largest_gains(experiment, 4 * BASE)


def test_muon_meets_the_spectral_condition_also_where_one_side_does_not_grow(experiment):
    """The singular values of Muon's update lie between about 0.7 and 1.2. A wrong role would be off by 2."""
    narrow, wide = on_ranks(1, muon_at_two_widths, experiment)[0]
    assert wide == pytest.approx(narrow, rel=0.25)


def steps_under_relative_lr(experiment):
    steps = []
    for width in (BASE, 4 * BASE):
        before, after = one_update(experiment, torch.ones_like, f"width={width}", "relative_lr=true", "weight_decay=0")
        steps.append({name: float((after[name] - before[name]).abs().mean()) for name in before})
    return steps


def test_relative_lr_does_not_scale_a_tensor_twice(experiment):
    narrow, wide = on_ranks(1, steps_under_relative_lr, experiment)[0]
    shrinks_by = {"embedding": 1, "layers.0.norm": 1, "layers.5.up_proj": 4, "final_norm": 4}
    assert {name: narrow[name] / wide[name] for name in shrinks_by} == pytest.approx(shrinks_by, rel=0.1)


@pytest.mark.parametrize(("given", "missing"), [MUP, MUP[::-1]])
def test_one_of_the_two_keys_alone_is_refused(given, missing):
    with pytest.raises(UserError, match=missing.partition("=")[0]):
        load_config("quickstart", [given])


def test_an_automatic_lr_is_that_of_the_base_width():
    def config_at(width, *words):
        return load_config("kda_hybrid_1B_BF16-pretrain", [f"width={width}", *words])

    base, wide = config_at(512), config_at(2048, "use_mup=true", "mup_base_hidden_size=512")
    assert wide.optimizer.lr == base.optimizer.lr > config_at(2048).optimizer.lr
    assert rule_values(wide) == rule_values(base)


def gains_of_a_muon_step(width):
    """How much the first update of Mamba2's matrices can change an output, for an input of root mean square 1."""
    from primus_hybrid.model.optimizer import Optimizer
    from primus_hybrid.training.step import Stepper

    settings = ["hybrid_layer_pattern=M", "mamba_num_groups=1", "optimizer=muon", "weight_decay=0", *MUP]
    settings += [f"hidden_size={width}", f"seq_length={LENGTH}", "global_batch_size=4", "micro_batch_size=4"]
    model = build_model(load_config("quickstart", settings))
    stepper = Stepper(model, Optimizer(model), OneBatch())
    before = {name: tensor.clone() for name, tensor in model.whole_tensors(lambda param: param).items()}
    stepper.train(1, 0.01)
    updates = {name: tensor - before[name] for name, tensor in model.whole_tensors(lambda param: param).items()}
    matrices = (updates[f"layers.0.{name}_proj"].detach() for name in "xB")
    return [float(torch.linalg.matrix_norm(it, 2) * (it.shape[1] / it.shape[0]) ** 0.5) for it in matrices]


def gains_at_two_widths():
    return gains_of_a_muon_step(BASE), gains_of_a_muon_step(8 * BASE)


def test_muon_s_update_has_the_same_gain_at_any_width_also_for_a_group_that_does_not_grow():
    narrow, wide = on_ranks(1, gains_at_two_widths)[0]
    assert wide == pytest.approx(narrow, rel=0.2)
