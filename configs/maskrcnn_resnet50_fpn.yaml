# torchvision's maskrcnn_resnet50_fpn, trained on COCO. Paths are relative to this file.
model:
  architecture: maskrcnn_resnet50_fpn
  weights: COCO_V1  # downloaded on first use; or a checkpoint's path, or random
  # classes: [__background__, cat, dog]  # names for your own checkpoint's labels
  options:  # torchvision's keywords, here at its defaults
    min_size: 800
    max_size: 1333
    image_mean: [0.485, 0.456, 0.406]
    image_std: [0.229, 0.224, 0.225]
    rpn_pre_nms_top_n_test: 1000
    rpn_post_nms_top_n_test: 1000
    rpn_nms_thresh: 0.7
    rpn_score_thresh: 0.0
    box_score_thresh: 0.05
    box_nms_thresh: 0.5
    box_detections_per_img: 100
input:
  size: any  # or [height, width], which is faster if all your images have one size
  batch: {min: 1, opt: 1, max: 8}  # or one number
precision: fp16  # or fp32, or int8 with calibration.images
engine:
  backend: auto  # tensorrt where it imports and has a GPU, otherwise rtx
