# A small Mask R-CNN, with keypoints too, that train.py trained in detectron2 on generated shapes.
model:
  framework: detectron2
  framework_config: config.yaml
  weights: model_final.pth
  classes: [circle, square, triangle]
input:
  size: [192, 256]
  batch: {min: 1, opt: 1, max: 4}
precision: fp32
