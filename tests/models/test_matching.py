"""The matching join, against its definition written out word by word."""

import random
from copy import deepcopy
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import cosine_similarity

from bertlab.data.batch import Bundle
from bertlab.models.decomposed.matching import Pairs, compare, matching_of
from bertlab.models.decomposed.network import segments_of
from bertlab.models.io.load import build_network
from tests import tiny
from tests.models.test_packed import layout, pack, pairs, stock


def defined_features(ids, states, split, special_ids):
    """For the tokens of one pair, of which `split` belong to the first text."""
    words = [
        [n for n in side if ids[n] not in special_ids] for side in (range(split), range(split, len(ids)))
    ]
    centred, features = states - states[words[0] + words[1]].mean(0), states.new_zeros(len(ids), 10)
    for own, other in (words, words[::-1]):
        bigrams = {(ids[a], ids[b]) for a, b in pairwise(other) if b == a + 1}
        for n in own:
            mine = {(ids[a], ids[a + 1]) for a in (n - 1, n) if a in own and a + 1 in own}
            cosines = [0, *(cosine_similarity(centred[n], centred[m], 0) for m in other)]
            found = [ids[n] in [ids[m] for m in other], bool(mine & bigrams), max(cosines)]
            features[n, :3] = torch.tensor(found, dtype=states.dtype)
    means = [features[side, :3].mean(0).nan_to_num() for side in words]
    overall = cosine_similarity(*(states[side].mean(0).nan_to_num() for side in words), 0)
    features[[n for n, one in enumerate(ids) if one in special_ids], 3:] = torch.cat([*means, overall[None]])
    return features


@pytest.mark.parametrize("seed", range(4))
def test_features_follow_their_definition_whatever_shares_the_batch(seed):
    rng, tokenizer = random.Random(seed), tiny.wordpiece()
    texts = [(tiny.sentence(rng, 12), tiny.sentence(rng, 30)) for _ in range(3 * seed)]
    texts += [
        ("the red cat 猫 runs", "猫 runs near the red cat"),
        ("a dog", ""),
    ]  # With unknown words, and none.
    batch = pack(tokenizer, texts)
    states = torch.randn(batch.token_count, 6, dtype=torch.float64) + 2
    plan = Bundle.of(Pairs.plan(batch, tokenizer.all_special_ids, (seed * 20, 1))).contents()
    found = compare(*(states[rows] for rows in plan.rows), *plan.ids).flatten(0, 1)[plan.slots]
    sizes = batch.lengths.tolist()
    expected = [
        defined_features(ids.tolist(), own, split, tokenizer.all_special_ids)
        for ids, own, (split, _) in zip(
            batch.input_ids.split(sizes), states.split(sizes), batch.segment_lengths, strict=True
        )
    ]
    assert expected[-2][:, 1].sum() == 6
    torch.testing.assert_close(found[: batch.token_count], torch.cat(expected))


def test_it_starts_as_the_plain_join_and_never_touches_the_stored_states():
    model, tokenizer = stock("bert", "span")
    plain, match = (
        build_network(deepcopy(model), tokenizer, "span", layout(2).but(join=join))
        for join in ("plain", "match")
    )
    batch = pack(tokenizer, pairs())
    assert torch.equal(match(batch).logits, plain(batch).logits)
    torch.nn.init.normal_(matching_of(match.model).vectors, std=0.01)
    assert not torch.allclose(match(batch).logits, plain(batch).logits, atol=1e-2)
    torch.testing.assert_close(*(one.encode(segments_of(batch)) for one in (match, plain)), atol=0, rtol=0)


def test_a_plain_layout_is_described_as_in_format_1():
    """A passage cache knows its model by a hash of this text."""
    released = '{"sep_layers":2,"cached":"second","first_budget":20,"second_budget":90,"second_position":0}'
    assert layout(2).model_dump_json() == released != layout(2).but(join="match").model_dump_json()
