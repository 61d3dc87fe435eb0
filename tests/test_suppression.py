import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms

from frcnn2trt.static.ranking import DEAD, MAX_TOP_K, top_k
from frcnn2trt.static.suppression import overlap_matrix, rounds_needed, suppress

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


def ours(boxes, labels, valid, threshold, rounds, dtype=torch.float32):
    keep, settled = suppress(overlap_matrix(boxes[None], threshold, labels[None]), valid[None], rounds, dtype)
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
    boxes, labels, valid = case = unpack([(3 * index, 0, 10, 10, 0, True) for index in range(61)], 1.0)
    assert rounds_needed(overlap_matrix(boxes[None], 0.5, labels[None]), valid[None]) == 61
    assert ours(*case, 0.5, 61) == (greedy(*case, 0.5), True)
    assert not ours(*case, 0.5, 59)[1]


def test_chained_top_k_takes_no_row_twice_even_among_dead_ones():
    scores = torch.randn(2, 9000, generator=torch.Generator().manual_seed(0))
    scores[1, 100:] = DEAD
    values, indices = top_k(scores, 2 * MAX_TOP_K + 5)
    assert torch.equal(values, scores.topk(values.shape[1]).values)
    assert torch.equal(scores.gather(1, indices), values)
    assert all(len(row.unique()) == len(row) for row in indices)
