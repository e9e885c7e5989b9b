#include "core/backend.h"

#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/profile.h"
#include "core/work.h"

namespace pgx {
namespace {

bool isOfMessage(const Operation& operation) {
  return isMessage(operation.signature.kind);
}

// The messages of a mixed batch differ from rank to rank, and are left out.
Logbook::Entry entryOf(const Request& request, bool collective) {
  Logbook::Entry entry{.operations = 0};
  for (const Operation& operation : request.operations) {
    if (collective && isOfMessage(operation)) {
      continue;
    }
    if (entry.operations++ == 0) {
      entry.signature = operation.signature;
      entry.tag = operation.tag;
    }
    for (const at::Tensor& tensor : operation.input.tensors) {
      entry.inputBytes += bytesIn(tensor);
    }
    for (const at::Tensor& tensor : operation.output.tensors) {
      entry.outputBytes += bytesIn(tensor);
    }
  }
  return entry;
}

}  // namespace

using WorkPtr = Backend::WorkPtr;

Backend::Backend(std::string name, int rank, int size, Timeout timeout)
    : c10d::Backend(rank, size),
      name_(std::move(name)),
      history_(std::make_shared<History>(rank, size)),
      timeout_(timeout) {}

bool Backend::needsHandle(const Request& request) {
  // In this mode torch keeps the handle of every call, and does not expect a null one.
  return request.async || c10d::allow_inflight_collective_as_graph_input();
}

void Backend::fill(Request& request, Timeout timeout, Describe describe) const {
  describe(request);
  for (const Operation& operation : request.operations) {
    TORCH_CHECK_VALUE(operation.device == request.device(), name_, ": ", name(request.kind()),
                      ": the coalesced call has tensors on ", request.device(), " and on ",
                      operation.device, ". Move them to one device.");
  }
  request.timeout = timeout > kNoTimeout ? std::min(timeout, kForever) : this->timeout();
}

WorkPtr Backend::submit(Describe describe, Timeout timeout, bool async) {
  const bool inBlock = coalescer_.load() == std::this_thread::get_id();
  if (inBlock && block_.captures) {
    fill(block_.batch, timeout, describe);
    return nullptr;
  }
  if (inBlock && supportsCoalescing()) {
    addToBatch(describe, timeout);
    // The block's own handle stands for the call, as in torch's NCCL backend.
    return c10d::allow_inflight_collective_as_graph_input() ? joinWorks(rank_, {}) : nullptr;
  }
  Request request;
  fill(request, timeout, describe);
  request.async = async;
  WorkPtr work = number(request);
  if (inBlock && work) {
    block_.works.push_back(work);
  }
  return work;
}

WorkPtr Backend::number(Request& request) {
  const bool collective = !std::ranges::all_of(request.operations, isOfMessage);
  Logbook::Entry entry = entryOf(request, collective);
  request.sequence = entry.sequence = collective ? ++sequence_ : 0;
  Logbook& log = history_->log;
  request.line = history_->begin(entry);
  try {
    WorkPtr work =
        isProfiling() ? profile(*this, request, [&] { return start(request); }) : start(request);
    for (const Operation& operation : request.operations) {
      if (isOfMessage(operation)) {
        log.countMessage(operation.signature.root);
      }
    }
    return work;
  } catch (const c10::ValueError&) {
    sequence_ -= collective;  // nothing was sent, and the other ranks will count the corrected call
    log.end(request.line, Logbook::State::Refused);
    throw;
  } catch (...) {
    log.end(request.line, Logbook::State::Failed);
    raiseToCaller(std::current_exception());
  }
}

Request Backend::capture(c10::function_ref<void()> call) {
  std::thread::id nobody;
  TORCH_CHECK_VALUE(coalescer_.compare_exchange_strong(nobody, std::this_thread::get_id()), name_,
                    ": prepare: the group has a coalescing block open, or another thread is "
                    "preparing a call. Prepare it before.");
  const auto release = c10::make_scope_exit([&] {
    block_ = {};
    coalescer_ = std::thread::id();
  });
  block_.captures = true;
  call();
  TORCH_CHECK_VALUE(block_.batch.operations.size() == 1, name_,
                    ": prepare: the call did not reach the backend. Give it plain tensors.");
  return std::move(block_.batch);
}

WorkPtr Backend::repeat(Request& request) {
  TORCH_CHECK_VALUE(coalescer_.load() != std::this_thread::get_id(), kNotInBlock);
  request.timeout = timeout();
  return number(request);
}

// An exception that leaves a block makes torch skip its end, and then drop this group's later
// all-reduces without a word. So a bad argument is raised when the block ends.
void Backend::addToBatch(Describe describe, Timeout timeout) {
  try {
    Request call;
    fill(call, timeout, describe);
    block_.batch.timeout = std::max(block_.batch.timeout, call.timeout);
    std::ranges::move(call.operations, std::back_inserter(block_.batch.operations));
  } catch (const c10::ValueError&) {
    block_.error = block_.error ? block_.error : std::current_exception();
  }
}

void Backend::startCoalescing() {
  std::thread::id owner;
  TORCH_CHECK(coalescer_.compare_exchange_strong(owner, std::this_thread::get_id()) ||
                  owner == std::this_thread::get_id(),
              name_, ": another thread has a coalescing block open on this group.");
  block_ = {};  // of a block that an exception ended
}

WorkPtr Backend::endCoalescing() {
  TORCH_CHECK(coalescer_.load() == std::this_thread::get_id(), name_,
              ": this thread has no coalescing block open on this group.");
  Block block = std::exchange(block_, {});
  coalescer_ = std::thread::id();
  if (block.error) {
    std::rethrow_exception(block.error);
  }
  block.batch.batch = true;
  return block.batch.operations.empty() ? joinWorks(rank_, std::move(block.works))
                                        : number(block.batch);
}

}  // namespace pgx
