#include "round_robin/process_group.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include <numeric>

#include "core/cuda_driver.h"
#include "core/work.h"

namespace pgx::round_robin {
namespace {

constexpr int64_t kStripeUnit = 64;  // elements, so that a stripe starts on a cache line

}  // namespace

ProcessGroupRoundRobin::ProcessGroupRoundRobin(Setup setup)
    : c10d::Backend(setup.children.at(0)->getRank(), setup.children[0]->getSize()),
      coalesces_(setup.children[0]->supportsCoalescing()),
      children_(std::make_shared<Children>(std::move(setup.children), setup.lenders)),
      weights_(std::move(setup.weights)),
      stripeFrom_(weights_.size() > 1 ? std::max<size_t>(setup.stripeFrom, 1) : SIZE_MAX),
      oneAtATime_(setup.oneAtATime),
      timeout_(setup.timeout) {}

void ProcessGroupRoundRobin::setTimeout(Timeout timeout) {
  timeout_ = timeout;
  for (const BackendPtr& child : children_->owned()) {
    child->setTimeout(timeout);
  }
}

void ProcessGroupRoundRobin::end(const std::string& reason, bool abort) {
  // Results that are still on their way to a strided tensor need this. Errors have their handles.
  for (const WorkPtr& work : abort ? std::vector<WorkPtr>() : children_->unfinished(nullptr)) {
    try {
      work->wait();
    } catch (const std::exception&) {
      break;
    }
  }
  children_->close(reason, abort);
  std::unique_lock lock(lastMutex_);
  const auto released = std::exchange(last_, std::nullopt);
  lock.unlock();
}

WorkPtr ProcessGroupRoundRobin::collective(const Plan& plan, Call call) {
  // Children know nothing of each other, and Gloo does not even order its own calls.
  if (children_->anyUnfinished()) {
    const Footprint footprint = plan.footprint();
    for (const WorkPtr& earlier : children_->unfinished(&footprint)) {
      earlier->wait();
    }
  }
  if (coalesces_ && inBlock()) {
    blockDevice_ = plan.device;
    blockFootprint_.merge(plan.footprint());
    return callChild(0, call);
  }
  const auto stripes = plan.bytes >= stripeFrom_ ? plan.cut() : std::nullopt;
  WorkPtr work = stripes ? inStripes(*stripes, plan) : inTurn(plan.device, call);
  if (work) {
    children_->track(work, plan.footprint());
  }
  if (stripes && !plan.async) {
    work->wait();
  }
  return keep(std::move(work));
}

WorkPtr ProcessGroupRoundRobin::inTurn(c10::Device device, Call call) {
  const size_t index = turn_++ % children_->size();
  WorkPtr work;
  try {
    work = callInOrder(index, device, call);
  } catch (const c10::DistBackendError&) {
    throw;  // the other ranks have made this call too
  } catch (...) {
    --turn_;  // it was refused here alone, and they will count the corrected one
    throw;
  }
  if (!work) {
    return work;
  }
  return c10::make_intrusive<RoutedWork>(std::move(work), children_, RoutedWork::Indices{index},
                                         device.is_cpu());
}

WorkPtr ProcessGroupRoundRobin::inStripes(const Stripes& stripes, const Plan& plan) {
  const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0);
  const int64_t length = stripes.length();
  std::vector<WorkPtr> works;
  RoutedWork::Indices indices;
  double before = 0;
  for (int64_t index = 0, begin = 0; begin < length; ++index) {
    before += weights_[index];
    const int64_t ideal = static_cast<int64_t>(length * (before / total));
    const int64_t end = index + 1 == std::ssize(weights_) ? length : roundDown(ideal, kStripeUnit);
    if (end == begin) {
      continue;
    }
    try {
      works.push_back(callInOrder(index, plan.device, [&](c10d::Backend& child) {
        return plan.stripe(child, stripes, begin, end);
      }));
    } catch (const std::exception& error) {
      if (!works.empty()) {
        this->end(
            c10::str("child ", index, " refused a stripe after others had begun: ", error.what()),
            true);
      }
      throw;
    }
    indices.push_back(index);
    begin = end;
  }
  return c10::make_intrusive<RoutedWork>(joinWorks(rank_, std::move(works)), children_,
                                         std::move(indices), plan.device.is_cpu(),
                                         stripes.ending());
}

