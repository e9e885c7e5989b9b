#include "core/host_buffers.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>

namespace pgx {
namespace {

Bytes bytesOf(const at::Tensor& tensor, bool write) {
  // Asking for a mutable pointer makes torch copy a copy-on-write tensor.
  void* data = write ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  return {static_cast<std::byte*>(data), tensor.nbytes()};
}

at::ScalarType sameWidth(size_t bytes) {
  switch (bytes) {
    case 1:
      return at::kByte;
    case 2:
      return at::kShort;
    case 4:
      return at::kInt;
    case 8:
      return at::kLong;
    default:
      return at::kComplexDouble;
  }
}

// The same memory as a tensor that autograd and inference mode know nothing of, in a dtype that
// copy_ supports and copies bit for bit. A lazy sign or conjugate needs the real dtype.
at::Tensor rawAlias(const at::Tensor& tensor, bool write) {
  const bool lazy = tensor.is_conj() || tensor.is_neg();
  at::Tensor alias = at::from_blob(bytesOf(tensor, write).data(), tensor.sizes(), tensor.strides(),
                                   lazy ? tensor.scalar_type() : sameWidth(tensor.itemsize()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

bool overlap(Bytes a, Bytes b) {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() &&
         b.data() < a.data() + a.size();
}

}  // namespace

HostBuffers::HostBuffers(const Operation& operation, int rank, int size) {
  addSide(inputs_, operation.input, true, false, size);
  addSide(outputs_, operation.output, operation.readsOutput(rank), operation.writesOutput(rank),
          size);
  separateInputs(rank);
}

void HostBuffers::addSide(Parts& parts, const Side& side, bool read, bool write, int size) {
  for (const at::Tensor& tensor : side.tensors) {
    const Bytes whole = expose(tensor, read, write);
    if (!side.flat) {
      parts.push_back(whole);
      continue;
    }
    size_t offset = 0;
    for (int peer = 0; peer < size; ++peer) {
      const size_t length =
          side.counts.empty() ? whole.size() / size : side.counts[peer] * tensor.itemsize();
      parts.push_back(whole.subspan(offset, length));
      offset += length;
    }
  }
}

Bytes HostBuffers::expose(const at::Tensor& tensor, bool read, bool write) {
  if (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) [[likely]] {
    return bytesOf(tensor, write);
  }
  // A send or receive may be written back on another thread, or outside the caller's mode.
  const c10::InferenceMode normalTensors(false);
  const at::Tensor alias = rawAlias(tensor, write);
  const at::Tensor& copy = copies_.emplace_back(at::empty(alias.sizes(), alias.options()));
  if (read) {
    copy.copy_(alias);
  }
  if (write) {
    writeBacks_.emplace_back(alias, copy);
  }
  return bytesOf(copy, true);
}

// This rank's own part may be the same memory on both sides, as in FSDP's in-place all-gather.
void HostBuffers::separateInputs(int rank) {
  const auto isOwn = [rank](const Parts& parts, const Bytes& part) {
    return parts.size() == 1 || &part == &parts[rank];
  };
  for (Bytes& input : inputs_) {
    const bool clobbered = std::ranges::any_of(outputs_, [&](const Bytes& output) {
      return overlap(input, output) &&
             !(input.data() == output.data() && isOwn(inputs_, input) && isOwn(outputs_, output));
    });
    if (clobbered) {
      const Bytes copy =
          bytesOf(copies_.emplace_back(at::empty(std::ssize(input), at::kByte)), true);
      std::memcpy(copy.data(), input.data(), input.size());
      input = copy;
    }
  }
}

void HostBuffers::writeBack() const {
  for (const auto& [to, from] : writeBacks_) {
    to.copy_(from);
  }
}

void HostBuffers::abandon(const Operation& operation) const {
  new std::pair(operation, copies_);
}

}  // namespace pgx
