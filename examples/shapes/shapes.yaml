# The embedded example: a small detector that train.py trained on generated shapes.
model:
  factory: model.py:build
  weights: weights.pth
  classes: [__background__, circle, square, triangle]
input:
  size: [192, 256]
  batch: {min: 1, opt: 1, max: 4}
precision: fp32
