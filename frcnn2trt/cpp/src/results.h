// From a graph's outputs to detections in each image's own pixels.
#pragma once

#include "feed.h"

namespace frcnn2trt {

// The detections in one row of the batch that reach their label's score in `min_scores`. Their masks are compact.
ImageResult read_outputs(const Buffers& outputs, std::size_t row, Size image, const Contract& contract,
                         const std::vector<float>& min_scores);

// A compact mask in the pixels of the image, pasted as the model's framework does it.
Mask paste_mask(const Detection& found, Size image, const Contract& contract);

}  // namespace frcnn2trt
