// Reductions as NCCL's kernels do them: in the type itself, rounding at every step. An average of
// floats scales each input by a rounded 1/n, and one of integers divides the wrapped sum.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Half.h>

#include <cstring>

#include "wire.h"

namespace sim {

template <typename Visit>
auto visitType(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclInt8:
      return visit(int8_t{});
    case ncclUint8:
      return visit(uint8_t{});
    case ncclInt32:
      return visit(int32_t{});
    case ncclUint32:
      return visit(uint32_t{});
    case ncclInt64:
      return visit(int64_t{});
    case ncclUint64:
      return visit(uint64_t{});
    case ncclFloat16:
      return visit(c10::Half{});
    case ncclBfloat16:
      return visit(c10::BFloat16{});
    case ncclFloat8e4m3:
      return visit(c10::Float8_e4m3fn{});
    case ncclFloat8e5m2:
      return visit(c10::Float8_e5m2{});
    case ncclFloat32:
      return visit(float{});
    case ncclFloat64:
      return visit(double{});
    default:
      throw Fault(ncclInvalidArgument, "invalid type " + std::to_string(type));
  }
}

inline size_t widthOf(ncclDataType_t type) {
  return visitType(type, [](auto zero) { return sizeof zero; });
}

template <typename T>
using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <typename T>
std::span<T> elements(Bytes bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

// What a rank does to its own input. `factor` is null unless the operator is a PreMulSum.
inline void prepare(Bytes input, ncclDataType_t type, ncclRedOp_t op, const void* factor,
                    int ranks) {
  visitType(type, [&]<typename T>(T scale) {
    if (factor) {
      std::memcpy(&scale, factor, sizeof scale);
    } else if (op == ncclAvg && !std::is_integral_v<T>) {
      scale = T(Wide<T>(1.0 / ranks));
    } else {
      return;
    }
    for (T& value : elements<T>(input)) {
      value = T(Wide<T>(value) * Wide<T>(scale));
    }
  });
}

// Leaves the result in the first of the inputs.
inline void combine(const std::vector<Bytes>& inputs, ncclDataType_t type, ncclRedOp_t op) {
  visitType(type, [&]<typename T>(T) {
    const auto total = elements<T>(inputs[0]);
    for (size_t rank = 1; rank < inputs.size(); ++rank) {
      const auto input = elements<T>(inputs[rank]);
      for (size_t i = 0; i < total.size(); ++i) {
        const Wide<T> a = total[i], b = input[i];
        total[i] = T(op == ncclProd  ? a * b
                     : op == ncclMax ? std::max(a, b)
                     : op == ncclMin ? std::min(a, b)
                                     : a + b);
      }
    }
    if constexpr (std::is_integral_v<T>) {
      for (T& value : op == ncclAvg ? total : std::span<T>()) {
        value /= static_cast<T>(inputs.size());
      }
    }
  });
}

}  // namespace sim
