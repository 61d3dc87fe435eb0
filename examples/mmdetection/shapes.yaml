# A small Mask R-CNN that train.py trained in MMDetection on generated shapes. The checkpoint holds its config and names.
model:
  framework: mmdetection
  weights: epoch_2.pth
input:
  size: [192, 256]
  batch: {min: 1, opt: 1, max: 4}
precision: fp32
