// The accelerator's operators. Each runs torch's CPU kernel on the same memory, in stream order.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/InferSize.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <thread>

#include "memory.h"

namespace sim {

inline Stream& streamFor(const at::Tensor& tensor) {
  return currentStream(tensor.device().index());
}

// What a kernel is given. It does not keep the accelerator's memory alive, just as on a GPU.
inline at::Tensor argument(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return tensor;
  }
  if (tensor.is_cpu()) {
    at::Tensor snapshot = tensor.detach().clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      snapshot.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return snapshot;
  }
  at::Tensor alias = at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(),
                                   tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline at::Tensor copyFrom(const at::Tensor& from, const at::Tensor& to, bool nonBlocking) {
  Stream& stream = streamFor(to.is_cpu() ? from : to);
  const bool blocks = to.is_cpu() || (from.is_cpu() && !nonBlocking);
  if (blocks) {
    forbidDuringCapture("a blocking copy");
  }
  if (to.is_cpu()) {
    stream.synchronize();
    return to.copy_(argument(from));
  }
  // torch uploads to a dense temporary, and does not wait for the kernel that spreads it out.
  const bool spreads = blocks && !to.is_non_overlapping_and_dense();
  if (spreads) {
    stream.synchronize();
  }
  stream.launch([from = argument(from), to = argument(to), spreads] {
    if (spreads && to.numel() >= 1'000'000) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));  // long enough to be overtaken
    }
    const c10::InferenceMode mode;
    to.copy_(from);
  });
  if (blocks && !spreads) {
    stream.synchronize();
  }
  return to;
}

inline void resizeStorage(const c10::Storage& storage, size_t bytes) {
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = Memory::instance().allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes())) {
    Memory::instance().copy_data(fresh.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

inline const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef sizes,
                                std::optional<at::MemoryFormat>) {
  if (self.sizes() != sizes) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    const size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
    if (self.numel() > 0 && bytes > self.storage().nbytes()) {
      resizeStorage(self.storage(), bytes);
    }
  }
  return self;
}

inline at::Tensor copyFromAndResize(const at::Tensor& from, const at::Tensor& to) {
  return copyFrom(from, to.resize_(from.sizes()), false);
}

inline at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout>, std::optional<at::Device> device,
                        std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &Memory::instance(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

inline at::Tensor emptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                               std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                               std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &Memory::instance(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

inline void recordStream(at::Tensor& self, c10::Stream stream) {
  Memory::instance().recordStream(self.storage().data_ptr(),
                                  Stream::numbered(stream.device_index(), stream.id()));
}

// Queues an operator that only fills tensors that exist already. Returns whether it did.
inline bool launchAsKernel(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto written = [](const c10::Argument& each) {
    return each.alias_info() && each.alias_info()->isWrite();
  };
  if (!std::ranges::all_of(schema.returns(), written) ||
      op.hasTag(at::Tag::nondeterministic_seeded)) {
    return false;
  }
  if (schema.name() == "aten::mse_loss") {
    return false;  // its kernel resizes the output for a moment
  }
  const auto given = torch::jit::last(stack, schema.arguments().size());
  torch::jit::Stack arguments, results;
  Stream* stream = nullptr;
  bool sized = true;
  for (size_t i = 0; i < given.size(); ++i) {
    const auto convert = [&](const at::Tensor& tensor) {
      if (tensor.defined() && !tensor.is_cpu()) {
        stream = &streamFor(tensor);
      }
      sized &= !written(schema.arguments()[i]) || (tensor.numel() > 0 && !tensor.is_cpu());
      return argument(tensor);
    };
    if (given[i].isTensor()) {
      arguments.emplace_back(convert(given[i].toTensor()));
    } else if (given[i].isList() &&
               given[i].toList().elementType()->isSubtypeOf(*c10::OptionalType::ofTensor())) {
      c10::impl::GenericList list(given[i].toList().elementType());
      for (const c10::IValue& each : given[i].toListRef()) {
        list.push_back(each.isTensor() ? convert(each.toTensor()) : each);
      }
      arguments.emplace_back(list);
    } else {
      arguments.push_back(given[i]);
    }
    if (written(schema.arguments()[i]) && results.size() < schema.returns().size()) {
      results.push_back(given[i]);
    }
  }
  if (!sized || stream == nullptr) {
    return false;
  }
  stream->launch([op, arguments] {
    const c10::InferenceMode mode;
    torch::jit::Stack own = arguments;
    op.callBoxed(&own);
  });
  torch::jit::drop(stack, given.size());
  stack.insert(stack.end(), results.begin(), results.end());
  return true;
}

inline void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& returns = op.schema().returns();
  const bool view =
      !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  if (view || op.schema().name() == "aten::set_") {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);  // it touches no data
  } else if (!launchAsKernel(op, *stack)) {
    at::native::cpu_fallback(op, stack);  // through blocking copies
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", emptyStrided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copyFrom);
  library.impl("_copy_from_and_resize", copyFromAndResize);
  library.impl("record_stream", recordStream);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

}  // namespace sim
