#include "round_robin/children.h"

#include <thread>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "core/backend.h"

namespace pgx::round_robin {
namespace {

// Destroying a Gloo group only takes it off this list.
bool isRegistered(const std::string& name, const c10d::ProcessGroup* group) {
  try {
    return c10d::resolve_process_group(name).get() == group;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

bool hasFailed(c10d::Backend& backend) {
  try {
    return backend.getError() != c10d::ErrorType::SUCCESS;
  } catch (const c10::Error&) {
    return false;
  }
}

Children::Children(std::vector<BackendPtr> backends,
                   const std::vector<c10::intrusive_ptr<c10d::ProcessGroup>>& lenders,
                   std::shared_ptr<History> history)
    : history(std::move(history)),
      size_(backends.size()),
      nccl_(backends.at(0)->supportsCoalescing()),
      backends_(std::move(backends)) {
  for (const BackendPtr& backend : backends_) {
    gloo_.push_back(backend->getBackendName() == "gloo");
  }
  for (const auto& group : lenders) {
    lenders_.emplace_back(group->getGroupName(), group.get());
  }
}

BackendPtr Children::get(size_t index) const {
  TORCH_CHECK_WITH(
      DistBackendError,
      lenders_.empty() || failed() || isRegistered(lenders_[index].first, lenders_[index].second),
      kBackendName, ": child ", index, " (group \"", lenders_[index].first,
      "\") was destroyed. Destroy a round-robin group before its children.");
  const std::lock_guard lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, !failed(), kBackendName,
                   ": the group can no longer be used: ", health_.reason());
  return backends_[index];
}

std::vector<BackendPtr> Children::owned() const {
  const std::lock_guard lock(mutex_);
  return lenders_.empty() ? backends_ : std::vector<BackendPtr>();
}

std::exception_ptr Children::onError(const std::exception_ptr& error, size_t index,
                                     const Label& label) {
  std::unique_lock lock(mutex_);
  const BackendPtr child = failed() ? nullptr : backends_[index];
  lock.unlock();
  std::string cause;
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& known) {
    cause = known.what_without_backtrace();
  } catch (const std::exception& known) {
    cause = known.what();
  }
  const bool gloo = gloo_[index];
  history->log.end(label.line, Logbook::State::Failed);
  if (child && (label.sequence != 0 || gloo || hasFailed(*child))) {
    // Other children name the missing ranks and the files themselves.
    const std::string annotated = history->annotate(cause, label.sequence);
    cause = gloo ? annotated : cause;
    health_.fail(c10::str("child ", index, " failed: ", cause));
    // They stay referenced, since this may be one of their own threads.
    for (const BackendPtr& backend : owned()) {
      if (auto* ours = dynamic_cast<pgx::Backend*>(backend.get())) {
        ours->close(Timeout(0), health_.reason());  // so that its calls name the cause
      }
      backend->abort();
    }
  }
  if (!gloo) {
    return error;
  }
  return std::make_exception_ptr(C10_BUILD_ERROR(
      DistBackendError,
      c10::str(kBackendName, ": ", label.in(history->group()), ": child ", index, ": ", cause)));
}

void Children::close(const std::string& reason, bool abort) {
  for (const BackendPtr& backend : owned()) {
    abort ? backend->abort() : backend->shutdown();
  }
  health_.fail(reason);
  std::unique_lock lock(mutex_);
  auto released = std::pair(std::exchange(backends_, {}), std::exchange(pending_, {}));
  tracked_ = 0;
  lock.unlock();
  // Gloo cannot abort, and its destructor waits for its calls.
  const auto runs = [](const Pending& each) { return !each.work->isCompleted(); };
  if (includeGloo() && std::ranges::any_of(released.second, runs)) {
    std::thread([released = std::move(released)] {
      for (const Pending& each : released.second) {
        try {
          each.work->wait();
        } catch (const std::exception&) {
          // It is the handle's to report.
        }
      }
    }).detach();
  }
}

void Children::track(WorkPtr work, Footprint footprint) {
  const std::lock_guard lock(mutex_);
  if (!failed()) {
    pending_.push_back({std::move(work), std::move(footprint)});
    tracked_ = pending_.size();
  }
}

void Children::forget(const c10d::Work* work) {
  WorkPtr released;
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(pending_, work, [](auto& each) { return each.work.get(); });
  if (found != pending_.end()) {
    released = std::move(found->work);
    pending_.erase(found);
    tracked_ = pending_.size();
  }
}

// A handle that its caller still holds will be waited for, and so needs no polling.
void Children::dropAbandoned() {
  for (WorkPtr oldest;; forget(oldest.get())) {
    oldest.reset();
    std::unique_lock lock(mutex_);
    const auto found =
        std::ranges::find(pending_, 1, [](const Pending& each) { return each.work.use_count(); });
    if (found == pending_.end()) {
      return;
    }
    oldest = found->work;
    // It goes last, since some of Gloo's handles complete only in wait(), and would hide the rest.
    Pending moved = std::move(*found);
    pending_.erase(found);
    pending_.push_back(std::move(moved));
    lock.unlock();
    if (!oldest->isCompleted()) {
      return;
    }
  }
}

std::vector<WorkPtr> Children::unfinished(const Footprint* footprint) {
  dropAbandoned();
  std::vector<WorkPtr> found;
  const std::lock_guard lock(mutex_);
  for (const Pending& each : pending_) {
    if (footprint == nullptr || footprint->conflictsWith(each.footprint)) {
      found.push_back(each.work);
    }
  }
  return found;
}

}  // namespace pgx::round_robin
