# The example with masks and keypoints, which train.py trained on generated shapes.
model:
  factory: heads.py:build
  weights: heads.pth
  classes: [__background__, circle, square, triangle]
input:
  size: [192, 256]
  batch: {min: 1, opt: 1, max: 4}
precision: fp32
