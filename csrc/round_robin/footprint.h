#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

namespace pgx::round_robin {

// The memory that a call reads and writes. A strided tensor counts with its gaps.
class Footprint {
 public:
  Footprint() = default;
  template <typename Written, typename Read>
  Footprint(const Written& written, const Read& read) {
    add(written, true);
    add(read, false);
  }

  void merge(const Footprint& other) { spans_.append(other.spans_); }

  bool conflictsWith(const Footprint& other) const {
    for (const Span& own : spans_) {
      for (const Span& theirs : other.spans_) {
        if ((own.written || theirs.written) && own.begin < theirs.end && theirs.begin < own.end) {
          return true;
        }
      }
    }
    return false;
  }

 private:
  struct Span {
    uintptr_t begin;
    uintptr_t end;
    bool written;
  };

  void add(std::nullptr_t, bool) {}

  template <typename Item>
  void add(const std::vector<Item>& list, bool written) {
    for (const Item& item : list) {
      add(item, written);
    }
  }

  void add(const at::Tensor& tensor, bool written) {
    if (!tensor.defined() || tensor.numel() == 0) {
      return;
    }
    // Without plain memory, such as a sparse one, a tensor conflicts only with itself.
    auto begin = reinterpret_cast<uintptr_t>(tensor.unsafeGetTensorImpl());
    size_t bytes = 1;
    if (tensor.has_storage() && !tensor.is_nested()) {
      int64_t last = 0;
      for (int64_t dimension = 0; dimension < tensor.dim(); ++dimension) {
        last += (tensor.sizes()[dimension] - 1) * tensor.strides()[dimension];
      }
      begin = reinterpret_cast<uintptr_t>(tensor.storage().data()) +
              tensor.storage_offset() * tensor.itemsize();
      bytes = (last + 1) * tensor.itemsize();
    }
    if (!spans_.empty() && spans_.back().end == begin && spans_.back().written == written) {
      spans_.back().end += bytes;
    } else {
      spans_.push_back({begin, begin + bytes, written});
    }
  }

  c10::SmallVector<Span, 2> spans_;
};

}  // namespace pgx::round_robin
