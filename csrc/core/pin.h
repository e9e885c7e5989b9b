// Keeps a tensor's memory alive, whatever is done to its storage.
//
// A reference to the tensor is not enough: `untyped_storage().resize_(0)`, a growing `resize_` and
// `share_memory_()` all free the memory of a storage that is still referenced.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace pgx {

// Dropping one can take the GIL: see Note [Tasks and the GIL].
using Pin = std::shared_ptr<void>;

// Each backend is a library of its own, and all use the function of the first that was loaded.
extern Pin (*pinStorage)(c10::StorageImpl& storage);

// Null for a tensor without plain memory.
inline Pin pin(const at::Tensor& tensor) {
  return tensor.has_storage() ? pinStorage(*tensor.storage().unsafeGetStorageImpl()) : nullptr;
}

// A private tensor with the address, shape and strides that this one has now. It holds a pin.
at::Tensor snapshot(const at::Tensor& tensor);

// Notices an output whose storage was given other memory, which the result then did not reach.
class OutputWatch {
 public:
  void add(const at::Tensor& output);
  // An output that was only freed does not count, since nobody can read it.
  bool anyMoved() const;

 private:
  struct Output {
    c10::Storage storage;
    const void* address;
    Pin pin;  // or the storage could get the same address again
  };
  c10::SmallVector<Output, 1> outputs_;
};

}  // namespace pgx