WorkPtr ProcessGroupRoundRobin::barrier(const c10d::BarrierOptions& opts) {
  const c10::Device device = opts.device.value_or(c10::kCPU);
  if (coalesces_ && inBlock()) {
    return callChild(0, [&](c10d::Backend& child) { return child.barrier(opts); });
  }
  auto ending = std::make_unique<RoutedWork::Ending>();
  ending->finish = [earlier = children_->unfinished(nullptr)] {
    for (const WorkPtr& work : earlier) {
      work->wait();  // moves its results into place
    }
  };
  c10d::BarrierOptions each = opts;
  each.asyncOp = true;
  std::vector<WorkPtr> works;
  RoutedWork::Indices indices;
  for (size_t index = 0; index < children_->size(); ++index) {
    works.push_back(
        callInOrder(index, device, [&](c10d::Backend& child) { return child.barrier(each); }));
    indices.push_back(index);
  }
  WorkPtr work = c10::make_intrusive<RoutedWork>(joinWorks(rank_, std::move(works)), children_,
                                                 std::move(indices), false, std::move(ending));
  if (!opts.asyncOp) {
    work->wait();
  }
  return keep(std::move(work));
}

// By tag alone, so that ranks match whatever else each has sent. NCCL has batches, and no tags.
WorkPtr ProcessGroupRoundRobin::message(int tag, Call call) {
  const size_t index = coalesces_ ? 0 : std::max(tag, 0) % children_->size();
  WorkPtr work = callChild(index, call);
  if (!work || (coalesces_ && inBlock())) {
    return work;
  }
  return keep(c10::make_intrusive<RoutedWork>(std::move(work), children_,
                                              RoutedWork::Indices{index}, false));
}

WorkPtr ProcessGroupRoundRobin::callChild(size_t index, Call call) {
  const BackendPtr child = children_->get(index);
  try {
    return call(*child);
  } catch (const c10::DistError&) {
    children_->onError(std::current_exception(), {&index, 1});
    throw;
  }
}

// NCCL's kernels of two communicators can deadlock unless every GPU runs them in one order.
WorkPtr ProcessGroupRoundRobin::callInOrder(size_t index, c10::Device device, Call call) {
  if (!oneAtATime_ || device.is_cpu()) [[likely]] {
    return callChild(index, call);
  }
  const c10::impl::VirtualGuardImpl api(device.type());
  const c10::DeviceGuard guard(device.has_index() ? device : api.getDevice());
  const c10::Stream stream = api.getStream(guard.current_device());
  const bool captured = isCapturing(stream);
  std::unique_lock lock(lastMutex_);
  const std::optional<Last> last = last_;
  lock.unlock();
  // A graph cannot depend on work outside it, nor that work on the graph's.
  if (last && last->captured == captured && (!captured || isCapturing(last->stream))) {
    if (last->work) {
      last->work->wait();
    } else if (last->stream != stream) {
      c10::Event reached(device.type());
      reached.record(last->stream);
      reached.block(stream);
    }
  }
  WorkPtr work = callChild(index, call);
  lock.lock();
  last_ = Last{work, stream, captured};
  lock.unlock();
  return work;
}

WorkPtr ProcessGroupRoundRobin::keep(WorkPtr work) {
  if (work && inBlock()) {
    block_.push_back(work);
  }
  return work;
}

// A batch may hold messages, and so concern only some ranks. It cannot take a turn.
void ProcessGroupRoundRobin::startCoalescing() {
  std::thread::id owner;
  TORCH_CHECK(coalescer_.compare_exchange_strong(owner, std::this_thread::get_id()) || inBlock(),
              kName, ": another thread has a coalescing block open on this group.");
  block_.clear();
  blockDevice_.reset();
  blockFootprint_ = {};
  if (coalesces_) {
    children_->get(0)->startCoalescing();
  }
}

WorkPtr ProcessGroupRoundRobin::endCoalescing() {
  TORCH_CHECK(inBlock(), kName, ": this thread has no coalescing block open on this group.");
  std::vector<WorkPtr> works = std::exchange(block_, {});
  const c10::Device device = blockDevice_.value_or(c10::kCPU);
  coalescer_ = std::thread::id();
  if (!coalesces_) {
    return joinWorks(rank_, std::move(works));
  }
  WorkPtr work = callInOrder(0, device, [](c10d::Backend& child) { return child.endCoalescing(); });
  if (work) {
    work =
        c10::make_intrusive<RoutedWork>(std::move(work), children_, RoutedWork::Indices{0}, false);
    children_->track(work, std::exchange(blockFootprint_, {}));
  }
  return work;
}

}  // namespace pgx::round_robin
