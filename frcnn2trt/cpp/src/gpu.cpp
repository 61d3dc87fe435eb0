#include "gpu.h"

#include "text.h"

namespace frcnn2trt {
namespace {

void check(cudaError_t status, const char* action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or it would be reported again by the next launch
    throw Error(text("CUDA cannot ", action, ": ", cudaGetErrorString(status), "."));
}

}  // namespace

CurrentGpu::CurrentGpu(int ordinal) noexcept : ordinal_(ordinal) {
    // If these fail, so does the next call, which says why.
    cudaGetDevice(&earlier_);
    cudaSetDevice(ordinal);
}

CurrentGpu::~CurrentGpu() {
    if (earlier_ != ordinal_) cudaSetDevice(earlier_);
}

Gpu::Gpu(std::optional<int> ordinal) {
    int count = 0;
    if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess)
        throw Error(text("The engine cannot run, because CUDA finds no GPU: ", cudaGetErrorString(status),
                         ". `frcnn2trt doctor` checks the driver. For the CPU, build the library with "
                         "-DFRCNN2TRT_BACKEND=onnxruntime."));
    check(cudaGetDevice(&ordinal_), "name the current GPU");
    ordinal_ = ordinal.value_or(ordinal_);
    if (ordinal_ < 0 || ordinal_ >= count)
        throw InputError(text("There is no GPU ", ordinal_, ". Give an Options::device from 0 to ", count - 1, "."));

    const CurrentGpu scope(ordinal_);
    check(cudaSetDevice(ordinal_), "use the GPU");
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal_), "describe the GPU");
    name_ = properties.name;
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
    stream_.reset(stream);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
    ready_.reset(event);
}

GpuBuffer Gpu::allocate(std::size_t bytes) {
    GpuBuffer buffer;
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), "allocate the engine's buffers");
    buffer.device.reset(memory);
    check(cudaMallocHost(&memory, bytes), "allocate pinned memory");
    buffer.pinned.reset(memory);
    return buffer;
}

void Gpu::copy(void* to, const void* from, std::size_t bytes) const {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copy a tensor");
}

void Gpu::wait_for(const void* memory, cudaStream_t theirs) const {
    cudaPointerAttributes place{};
    check(cudaPointerGetAttributes(&place, memory), "locate the pixels");
    if (place.type == cudaMemoryTypeUnregistered)
        throw InputError("These pixels are in the host's memory. Give them to detect(), and not to detect_on_gpu().");
    if (place.type == cudaMemoryTypeDevice && place.device != ordinal_)
        throw InputError(text("These pixels are on GPU ", place.device, ", and the engine is on GPU ", ordinal_,
                              ". Set Options::device."));
    check(cudaEventRecord(ready_.get(), theirs), "mark your stream");
    check(cudaStreamWaitEvent(stream(), ready_.get(), 0), "wait for your stream");
}

CudaGraph Gpu::capture(const std::function<bool()>& enqueue) const {
    // In CUDA's global mode, other threads' calls would break the capture.
    check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "start a capture");
    const bool is_enqueued = enqueue();
    cudaGraph_t recorded = nullptr;
    check(cudaStreamEndCapture(stream(), &recorded), "capture the engine");
    const CudaOwner<cudaGraph_t, cudaGraphDestroy> owner(recorded);
    if (!is_enqueued) throw Error("The engine cannot be captured.");
    cudaGraphExec_t graph = nullptr;
    check(cudaGraphInstantiateWithFlags(&graph, recorded, 0), "instantiate the engine's graph");
    return CudaGraph(graph);
}

void Gpu::launch(const CudaGraph& graph) const { check(cudaGraphLaunch(graph.get(), stream()), "launch the engine"); }

void Gpu::synchronise() const { check(cudaStreamSynchronize(stream()), "finish the engine's run"); }

}  // namespace frcnn2trt
