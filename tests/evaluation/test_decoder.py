"""Cached decoding in batches and on ranks, against whole passes over each text alone."""

import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from nccl_ordering import worst_nccl_ordering
from support import FAMILIES, PUBLIC_FAMILIES, ROOT, on_ranks

from primus_hybrid import load_config, register_mixer
from primus_hybrid.data.tokenizer import load_tokenizer
from primus_hybrid.evaluation.requests import Prompt, Sampling

sys.path.append(str(ROOT / "tests/convert"))

ALL_FAMILIES = [*FAMILIES, *PUBLIC_FAMILIES, "llama_tiny"]
SIZES = [(75, 9), (1, 12), (33, 2), (2, 14), (40, 1), (17, 7), (64, 5)]
PROMPTS = [Prompt(np.random.default_rng(size).integers(257, size=size).tolist(), most) for size, most in SIZES]
MIXED = ["model=gdn_tiny", "hybrid_layer_pattern=KGM*+-*E", "attention_windows=[6,0]", "logits_scaling=0.5"]
MIXED += ["hidden_size=64", "ffn_hidden_size=64", "mamba_head_dim=16", "num_experts=4", "moe_ffn_hidden_size=32"]
MIXED += ["untie_embeddings_and_output_weights=true"]
TP, PP, EP = (f"{kind}_model_parallel_size=2" for kind in ("tensor", "pipeline", "expert"))
LAYOUTS = {
    "DP, TP, SP": (4, [TP, "sequence_parallel=true"]),
    "interleaved PP, EP": (4, [PP, "virtual_pipeline_model_parallel_size=2", EP]),
    "CP by heads": (2, ["context_parallel_size=2", "linear_cp_mode=headwise"]),
    "CP by state and by queries": (3, ["context_parallel_size=3", "linear_cp_mode=chunkwise"]),
}


def random_model(words):
    from convert_cases import our_model, random_weights

    fixed = ["hardware=cpu", "seq_length=96", "micro_batch_size=1", "reset_at_documents=false"]
    config = load_config("quickstart", [*fixed, *words])
    return our_model(config, random_weights(config))


def decoded(model, prompts=PROMPTS, capacity=96, **options):
    """The new tokens, and the logits that this rank chose them by. At 96, a batch has 3 rows that read 32 at once."""
    from primus_hybrid.evaluation.decoder import Decoder
    from primus_hybrid.evaluation.scorer import Scorer

    seen = {}

    class Watched(Decoder):
        def _add_tokens(self, rows, run):
            def watched(use):
                def keep(logits, labels, places):
                    for place, values in zip(places.tolist(), logits, strict=True):
                        seen[rows[place].index, len(rows[place].new)] = values.numpy().copy()
                    use(logits, labels, places)

                run(keep)

            super()._add_tokens(rows, watched)

    return Watched(Scorer(model, capacity), load_tokenizer("bytes"), **options)(prompts), seen


def assert_uncached(model, found, seen, prompts=PROMPTS):
    """Greedy tokens are right if each is the likeliest after those before it."""
    assert (
        len(seen) == sum(prompt.max_new_tokens for prompt in prompts) and len({it for new in found for it in new}) > 5
    )
    for index, (prompt, new) in enumerate(zip(prompts, found, strict=True)):
        with torch.no_grad():
            expected = model.logits(torch.tensor([[*prompt.tokens, *new[:-1]]]))[0, -prompt.max_new_tokens :].numpy()
        np.testing.assert_allclose(
            [seen[index, at] for at in range(prompt.max_new_tokens)], expected, atol=1e-4, rtol=0
        )
        assert new == expected.argmax(-1).tolist()


def check_alone(*cases):
    for words in cases:
        model = random_model(words)
        assert_uncached(model, *decoded(model))


def check_and_then_train():
    check_alone(MIXED)
    random_model([*MIXED, "hybrid_layer_pattern=*+G*"]).logits(torch.zeros(1, 1024, dtype=torch.long)).sum().backward()


def test_a_stack_of_all_mixers_decodes_and_leaves_nothing_that_training_cannot_use():
    on_ranks(1, check_and_then_train)


@pytest.mark.slow
def test_every_family_and_the_rarer_options():
    from layout_runs import MIXED as LING
    from layout_runs import OPTIONS, PRIMUS

    assert {path.stem for path in (ROOT / "primus_hybrid/presets/model").glob("*_tiny.yaml")} == set(ALL_FAMILIES)
    rare = [LING, OPTIONS, PRIMUS, [*MIXED, "linear_allow_neg_eigval=true", "kernel_backend=reference"]]
    on_ranks(1, check_alone, *([f"model={name}"] for name in ALL_FAMILIES), *rare)


@worst_nccl_ordering()
def decode_each(cases):
    return [decoded(random_model(words)) for words in cases]


def check_each(cases, outcomes):
    for words, by_rank in zip(cases, zip(*outcomes, strict=True), strict=True):
        found = by_rank[0][0]
        assert all(new == found for new, _ in by_rank)
        assert_uncached(random_model(words), found, {key: it for _, seen in by_rank for key, it in seen.items()})


