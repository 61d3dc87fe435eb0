# A small Cascade Mask R-CNN that train.py trained in MMDetection on generated shapes. The checkpoint holds its config.
model:
  framework: mmdetection
  weights: epoch_1.pth
input:
  size: [192, 256]
  batch: {min: 1, opt: 1, max: 4}
precision: fp32
