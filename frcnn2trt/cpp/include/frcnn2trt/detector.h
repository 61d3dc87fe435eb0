// Runs an output folder of frcnn2trt. This is the library's only public header.
//
//     frcnn2trt::Detector detector("build/my_model");
//     for (const auto& found : detector.detect({pixels, height, width, stride, frcnn2trt::Color::bgr}))
//         use(found.box, found.score, detector.classes()[found.label]);
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace frcnn2trt {

/// The model failed its verification, or cannot run here. Every message names the cause and the fix.
class Error : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// A file, an option or an image is wrong.
class InputError : public Error {
public:
    using Error::Error;
};

/// The order of the first three channels. It means nothing for fewer.
enum class Color { rgb, bgr };
enum class SampleType { uint8, float32 };
enum class Layout { nchw, nhwc };

struct Size {
    int height = 0;
    int width = 0;
};

/// Interleaved pixels [H,W,C] in the host's memory, which stay the caller's. `stride` is the bytes from row to row.
struct ImageView {
    ImageView(const std::uint8_t* bytes, int height, int width, std::size_t row_bytes, Color order, int count = 3)
        : pixels(bytes), size{height, width}, stride(row_bytes), color(order), channels(count) {}

    /// Floats are in 0..1, unless the model's mean and std are of another range.
    ImageView(const float* floats, int height, int width, std::size_t row_bytes, Color order, int count = 3)
        : pixels(floats),
          size{height, width},
          stride(row_bytes),
          color(order),
          channels(count),
          type(SampleType::float32) {}

    const void* pixels;
    Size size;
    std::size_t stride;
    Color color;
    int channels;
    SampleType type = SampleType::uint8;
};

/// The graph's own input tensor.
struct InputFormat {
    std::optional<Size> size;  ///< Empty if it takes any size.
    int channels = 0;
    SampleType type = SampleType::float32;
    Layout layout = Layout::nchw;
    Color color = Color::rgb;
    int min_batch = 0;
    int max_batch = 0;
};

struct Box {
    float x1 = 0;
    float y1 = 0;
    float x2 = 0;
    float y2 = 0;
};

struct Keypoint {
    float x = 0;
    float y = 0;
    float score = 0;
};

/// The rectangle of the image outside which a mask is zero. A pixel above 0.5 belongs to the object.
struct Mask {
    int top = 0;
    int left = 0;
    Size size;
    std::vector<float> probabilities;  ///< Row by row.

    /// The probability at any pixel of the image.
    [[nodiscard]] float at(int y, int x) const;
};

/// One object, in the image's own pixels. What the model has no head for is empty.
struct Detection {
    Box box;
    float score = 0;
    int label = 0;  ///< The model's own number, and an index into Detector::classes().
    Mask mask;
    std::vector<float> box_mask;  ///< The graph's M×M probabilities within the box, row by row.
    std::vector<Keypoint> keypoints;
    std::map<std::string, std::vector<float>> vectors;  ///< "probabilities" and "features", from graph.also_output.
};

/// An image's detections, by descending score.
struct ImageResult : std::vector<Detection> {
    /// False if a budget ran out on this image, so that boxes may be missing. Empty if the graph does not say.
    std::optional<bool> exact;
};

struct Options {
    float min_score = 0;                              ///< The lowest score to keep.
    std::map<std::string, float> min_score_by_class;  ///< The same for single classes, by name.
    bool paste_masks = true;                          ///< False leaves Detection::mask empty, which is quicker.
    bool stretch = false;                             ///< Stretch other aspect ratios to a fixed input.size.
    bool ignore_verdict = false;                      ///< Open a folder that failed its verification.
    std::optional<int> device;                        ///< The GPU. The default is the thread's current one.
    std::optional<int> batch_size;  ///< The default is the graph's largest on a GPU, and its smallest on a CPU.
    std::function<void(const std::string&)> on_warning;  ///< The default writes to standard error.
};

/// Threads may share a detector, and then take turns. For threads that run side by side, make one for each.
class Detector {
public:
    /// `folder` is one that `frcnn2trt convert` or `build-engine` wrote.
    explicit Detector(const std::filesystem::path& folder, Options options = {});
    Detector(Detector&& other) noexcept;
    Detector& operator=(Detector&& other) noexcept;
    ~Detector();

    ImageResult detect(const ImageView& image);

    /// Any number of images, with a result for each. At any size, a torchvision model pads them all to the largest.
    std::vector<ImageResult> detect_batch(const std::vector<ImageView>& images);

    /// For an engine of a fixed size: `count` images on its GPU, back to back and exactly as input() describes them.
    /// It first waits for the work on `stream`, a cudaStream_t. The default is CUDA's default stream.
    std::vector<ImageResult> detect_on_gpu(const void* images, int count = 1, void* stream = nullptr);

    /// What Detection::mask would hold, for a detection in an image of that size.
    [[nodiscard]] Mask paste_mask(const Detection& found, Size image) const;

    /// The name of each label.
    [[nodiscard]] const std::vector<std::string>& classes() const;
    [[nodiscard]] const InputFormat& input() const;
    /// What runs the graph, such as "TensorRT 10.3.0 on Orin".
    [[nodiscard]] std::string description() const;

private:
    class Pipeline;
    std::unique_ptr<Pipeline> pipeline_;
};

}  // namespace frcnn2trt
