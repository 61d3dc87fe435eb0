#include "contract.h"

#include <algorithm>
#include <cmath>

#include "text.h"

namespace frcnn2trt {
namespace {

// Each framework's own steps, in doubles, because a side that ends on a rounding boundary shows their order.
double scaled_side(const Resize& resize, int side, Size size) {
    const double shorter = std::min(size.height, size.width);
    const double longer = std::max(size.height, size.width);
    if (resize.method == ResizeMethod::pillow) {  // detectron2 scales to min_size, and then back down to max_size
        const auto to_min_size = [&](double old) {
            return old == shorter ? resize.min_size : resize.min_size / shorter * old;
        };
        const double longest = to_min_size(longer);
        return std::floor(to_min_size(side) * (longest > resize.max_size ? resize.max_size / longest : 1) + 0.5);
    }
    const auto scale = [&](double limit, double own) -> double {
        return resize.float32_scale ? 1 / static_cast<float>(own) * static_cast<float>(limit) : limit / own;
    };
    const double scaled = side * std::min(scale(resize.min_size, shorter), scale(resize.max_size, longer));
    return std::floor(resize.method == ResizeMethod::floats ? scaled : scaled + 0.5);
}

}  // namespace

Size Resize::resized(Size size) const {
    if (keeps_size) return size;
    if (fixed_size) return *fixed_size;
    const double height = scaled_side(*this, size.height, size);
    const double width = scaled_side(*this, size.width, size);
    if (std::min(height, width) < 1 || std::max(height, width) > largest_side)
        throw InputError(text("An image of ", size, " is too thin for the model to resize. Crop it."));
    return {static_cast<int>(height), static_cast<int>(width)};
}

Size Resize::padded(Size size) const {
    const auto round_up = [this](int side) { return (side + size_divisible - 1) / size_divisible * size_divisible; };
    return {round_up(size.height), round_up(size.width)};
}

std::size_t Tensor::bytes() const {
    std::size_t total = type == ElementType::uint8 ? 1 : 4;
    for (const std::int64_t axis : shape) total *= axis;
    return total;
}

Size Contract::graph_size(Size image) const { return input.size ? *input.size : resize.resized(image); }

double Contract::scale_of(Size image) const {
    const Size seen = resize.resized(input.size.value_or(image));
    return std::min(static_cast<double>(seen.height) / image.height, static_cast<double>(seen.width) / image.width);
}

std::vector<Size> Contract::padded_sizes(const std::vector<ImageView>& images) const {
    std::vector<Size> sizes;
    Size largest;
    for (const ImageView& image : images) {
        const Size size = input.size ? *input.size : resize.padded(resize.resized(image.size));
        sizes.push_back(size);
        largest = {std::max(largest.height, size.height), std::max(largest.width, size.width)};
    }
    // detectron2 and MMDetection, which count labels from 0, pad each image alone. torchvision pads a whole list alike.
    if (first_label != 0) std::fill(sizes.begin(), sizes.end(), largest);
    return sizes;
}

std::vector<Tensor> Contract::inputs(BatchShape batch) const {
    const auto [height, width] = batch.padded;
    const Shape planar{batch.images, input.channels, height, width};
    const Shape interleaved{batch.images, height, width, input.channels};
    const ElementType type = input.type == SampleType::uint8 ? ElementType::uint8 : ElementType::float32;
    std::vector<Tensor> tensors{{"images", type, input.layout == Layout::nchw ? planar : interleaved}};
    if (!input.size) tensors.push_back({"image_sizes", ElementType::int32, {batch.images, 2}});
    return tensors;
}

std::vector<Tensor> Contract::outputs(int images) const {
    constexpr ElementType floats = ElementType::float32;
    std::vector<Tensor> tensors{
        {"num_dets", ElementType::int32, {images, 1}},
        {"det_boxes", floats, {images, detections, 4}},
        {"det_scores", floats, {images, detections}},
        {"det_classes", ElementType::int32, {images, detections}},
    };
    if (mask_size) tensors.push_back({"det_masks", floats, {images, detections, mask_size->height, mask_size->width}});
    if (keypoints > 0) tensors.push_back({"det_keypoints", floats, {images, detections, keypoints, 3}});
    for (const auto& [name, width] : vectors) tensors.push_back({"det_" + name, floats, {images, detections, width}});
    if (exact_output) tensors.push_back({"det_exact", ElementType::int32, {images, 1}});
    return tensors;
}

}  // namespace frcnn2trt