def check_layout(ranks, layout, cases):
    on_ranks(1, check_each, cases, on_ranks(ranks, decode_each, [[*words, *layout] for words in cases]))


@pytest.mark.slow
def test_learned_positions_under_context_parallelism():
    check_layout(*LAYOUTS["CP by heads"], [[*MIXED, "hybrid_layer_pattern=G+", "num_learned_positions=96"]])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_stack_of_all_mixers_in_each_layout(layout):
    check_layout(*LAYOUTS[layout], [MIXED])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [pytest.param(it, marks=pytest.mark.extended) for it in (TP, PP)] + [EP])
def test_every_family_on_two_ranks(layout):
    names = [
        it
        for it in ALL_FAMILIES
        if layout != EP or "E" in load_config("quickstart", [f"model={it}"]).model.pattern.symbols
    ]
    check_layout(2, [layout], [[f"model={name}"] for name in names])


def check_against_transformers(names):
    from convert_cases import random_weights

    from primus_hybrid.convert.hf.export import hf_model

    for name in names:
        model, prompt = random_model([f"model={name}"]), PROMPTS[5]
        [new], seen = decoded(model, [prompt])
        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "pad_token_id": 0}
        ids, exported = torch.tensor([prompt.tokens]), hf_model(random_weights(model.config))
        theirs = exported.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=prompt.max_new_tokens, **options
        )
        assert theirs.sequences[0, ids.shape[1] :].tolist() == new, name
        np.testing.assert_allclose([*seen.values()], torch.cat(theirs.logits), atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.slow
def test_the_logits_are_those_of_transformers_cached_generate_on_the_export():
    on_ranks(1, check_against_transformers, ALL_FAMILIES)


def check_stops_and_seeds():
    model = random_model(MIXED)
    prompts = [
        replace(it, max_new_tokens=12, sampling=Sampling(1.5, top_p=0.9), seed=len(it.tokens)) for it in PROMPTS[1:]
    ]
    whole, _ = decoded(model, prompts)
    assert whole == decoded(model, prompts, cached=False)[0] == decoded(model, prompts[::-1], capacity=512)[0][::-1]
    assert decoded(model, prompts[2:3])[0] == whole[2:3] != decoded(model, [replace(prompts[2], seed=0)])[0]

    pairs = [(row, at) for row, new in enumerate(whole) for at in range(1, 10) if max(new[at : at + 2]) < 128]
    row, at = next(pair for pair in pairs if pair[0])
    prompts[0] = replace(prompts[0], stop_tokens=[whole[0][2]])
    prompts[row] = replace(prompts[row], stop_texts=["never", bytes(whole[row][at : at + 2]).decode()])
    whole[0], whole[row] = whole[0][:3], whole[row][: at + 2]
    assert decoded(model, prompts, capacity=512)[0] == whole


def test_a_row_stops_and_samples_whatever_shares_its_batch():
    on_ranks(1, check_stops_and_seeds)


def check_memory():
    from primus_hybrid.evaluation import decoder

    caches, real = [], decoder.Cache
    decoder.Cache = lambda *arguments: caches.append(real(*arguments)) or caches[-1]
    model, prompts = random_model([*MIXED, "hybrid_layer_pattern=*+", "attention_windows=[6]"]), [Prompt([7], 60)] * 5
    shape = model.config.model
    window = 2 * 6 * model.shape.layers[0].groups * model.shape.layers[0].head_dim
    row_bytes = 4 * (window + 61 * (shape.kv_lora_rank + shape.qk_pos_emb_head_dim))
    decoder.CACHE_BYTES_ON_CPU = 2.5 * row_bytes
    found, seen = decoded(model, prompts, capacity=512)
    assert [sum(entry.values.nbytes for entry in it.entries) / row_bytes for it in caches[1:]] == [2, 2, 1]
    assert_uncached(model, found, seen, prompts)


def test_the_cache_holds_a_window_and_a_latent_and_keeps_to_its_budget():
    on_ranks(1, check_memory)


def check_custom_mixers():
    from support import messages_of

    from primus_hybrid.layers.delta import GDN
    from primus_hybrid.shapes import GDNShape

    recipe = runpy.run_path(str(ROOT / "recipes/custom_mixer.py"))

    class Promising(recipe["GatedConv"]):
        cacheable = True

    class Summing(GDN):
        def forward(self, x, documents):
            return super().forward(x + 0.1 * x.cumsum(0), documents)

    register_mixer("G", GDNShape, Summing)
    register_mixer("C", recipe["GatedConvShape"], Promising)
    for pattern, notes in (("C+", 0), ("CG", 1)):
        model, results = random_model([*MIXED[:1], *MIXED[3:6], MIXED[-1], f"hybrid_layer_pattern={pattern}"]), []
        said = messages_of(lambda: results.extend(decoded(model)))  # noqa: B023
        assert sum("Summing is not cacheable" in text for text in said) == notes
        assert_uncached(model, *results)


def test_a_custom_mixer_keeps_a_cache_only_if_its_own_class_says_that_it_can():
    on_ranks(1, check_custom_mixers)
