// Building messages.
#pragma once

#include <sstream>
#include <string>

#include "frcnn2trt/detector.h"

namespace frcnn2trt {

inline std::ostream& operator<<(std::ostream& out, Size size) { return out << size.height << "×" << size.width; }

template <class... Parts>
std::string text(const Parts&... parts) {
    std::ostringstream out;
    (out << ... << parts);
    return out.str();
}

}  // namespace frcnn2trt
