import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms

from frcnn2trt.static.ops import DEAD, MAX_TOP_K, top_k
from frcnn2trt.static.suppression import Group, Suppression

# A small grid makes duplicates, empty boxes and overlaps exactly at the threshold common.
coordinate = st.integers(0, 10)
rows = st.lists(st.tuples(*[coordinate] * 4, st.integers(0, 2), st.booleans()), min_size=1, max_size=40)
thresholds = st.sampled_from([0.0, 0.1, 0.2, 0.25, 0.3, 0.5, 0.6, 0.7, 1.0])


def unpack(rows, scale):
    table = torch.tensor(rows, dtype=torch.float32)
    return torch.cat([table[:, :2], table[:, :2] + table[:, 2:4]], dim=1) * scale, table[:, 4].int(), table[:, 5] > 0


def greedy(boxes, labels, valid, threshold):
    kept = set()
    for label in labels.unique():
        members = (valid & (labels == label)).nonzero()[:, 0]
        kept |= set(members[nms(boxes[members], -members.float(), threshold)].tolist())
    return kept


def needs(boxes, labels, valid, threshold):
    return Suppression(threshold, len(boxes), 1, None, torch.float32).needs(
        Group(boxes[None], valid[None], labels[None])
    )


def ours(boxes, labels, valid, threshold, rounds, dtype=torch.float32, undecided=None):
    suppress = Suppression(threshold, len(boxes), rounds, undecided, dtype)
    keep, settled = suppress(Group(boxes[None], valid[None], labels[None]))
    return set(keep[0].nonzero()[:, 0].tolist()), bool(settled)


@given(rows, thresholds, st.sampled_from([1.0, 1e-3, 137.3]), st.sampled_from([torch.float32, torch.float16]))
def test_the_fixed_point_is_torchvisions_nms(rows, threshold, scale, dtype):
    case = unpack(rows, scale)
    assert ours(*case, threshold, 41, dtype) == (greedy(*case, threshold), True)


@given(rows, thresholds, st.sampled_from([1, 3, 5]))
def test_too_few_rounds_lose_boxes_but_add_none_and_say_so(rows, threshold, rounds):
    case = unpack(rows, 1.0)
    kept, settled = ours(*case, threshold, rounds)
    assert kept <= greedy(*case, threshold)
    assert kept == greedy(*case, threshold) or not settled


@pytest.mark.parametrize("tenths", range(1, 10))
def test_an_overlap_exactly_at_the_threshold_goes_torchvisions_way(tenths):
    case = unpack([(0, 0, 10, 1, 0, True), (0, 0, tenths, 1, 0, True)], 1.0)
    assert ours(*case, tenths / 10, 3)[0] == greedy(*case, tenths / 10)


def test_a_long_chain_needs_one_round_per_link():
    case = unpack([(3 * index, 0, 10, 10, 0, True) for index in range(61)], 1.0)
    assert needs(*case, 0.5) == (61, 57)
    assert ours(*case, 0.5, 61) == (greedy(*case, 0.5), True)
    assert not ours(*case, 0.5, 59)[1]
    assert ours(*case, 0.5, 61, undecided=57) == (greedy(*case, 0.5), True)
    assert not ours(*case, 0.5, 61, undecided=56)[1]
    assert not ours(*case, 0.5, 59, undecided=57)[1]


@given(st.integers(0, 10**6), st.sampled_from([1, 4, 16, 64]), st.sampled_from([7, 9, 33]))
def test_finishing_on_the_undecided_is_exact_or_says_that_it_is_not(seed, room, rounds):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(120, 2, generator=generator) * 30
    case = torch.cat([corners, corners + 12], 1), torch.zeros(120).int(), torch.rand(120, generator=generator) > 0.1
    (kept, exact), needed = ours(*case, 0.5, rounds, torch.float16, room), needs(*case, 0.5)
    assert kept <= greedy(*case, 0.5)
    assert kept == greedy(*case, 0.5) or not exact
    assert exact or needed.rounds > rounds or needed.undecided > room


def test_chained_top_k_takes_no_row_twice_even_among_dead_ones():
    scores = torch.randn(2, 9000, generator=torch.Generator().manual_seed(0))
    scores[1, 100:] = DEAD
    values, indices = top_k(scores, 2 * MAX_TOP_K + 5)
    assert torch.equal(values, scores.topk(values.shape[1]).values)
    assert torch.equal(scores.gather(1, indices), values)
    assert all(len(row.unique()) == len(row) for row in indices)
