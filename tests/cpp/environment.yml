# What the C++ tests need beside CMake and a compiler.
channels: [conda-forge]
dependencies:
  - clang-22  # for the headers that clang-tidy needs
  - clang-tools=22.1
  - cuda-crt-dev_linux-64
  - cuda-cudart-dev
  - libopencv=4.13=headless*
  - nlohmann_json
  - onnxruntime-cpp=1.24.2=*cpu*
  - openssl
