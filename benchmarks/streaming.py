"""`detector.stream` beside the plain loop, with decoding as slow as inference: python benchmarks/streaming.py DIR

The source waits as long as one inference takes, as a camera or a hardware decoder does. A decoder that computes for
that long needs a core of its own to overlap with a model on the CPU.
"""

import sys
import time
from collections.abc import Iterator
from statistics import median

import numpy as np

import frcnn2trt
from frcnn2trt.data.images import built_in_images

FRAMES = 40
ROUNDS = 5


def main(folder: str) -> None:
    detector = frcnn2trt.load(folder)
    frame = next(built_in_images(detector.contract.input.size, detector.contract.channels)).frame

    def source(decoding_seconds: float) -> Iterator[np.ndarray]:
        for _ in range(FRAMES):
            time.sleep(decoding_seconds)
            yield frame

    def seconds_a_frame(results: Iterator[object]) -> float:
        start = time.perf_counter()
        assert sum(1 for _ in results) == FRAMES
        return (time.perf_counter() - start) / FRAMES

    detector([frame])
    ratios = []
    for _ in range(ROUNDS):
        inference = seconds_a_frame(detector([each]) for each in source(0))
        plain = seconds_a_frame(detector([each]) for each in source(inference))
        streamed = seconds_a_frame(detector.stream(source(inference)))
        ratios.append(plain / streamed)
        print(f"inference {inference * 1e3:.1f} ms, plain loop {1 / plain:.1f} fps, stream {1 / streamed:.1f} fps")
    print(
        f"{median(ratios):.2f} times the plain loop ({min(ratios):.2f} to {max(ratios):.2f}), {detector.runner.title}"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
