"""The shipped modeling file keeps the documents of a padding-free batch apart."""

import pytest
import torch
from convert_cases import random_ids, random_weights, slow_but, tiny_config
from transformers import DataCollatorWithFlattening, DynamicCache

from primus_hybrid.convert.hf.export import hf_model

SMALL = {"hidden_size": 32, "ffn_hidden_size": 48, "kv_channels": 16, "mamba_head_dim": 8, "moe_ffn_hidden_size": 16}
EVERY_LAYER = "KG-M+E**"
LENGTHS = [9, 1, 70, 2, 13, 1, 3]
MARKS = {
    "positions": {},
    "positions from 2": {"position_ids_start": 2},
    "seq_idx": {"return_position_ids": False, "return_seq_idx": True},
    "cu_seq_lens": {"return_position_ids": False, "return_flash_attn_kwargs": True},
    "all three": {"return_seq_idx": True, "return_flash_attn_kwargs": True},
}


def model_of(pattern, **settings):
    windows = [4, 0][: pattern.count("*")]
    config = tiny_config("gdn_tiny", pattern, attention_windows=windows, **SMALL | settings)
    return hf_model(random_weights(config), native=True)


def documents(lengths=LENGTHS):
    return random_ids(1, sum(lengths))[0].split(lengths)


def packed(documents, **marks):
    return DataCollatorWithFlattening(**marks)([{"input_ids": ids} for ids in documents])


def alone(model, documents):
    return torch.cat([model(ids[None], use_cache=False).logits[0] for ids in documents])


@pytest.mark.slow
@torch.no_grad()
def test_learned_positions_begin_anew_with_each_document():
    model, texts = model_of("G-", num_learned_positions=max(LENGTHS)), documents()
    for marks in MARKS.values():
        found = model(**packed(texts, **marks), use_cache=False).logits[0]
        torch.testing.assert_close(found, alone(model, texts), atol=1e-4, rtol=0)


@pytest.mark.parametrize("marks", slow_but(MARKS, "positions"))
@torch.no_grad()
def test_each_document_has_the_logits_that_it_has_alone(marks):
    model = model_of(EVERY_LAYER)
    output = model(**packed(documents(), **MARKS[marks]))
    torch.testing.assert_close(output.logits[0], alone(model, documents()), atol=1e-4, rtol=0)
    assert output.cache is None


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_rows_may_hold_both_documents_and_padding(attention):
    model = model_of(EVERY_LAYER, linear_allow_neg_eigval=True, mla_output_gate=True, post_norm_attention_blocks=True)
    model.config._attn_implementation = attention
    model = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    texts = documents([5, 7, 9, 3, 6])
    ids, positions, mask = torch.zeros(3, 3, 12, dtype=torch.long)
    for row, (start, own) in enumerate([(0, texts[:2]), (3, texts[2:3]), (1, texts[3:])]):
        batch = packed(own)
        place = row, slice(start, start + batch["input_ids"].shape[1])
        ids[place], positions[place], mask[place] = batch["input_ids"][0], batch["position_ids"][0], 1
    logits = model(ids, attention_mask=mask, position_ids=positions).logits
    torch.testing.assert_close(logits[mask.bool()], alone(model, texts), atol=1e-4, rtol=0)
    assert logits.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_the_gradients_are_those_of_the_documents_alone(checkpointing):
    expected, found = model_of(EVERY_LAYER).train(), model_of(EVERY_LAYER).train()
    if checkpointing:
        found.gradient_checkpointing_enable(checkpointing)
    targets = sum(LENGTHS) - len(LENGTHS)
    for ids in documents():
        expected(ids[None], labels=ids[None], num_items_in_batch=targets).loss.backward()
    found(**packed(documents())).loss.backward()
    for (name, weight), reference in zip(found.named_parameters(), expected.parameters(), strict=True):
        assert reference.grad.any(), name
        assert (weight.grad - reference.grad).norm() < 1e-4 * reference.grad.norm(), name


@torch.no_grad()
def test_a_gap_of_padding_begins_no_document():
    model, ids = model_of("+-"), random_ids(1, 8)
    mask = torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1]])
    counting_the_gap = model(ids, attention_mask=mask, position_ids=torch.arange(8)[None])
    torch.testing.assert_close(counting_the_gap.logits, model(ids, attention_mask=mask).logits)
    skipping_it = model(ids, attention_mask=mask, position_ids=mask.cumsum(1) - 1)
    torch.testing.assert_close(skipping_it.logits[mask.bool()], alone(model, [ids[mask.bool()]]), atol=1e-4, rtol=0)


def test_a_cache_or_a_mask_of_pairs_is_refused_beside_documents():
    model, batch = model_of("G+"), packed(documents([3, 4]))
    for further in ({"cache": DynamicCache(config=model.config)}, {"attention_mask": torch.ones(1, 1, 7, 7).bool()}):
        with pytest.raises(ValueError, match="several documents"):
            model(**batch, **further)
