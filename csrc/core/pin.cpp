// A storage owns its memory through a context and a deleter, and has no hook for being resized. So
// a pin takes over that ownership, in one of three ways, none of which the storage's users notice.
#include "core/pin.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <pthread.h>

#include <array>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "core/interrupt.h"

namespace pgx {
namespace {

using Ownership = std::unique_ptr<void, c10::DeleterFnPtr>;

// Memory whose deleter tells torch what it is, such as a GPU's, must keep that deleter. So the pins
// borrow its context, without which the storage frees nothing, and the last gives it back.
struct Loan {
  c10::intrusive_ptr<c10::StorageImpl> storage;
  void* address;
  Ownership ownership{nullptr, nullptr};
  // Shared memory is recognised by its context, but only a resize can free it. That is forbidden.
  bool forbidsResizing = false;
  size_t pins = 0;
};

struct PinTables {
  static PinTables& instance() {
    static PinTables* const tables = [] {
      const auto unlock = [] { instance().mutex.unlock(); };
      pthread_atfork([] { instance().mutex.lock(); }, unlock, unlock);
      return new PinTables;
    }();
    return *tables;
  }

  std::mutex mutex;  // never held while memory is freed
  // One for each live block of ordinary memory that a call has used, by its address.
  std::unordered_map<void*, std::shared_ptr<Ownership>> shared;
  // One for each other block that is pinned now.
  std::map<std::pair<const c10::StorageImpl*, void*>, Loan> loans;
};

// Ordinary memory gets this deleter for good, which drops the storage's share of the ownership.
// Putting the old one back would race with the thread that resizes.
void dropShare(void* address) {
  PinTables& tables = PinTables::instance();
  std::unique_lock lock(tables.mutex);
  const auto node = tables.shared.extract(address);
  lock.unlock();
}

Pin shareOwnership(c10::DataPtr& pointer) {
  // So that a tensor which is used again takes no lock. A live entry's address cannot be reused.
  thread_local std::array<std::pair<void*, std::weak_ptr<void>>, 16> recent;
  void* const address = pointer.get();
  auto& [known, weak] = recent[(reinterpret_cast<uintptr_t>(address) * 0x9e3779b97f4a7c15) >> 60];
  if (Pin found = known == address && pointer.get_deleter() == dropShare ? weak.lock() : nullptr) {
    return found;
  }
  PinTables& tables = PinTables::instance();
  const std::lock_guard lock(tables.mutex);
  std::shared_ptr<Ownership>& ownership = tables.shared[address];
  if (const c10::DeleterFnPtr deleter = pointer.get_deleter(); deleter != dropShare) {
    if (ownership) {
      return ownership;  // another storage owns this address, or other code has wrapped the deleter
    }
    ownership = std::make_shared<Ownership>(address, deleter);
    static_cast<void>(pointer.compare_exchange_deleter(deleter, dropShare));
  }
  known = address;
  weak = ownership;
  return ownership;
}

bool isMapped(c10::StorageImpl& storage, const c10::DataPtr& pointer) {
  static const c10::DeleterFnPtr wrapsFunction =  // as for the memory of a NumPy array
      c10::InefficientStdFunctionContext::makeDataPtr(nullptr, nullptr, c10::kCPU).get_deleter();
  return pointer.device().is_cpu() && storage.allocator() == nullptr &&
         pointer.get_deleter() != wrapsFunction;
}

void repay(void* argument) {
  Loan& loan = *static_cast<Loan*>(argument);
  PinTables& tables = PinTables::instance();
  decltype(tables.loans)::node_type ended;
  const std::lock_guard lock(tables.mutex);
  if (--loan.pins != 0) {
    return;
  }
  ended = tables.loans.extract({loan.storage.get(), loan.address});
  c10::DataPtr& pointer = loan.storage->_mutable_data_ptr_no_checks();
  if (loan.forbidsResizing) {
    // torch refuses this without an allocator, although share_memory_() leaves none.
    loan.storage->set_allocator(c10::GetCPUAllocator());
    loan.storage->set_resizable(true);
    loan.storage->set_allocator(nullptr);
  } else if (loan.ownership && pointer.get() == loan.address) {
    const c10::DeleterFnPtr deleter = loan.ownership.get_deleter();
    void* const context = loan.ownership.release();
    // Otherwise other code has taken charge of the memory, and still uses it.
    if (pointer.get_context() == nullptr && pointer.get_deleter() == deleter) {
      Ownership&& inside = pointer.move_context();
      inside.reset(context);
    }
  }
}

Pin borrowOwnership(c10::StorageImpl& storage, c10::DataPtr& pointer) {
  PinTables& tables = PinTables::instance();
  std::unique_lock lock(tables.mutex);
  Loan& loan = tables.loans[{&storage, pointer.get()}];
  if (loan.pins++ == 0) {
    loan.storage = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage);
    loan.address = pointer.get();
    if (!isMapped(storage, pointer)) {
      loan.ownership = Ownership(pointer.release_context(), pointer.get_deleter());
    } else if (storage.resizable()) {
      loan.forbidsResizing = true;
      storage.set_resizable(false);
    }
  }
  lock.unlock();
  return {&loan, [caller = std::this_thread::get_id()](void* borrowed) {
            // The GIL keeps the caller from resizing the storage at this very moment.
            const bool safe = std::this_thread::get_id() == caller;
            safe ? repay(borrowed) : interpreter.withGil(repay, borrowed);
          }};
}

Pin pinHere(c10::StorageImpl& storage) {
  if (c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks())) [[unlikely]] {
    storage.mutable_data_ptr();  // gives it memory of its own
  }
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (pointer.get() == nullptr) {
    return nullptr;
  }
  const bool ordinary = pointer.device().is_cpu() && pointer.get_context() == pointer.get();
  return ordinary ? shareOwnership(pointer) : borrowOwnership(storage, pointer);
}

}  // namespace

Pin (*pinStorage)(c10::StorageImpl& storage) = pinHere;

at::Tensor snapshot(const at::Tensor& tensor) {
  // Memory that its storage does not own may belong to something that the storage keeps alive.
  using Held = std::pair<c10::Storage, Pin>;
  auto held = std::make_unique<Held>(tensor.storage(), pin(tensor));
  at::Tensor alias = at::for_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes())
                         .strides(tensor.strides())
                         .options(at::device(tensor.device()).dtype(tensor.dtype()))
                         .target_device(tensor.device())
                         .context(held.release(), [](void* own) { delete static_cast<Held*>(own); })
                         .make_tensor();
  if (tensor.is_conj() || tensor.is_neg()) [[unlikely]] {
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
  }
  return alias;
}

void OutputWatch::add(const at::Tensor& output) {
  if (Pin held = output.numel() == 0 ? nullptr : pin(output)) {
    outputs_.push_back({output.storage(), output.storage().data(), std::move(held)});
  }
}

bool OutputWatch::anyMoved() const {
  return std::ranges::any_of(outputs_, [](const Output& output) {
    return output.storage.data() != output.address && output.storage.nbytes() != 0;
  });
}

}  // namespace pgx
