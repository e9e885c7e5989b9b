#include "core/prepared.h"

namespace pgx {

Prepared::Shape::Shape(const at::Tensor& tensor)
    : storage(tensor.storage().unsafeGetStorageImpl()),
      storageBytes(tensor.storage().nbytes()),
      offset(tensor.storage_offset()),
      dtype(tensor.scalar_type()) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t i = 0; i < sizes.size(); ++i) {
    layout = mix(mix(layout, sizes[i]), strides[i]);
  }
}

Prepared::Prepared(c10::intrusive_ptr<Backend> backend, Request request,
                   const std::vector<at::Tensor>& tensors)
    : backend_(std::move(backend)), request_(std::move(request)) {
  for (const at::Tensor& tensor : tensors) {
    shapes_.emplace_back(tensor, Shape(tensor));
  }
}

Backend::WorkPtr Prepared::start() {
  for (const auto& [tensor, shape] : shapes_) {
    TORCH_CHECK_VALUE(Shape(tensor) == shape, backend_->getBackendName(), ": ",
                      name(request_.kind()),
                      ": a tensor has other memory, or another shape, than when the call was "
                      "prepared. Prepare it again, and change tensors with copy_().");
  }
  Backend::WorkPtr work = backend_->repeat(request_);
  return request_.async ? work : nullptr;
}

}  // namespace pgx
