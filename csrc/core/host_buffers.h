#pragma once

#include "core/operation.h"

namespace pgx {

// The tensors of an operation as plain memory, one span for each part. A contiguous tensor is
// used where it lies. A strided one, or an input that an output overlaps, goes through a copy.
class HostBuffers {
 public:
  // Reads the inputs, so make it when the operation is next in line.
  HostBuffers(const Operation& operation, int rank, int size);

  std::span<const Bytes> inputs() const { return {inputs_.data(), inputs_.size()}; }
  std::span<const Bytes> outputs() const { return {outputs_.data(), outputs_.size()}; }
  // Moves results from copies to their tensors.
  void writeBack() const;
  // For an operation that ended while MPI may still touch its memory: never frees any of it.
  void abandon(const Operation& operation) const;

 private:
  using Parts = c10::SmallVector<Bytes, 8>;

  void addSide(Parts& parts, const Side& side, bool read, bool write, int size);
  Bytes expose(const at::Tensor& tensor, bool read, bool write);
  void separateInputs(int rank);

  Parts inputs_;
  Parts outputs_;
  std::vector<at::Tensor> copies_;
  std::vector<std::pair<at::Tensor, at::Tensor>> writeBacks_;  // to, from
};

}  // namespace pgx
