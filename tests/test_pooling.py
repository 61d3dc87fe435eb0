import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import MultiScaleRoIAlign

from frcnn2trt.static import pooling
from frcnn2trt.static.description import PoolerSettings

SIDE = 128
position = st.one_of(st.sampled_from([0.0, 0.25, 16.0, 32.0, 64.0, 127.5, 128.0]), st.floats(0, SIDE, width=32))
boxes = st.lists(st.tuples(*[position] * 4), min_size=1, max_size=8)
# An FPN; one map; two of equal stride, as in MobileNet; and a gap, which leaves a level with no map.
strides = st.sampled_from([(4, 8, 16, 32), (16,), (32, 32), (4, 16)])


def pool_both_ways(make_pooler, rows, strides, output_size, sampling_ratio, shortfall=0):
    """`shortfall` crops the maps, as unpadded convolutions do, so that samples fall past their border."""
    generator = torch.Generator().manual_seed(0)
    features = [torch.randn(2, 3, SIDE // s - shortfall, SIDE // s, generator=generator) for s in strides]
    corners = torch.tensor(rows).view(-1, 2, 2)
    first = torch.cat([corners.amin(dim=1), corners.amax(dim=1)], dim=1)
    proposals = torch.stack([first, first.flip(0)])
    names = [str(level) for level in range(len(strides))]
    reference = MultiScaleRoIAlign(names, output_size, sampling_ratio, canonical_scale=64)
    expected = reference(dict(zip(names, features, strict=True)), list(proposals), [(SIDE, SIDE)] * 2)
    pooler = make_pooler(PoolerSettings(names, output_size, sampling_ratio, 64, 4), reference.scales)
    return pooler(features, proposals).permute(0, 3, 1, 2), expected


def gather_pooler(settings, scales):
    return pooling.GatherPooler(settings, scales, 2, torch.float32)


@given(boxes, strides, st.sampled_from([(7, 7), (3, 5), (1, 1)]), st.integers(1, 3), st.integers(0, 1))
def test_gathering_is_torchvisions_pooling(rows, strides, output_size, sampling_ratio, shortfall):
    ours, expected = pool_both_ways(gather_pooler, rows, strides, output_size, sampling_ratio, shortfall)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@given(boxes, strides, st.sampled_from([-1, 2]))
def test_the_native_pooler_is_torchvisions_pooling(rows, strides, sampling_ratio):
    torch.testing.assert_close(*pool_both_ways(pooling.NativePooler, rows, strides, (7, 7), sampling_ratio))


@pytest.mark.parametrize("limit", [1, 10_000])
def test_chunks_do_not_change_the_result(monkeypatch, limit):
    monkeypatch.setattr(pooling, "MAX_CHUNK_ELEMENTS", limit)
    rows = [(index, 2.0 * index, 20.0 * index, 100.0) for index in range(7)]
    torch.testing.assert_close(*pool_both_ways(gather_pooler, rows, (4, 8), (7, 7), 2), atol=1e-4, rtol=0)
