// A loaded engine and its context. All that differs between TensorRT and TensorRT-RTX is here.
#pragma once

#include <NvInferRuntime.h>

#include "folder.h"

namespace frcnn2trt {

// Make and destroy it while its GPU is current.
class EngineSession {
public:
#ifdef FRCNN2TRT_RTX
    static constexpr bool is_rtx = true;
#else
    static constexpr bool is_rtx = false;
#endif

    EngineSession(const Folder& folder, const Options& options);
    ~EngineSession();

    [[nodiscard]] const nvinfer1::ICudaEngine& engine() const { return *engine_; }
    [[nodiscard]] nvinfer1::IExecutionContext& context() const { return *context_; }

    // Such as "TensorRT 10.3.0".
    static std::string title();
    // The errors that TensorRT has logged since the last call. Its calls return only null or false.
    static std::string take_errors();

private:
    void make_context(const Folder& folder, const Options& options);

    // Each must outlive those below it.
    std::unique_ptr<nvinfer1::IRuntime> runtime_;
    std::unique_ptr<nvinfer1::ICudaEngine> engine_;
#ifdef FRCNN2TRT_RTX
    std::filesystem::path cache_path_;
    std::function<void(const std::string&)> on_warning_;
    std::unique_ptr<nvinfer1::IRuntimeCache> cache_;
    std::unique_ptr<nvinfer1::IRuntimeConfig> config_;
#endif
    std::unique_ptr<nvinfer1::IExecutionContext> context_;
};

}  // namespace frcnn2trt
