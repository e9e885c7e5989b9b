#include "round_robin/stripes.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

namespace pgx::round_robin {
namespace {

// Any other goes to one child, whose own checks name what is wrong with it.
bool isPlain(const at::Tensor& tensor, bool written) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         tensor.storage().nbytes() > 0 &&
         !(written && at::has_internal_overlap(tensor) == at::MemOverlap::Yes);
}

}  // namespace

std::optional<Stripes> Stripes::of(const Tensors& tensors, bool written) {
  if (tensors.size() != 1 || !isPlain(tensors[0], written)) {
    return std::nullopt;
  }
  Stripes stripes;
  stripes.one_ = stripes.flatten(tensors[0], written);
  stripes.results_ = tensors;
  return stripes;
}

std::optional<Stripes> Stripes::gathering(const Tensors& many, const at::Tensor& one, int rank,
                                          int size) {
  return cut(one, many, rank, size, true);
}

std::optional<Stripes> Stripes::scattering(const at::Tensor& one, const Tensors& many, int rank,
                                           int size) {
  return cut(one, many, rank, size, false);
}

std::optional<Stripes> Stripes::cut(const at::Tensor& one, const Tensors& many, int rank, int size,
                                    bool gathers) {
  const auto fits = [&](const at::Tensor& each) {
    return isPlain(each, gathers) && each.numel() * std::ssize(many) == one.numel() * size;
  };
  if (!isPlain(one, !gathers) || (many.size() != 1 && std::ssize(many) != size) ||
      !std::ranges::all_of(many, fits)) {
    return std::nullopt;
  }
  Stripes stripes;
  for (const at::Tensor& each : many) {
    std::ranges::move(stripes.flatten(each, gathers).split(one.numel()),
                      std::back_inserter(stripes.many_));
  }
  // Stripes run at once, so one may not write what another reads. An exact overlap is within one,
  // and all children allow it for the rank's own part.
  const bool crosses = std::ranges::any_of(stripes.many_, [&](const at::Tensor& part) {
    return Footprint(part, nullptr).conflictsWith(Footprint(one, nullptr)) &&
           (&part != &stripes.many_[rank] || part.const_data_ptr() != one.const_data_ptr());
  });
  stripes.one_ = stripes.flatten(one, !gathers, crosses);
  return stripes;
}

at::Tensor Stripes::flatten(const at::Tensor& tensor, bool written, bool separate) {
  const c10::InferenceMode mode(tensor.is_inference());
  const at::Tensor alias = tensor.variable_data();
  const bool copies = separate || !alias.is_contiguous();
  const at::Tensor plain = copies ? alias.clone(at::MemoryFormat::Contiguous) : alias;
  if (written) {
    results_.push_back(tensor);
  }
  if (written && copies) {
    writeBacks_.emplace_back(alias, plain);
  }
  return plain.view(-1);
}

std::vector<Tensors> Stripes::many(int64_t begin, int64_t end) const {
  std::vector<Tensors> lists(1);
  for (const at::Tensor& part : many_) {
    lists[0].push_back(part.slice(0, begin, end));
  }
  return lists;
}

bool Stripes::copiesBackOnGpu() const {
  const c10::Device device = one_.storage().device();  // a fake tensor's is meta
  return !writeBacks_.empty() && !device.is_cpu() && !device.is_meta();
}

std::unique_ptr<RoutedWork::Ending> Stripes::ending(bool awaits) const {
  auto ending = std::make_unique<RoutedWork::Ending>();
  ending->results = results_;
  if (!writeBacks_.empty()) {
    ending->finish = [writeBacks = writeBacks_, awaits, device = one_.device()] {
      for (const auto& [to, from] : writeBacks) {
        const c10::InferenceMode mode(to.is_inference());
        to.copy_(from);
      }
      if (awaits) {
        const c10::DeviceGuard guard(device);
        c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
      }
    };
  }
  return ending;
}

}  // namespace pgx::round_robin
