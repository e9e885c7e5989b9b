#pragma once

#include "round_robin/work.h"

namespace pgx::round_robin {

// The tensors of a collective as flat parts of equal length, which can all be cut at the same
// places. Whether a call can be cut depends only on its sizes, which all ranks share.
class Stripes {
 public:
  // For a collective that works in place.
  static std::optional<Stripes> of(const Tensors& tensors, bool written);
  // `many` is one tensor for each rank, or one that holds them all.
  static std::optional<Stripes> gathering(const Tensors& many, const at::Tensor& one, int rank,
                                          int size);
  static std::optional<Stripes> scattering(const at::Tensor& one, const Tensors& many, int rank,
                                           int size);

  int64_t length() const { return one_.numel(); }
  Tensors one(int64_t begin, int64_t end) const { return {one_.slice(0, begin, end)}; }
  std::vector<Tensors> many(int64_t begin, int64_t end) const;
  bool copiesBackOnGpu() const;
  // It moves results to tensors that are not contiguous. With `awaits`, the host waits for that.
  std::unique_ptr<RoutedWork::Ending> ending(bool awaits) const;

 private:
  static std::optional<Stripes> cut(const at::Tensor& one, const Tensors& many, int rank, int size,
                                    bool gathers);
  at::Tensor flatten(const at::Tensor& tensor, bool written, bool separate = false);

  at::Tensor one_;
  Tensors many_;
  Tensors results_;
  std::vector<std::pair<at::Tensor, at::Tensor>> writeBacks_;  // to, from
};

}  // namespace pgx::round_robin
