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
      children_(std::make_shared<Children>(std::move(setup.children), setup.lenders,
                                           std::make_shared<History>(rank_, size_))),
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
  std::exception_ptr interrupt;
  // Results that are still on their way to a strided tensor need this. Errors have their handles.
  for (const WorkPtr& work :
       abort || failed() ? std::vector<WorkPtr>() : children_->unfinished(nullptr)) {
    try {
      work->wait();
    } catch (const c10::Error&) {
      break;
    } catch (const std::exception&) {
      interrupt = std::current_exception();
      break;
    }
  }
  history()->close();
  children_->close(reason, abort);
  std::unique_lock lock(lastMutex_);
  const auto released = std::exchange(last_, std::nullopt);
  lock.unlock();
  if (interrupt) {
    std::rethrow_exception(interrupt);
  }
}

WorkPtr ProcessGroupRoundRobin::collective(const Plan& plan, Call call) {
  // Children know nothing of each other, and Gloo does not even order its own calls.
  if (children_->anyUnfinished()) {
    const Footprint footprint = plan.footprint();
    for (const WorkPtr& earlier : children_->unfinished(&footprint)) {
      earlier->wait();
    }
  }
  if (children_->areNccl() && inBlock()) {
    blockDevice_ = plan.device;
    blockFootprint_.merge(plan.footprint());
    return logged(plan.entry, [&](const Label& label) { return callChild(0, label, call); });
  }
  const auto stripes = plan.bytes >= stripeFrom_ ? plan.cut() : std::nullopt;
  WorkPtr work = logged(plan.entry, [&](const Label& label) {
    return stripes ? inStripes(*stripes, plan, label) : inTurn(plan, label, call);
  });
  if (work) {
    children_->track(work, plan.footprint());
  }
  if (stripes && !plan.async) {
    work->wait();
  }
  return keep(std::move(work));
}

WorkPtr ProcessGroupRoundRobin::logged(Logbook::Entry entry,
                                       c10::function_ref<WorkPtr(const Label&)> start) {
  Logbook& log = history()->log;
  const bool counts = !isMessage(entry.signature.kind);
  entry.sequence = counts ? ++sequence_ : 0;
  const uint64_t line = history()->begin(entry);
  try {
    WorkPtr work =
        start({entry.signature.kind, entry.sequence, 1, entry.signature.root, entry.tag, line});
    if (!work || (children_->areNccl() && inBlock())) {
      log.end(line, Logbook::State::Done);
    } else {
      log.setWatched(line, false);
    }
    return work;
  } catch (...) {
    // Unless the group has failed, it was refused here alone, and the others count the next call.
    sequence_ -= counts && !failed();
    log.end(line, failed() ? Logbook::State::Failed : Logbook::State::Refused);
    throw;
  }
}

WorkPtr ProcessGroupRoundRobin::inTurn(const Plan& plan, const Label& label, Call call) {
  const size_t index = turn_++ % children_->size();
  WorkPtr work;
  try {
    work = callInOrder(index, plan.device, label, call);
  } catch (...) {
    --turn_;
    throw;
  }
  if (!work) {
    return work;
  }
  auto ending = plan.results != nullptr && children_->includeGloo()
                    ? std::make_unique<RoutedWork::Ending>(*plan.results)
                    : nullptr;
  return c10::make_intrusive<RoutedWork>(RoutedWork::Parts{{index, std::move(work)}}, children_,
                                         label, plan.device.is_cpu(), std::move(ending));
}

WorkPtr ProcessGroupRoundRobin::inStripes(const Stripes& stripes, const Plan& plan,
                                          const Label& label) {
  const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0);
  const int64_t length = stripes.length();
  RoutedWork::Parts parts;
  double before = 0;
  for (int64_t index = 0, begin = 0; begin < length; ++index) {
    before += weights_[index];
    const int64_t ideal = static_cast<int64_t>(length * (before / total));
    const int64_t end = index + 1 == std::ssize(weights_) ? length : roundDown(ideal, kStripeUnit);
    if (end == begin) {
      continue;
    }
    try {
      parts.emplace_back(index, callInOrder(index, plan.device, label, [&](c10d::Backend& child) {
                           return plan.stripe(child, stripes, begin, end);
                         }));
    } catch (const std::exception& error) {
      if (!parts.empty() && !failed()) {
        this->end(
            c10::str("child ", index, " refused a stripe after others had begun: ", error.what()),
            true);
      }
      throw;
    }
    begin = end;
  }
  // Every stream must see the copy. Waiting for children other than NCCL would block the host.
  const bool copies = stripes.copiesBackOnGpu();
  auto ending = stripes.ending(copies && !children_->areNccl());
  const auto work = c10::make_intrusive<RoutedWork>(std::move(parts), children_, label,
                                                    plan.device.is_cpu(), std::move(ending));
  if (copies && children_->areNccl()) {
    work->finishOnStream(plan.device);
  }
  return work;
}

