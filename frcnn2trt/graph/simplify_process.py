"""Runs onnxsim on one file, in place. It is a script, so that a crash in onnxsim's C++ ends only this process."""

import sys


def main(path: str) -> None:
    # onnxsim imports torch if it can, which takes seconds, for features that we do not use.
    sys.modules["torch"] = None  # type: ignore[assignment]
    import onnx
    import onnxsim

    # Larger constants, such as the rank triangle of a long list of boxes, are better computed than stored.
    simplified, _ = onnxsim.simplify(onnx.load(path), tensor_size_threshold="8MB", certify=False)
    onnx.save(simplified, path)


if __name__ == "__main__":
    main(sys.argv[1])