WorkPtr ProcessGroupRoundRobin::barrier(const c10d::BarrierOptions& opts) {
  const bool batched = children_->areNccl() && inBlock();
  WorkPtr work = logged({}, [&](const Label& label) {
    return batched ? callChild(0, label, [&](c10d::Backend& child) { return child.barrier(opts); })
                   : onAll(opts, label);
  });
  if (batched) {
    return work;
  }
  children_->track(work, {});
  if (!opts.asyncOp) {
    work->wait();
  }
  return keep(std::move(work));
}

WorkPtr ProcessGroupRoundRobin::onAll(const c10d::BarrierOptions& opts, const Label& label) {
  auto ending = std::make_unique<RoutedWork::Ending>();
  ending->finish = [earlier = children_->unfinished(nullptr)] {
    for (const WorkPtr& work : earlier) {
      work->wait();  // moves its results into place
    }
  };
  const c10::Device device = opts.device.value_or(c10::kCPU);
  c10d::BarrierOptions each = opts;
  each.asyncOp = true;
  RoutedWork::Parts parts;
  for (size_t index = 0; index < children_->size(); ++index) {
    parts.emplace_back(index, callInOrder(index, device, label, [&](c10d::Backend& child) {
                         return child.barrier(each);
                       }));
  }
  return c10::make_intrusive<RoutedWork>(std::move(parts), children_, label,
                                         device.is_cpu() && !children_->areNccl(),
                                         std::move(ending));
}

// By tag alone, so that ranks match whatever else each has sent. NCCL has batches, and no tags.
WorkPtr ProcessGroupRoundRobin::message(Logbook::Entry entry, int peer, int tag, Call call) {
  const size_t index = children_->areNccl() ? 0 : std::max(tag, 0) % children_->size();
  entry.signature.root = peer;
  entry.tag = tag;
  return logged(entry, [&](const Label& label) -> WorkPtr {
    WorkPtr work = callChild(index, label, call);
    if (!work || (children_->areNccl() && inBlock())) {
      return work;
    }
    return keep(c10::make_intrusive<RoutedWork>(RoutedWork::Parts{{index, std::move(work)}},
                                                children_, label, false));
  });
}

WorkPtr ProcessGroupRoundRobin::callChild(size_t index, const Label& label, Call call) {
  const BackendPtr child = children_->get(index);
  try {
    return call(*child);
  } catch (const c10::DistError&) {
    std::rethrow_exception(children_->onError(std::current_exception(), index, label));
  } catch (...) {
    if (hasFailed(*child)) {  // as after Ctrl-C
      children_->onError(std::current_exception(), index, label);
    }
    throw;
  }
}

// NCCL's kernels of two communicators can deadlock unless every GPU runs them in one order.
WorkPtr ProcessGroupRoundRobin::callInOrder(size_t index, c10::Device device, const Label& label,
                                            Call call) {
  if (!oneAtATime_ || device.is_cpu()) [[likely]] {
    return callChild(index, label, call);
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
  WorkPtr work = callChild(index, label, call);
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
  if (children_->areNccl()) {
    children_->get(0)->startCoalescing();
  }
}

WorkPtr ProcessGroupRoundRobin::endCoalescing() {
  TORCH_CHECK(inBlock(), kName, ": this thread has no coalescing block open on this group.");
  std::vector<WorkPtr> works = std::exchange(block_, {});
  const c10::Device device = blockDevice_.value_or(c10::kCPU);
  coalescer_ = std::thread::id();
  if (!children_->areNccl()) {
    return joinWorks(rank_, std::move(works));
  }
  const Label label{.operations = 0};
  WorkPtr work =
      callInOrder(0, device, label, [](c10d::Backend& child) { return child.endCoalescing(); });
  if (work) {
    work = c10::make_intrusive<RoutedWork>(RoutedWork::Parts{{0, std::move(work)}}, children_,
                                           label, false);
    children_->track(work, std::exchange(blockFootprint_, {}));
  }
  return work;
}

}  // namespace pgx::round_robin
