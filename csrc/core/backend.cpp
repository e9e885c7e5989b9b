#include "core/backend.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/profile.h"
#include "core/work.h"

namespace pgx {

using WorkPtr = Backend::WorkPtr;

Backend::Backend(std::string name, int rank, int size, Timeout timeout)
    : c10d::Backend(rank, size),
      name_(std::move(name)),
      history_(std::make_shared<History>(rank, size)),
      timeout_(timeout) {}

void Backend::requirePairs(Kind kind, size_t inputs, size_t outputs) const {
  TORCH_CHECK_VALUE(inputs != 0 && inputs == outputs, name_, ": ", name(kind),
                    ": the coalesced call has ", inputs, " inputs and ", outputs,
                    " outputs. It needs at least one input, and an output for each.");
}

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
  const auto isCollective = [](const Operation& each) { return !isMessage(each.signature.kind); };
  const size_t collectives = std::ranges::count_if(request.operations, isCollective);
  const size_t messages = request.operations.size() - collectives;
  const bool collective = collectives != 0;
  // The messages of a mixed batch differ from rank to rank, and are left out.
  Logbook::Entry entry{.operations = 0};
  for (const Operation& operation : request.operations) {
    if (isCollective(operation) != collective) {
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
  request.sequence = entry.sequence = collective ? ++sequence_ : 0;
  Logbook& log = history_->log;
  request.line = history_->begin(entry);
  try {
    WorkPtr work =
        isProfiling() ? profile(*this, request, [&] { return start(request); }) : start(request);
    for (size_t i = 0; messages != 0 && i < request.operations.size(); ++i) {
      if (const Signature& signature = request.operations[i].signature; isMessage(signature.kind)) {
        log.countMessage(signature.root);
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

WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  return submit(opts, [&](Request& request) {
    add(request, Kind::Barrier);
    if (const auto type = opts.device_ids.empty() ? std::nullopt : at::getAccelerator()) {
      request.operations[0].device = {*type, static_cast<c10::DeviceIndex>(opts.device_ids[0])};
    }
  });
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::Broadcast);
    call.root(opts.rootRank, "src");
    call.output(call.only(tensors, "tensor"), "tensor");
  });
}

void Backend::addAllReduce(Request& request, const at::Tensor& tensor,
                           const c10d::ReduceOp& op) const {
  Checker call = add(request, tensor.is_sparse() ? Kind::SparseAllReduce : Kind::AllReduce);
  call.output(tensor, "tensor");
  call.reduction(op);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return submit(opts, [&](Request& request) {
    TORCH_CHECK_VALUE(tensors.size() == 1, name_,
                      ": all_reduce: expects one tensor, but got a list of ", tensors.size(),
                      ". Use allreduce_coalesced for several.");
    addAllReduce(request, tensors[0], opts.reduceOp);
  });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  return submit(opts, [&](Request& request) {
    requirePairs(Kind::AllReduce, tensors.size(), tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      addAllReduce(request, tensors[i], opts.reduceOp);
    }
  });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::Reduce);
    call.root(opts.rootRank, "dst");
    call.output(call.only(tensors, "tensor"), "tensor");
    call.reduction(opts.reduceOp);
  });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::AllGather);
    call.input(call.only(inputs, "tensor"), "tensor");
    call.outputs(call.only(outputs, "tensor_list"), "tensor_list");
    call.requireSidesFit();
  });
}

void Backend::addAllGather(Request& request, const at::Tensor& output,
                           const at::Tensor& input) const {
  Checker call = add(request, Kind::AllGather);
  call.input(input, "input_tensor");
  call.output(output, "output_tensor");
  call.cutOutput();
  call.requireSidesFit();
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& opts) {
  return submit(opts, [&](Request& request) { addAllGather(request, output, input); });
}

// `outputs[rank][i]` receives that rank's `inputs[i]`.
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  return submit(opts, [&](Request& request) {
    requirePairs(Kind::AllGather, inputs.size(), inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      Checker call = add(request, Kind::AllGather);
      Tensors column;
      for (const Tensors& list : outputs) {
        call.require(list.size() == inputs.size(), "a list in `output_tensor_lists` has ",
                     list.size(), " tensors, and needs one for each of the ", inputs.size(),
                     " inputs.");
        column.push_back(list[i]);
      }
      call.input(inputs[i], "input_tensor_list");
      call.outputs(column, "output_tensor_lists");
      call.requireSidesFit();
    }
  });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& opts) {
  return submit(opts, [&](Request& request) {
    requirePairs(Kind::AllGather, inputs.size(), outputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      addAllGather(request, outputs[i], inputs[i]);
    }
  });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::Gather);
    call.root(opts.rootRank, "dst");
    call.input(call.only(inputs, "tensor"), "tensor");
    if (opts.rootRank == rank_) {
      call.outputs(call.only(outputs, "gather_list"), "gather_list");
    } else {
      call.require(outputs.empty() || outputs[0].empty(),
                   "only rank `dst` may pass `gather_list`.");
    }
    call.requireSidesFit();
  });
}

#if PGX_HAS_GATHER_SINGLE
WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::Gather);
    call.root(opts.rootRank, "dst");
    call.input(input, "tensor");
    if (opts.rootRank == rank_) {
      call.output(output, "gather_tensor");
      call.cutOutput();
    }
    call.requireSidesFit();
  });
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::Scatter);
    call.root(opts.rootRank, "src");
    call.output(call.only(outputs, "tensor"), "tensor");
    if (opts.rootRank == rank_) {
      call.inputs(call.only(inputs, "scatter_list"), "scatter_list");
    } else {
      call.require(inputs.empty() || inputs[0].empty(), "only rank `src` may pass `scatter_list`.");
    }
    call.requireSidesFit();
  });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::ReduceScatter);
    call.output(call.only(outputs, "output"), "output");
    call.inputs(call.only(inputs, "input_list"), "input_list");
    call.reduction(opts.reduceOp);
    call.requireSidesFit();
  });
}

void Backend::addReduceScatter(Request& request, const at::Tensor& output, const at::Tensor& input,
                               const c10d::ReduceOp& op) const {
  Checker call = add(request, Kind::ReduceScatter);
  call.output(output, "output");
  call.input(input, "input");
  call.cutInput();
  call.reduction(op);
  call.requireSidesFit();
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& opts) {
  return submit(opts,
                [&](Request& request) { addReduceScatter(request, output, input, opts.reduceOp); });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  return submit(opts, [&](Request& request) {
    requirePairs(Kind::ReduceScatter, inputs.size(), outputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      addReduceScatter(request, outputs[i], inputs[i], opts.reduceOp);
    }
  });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& outputRows, std::vector<int64_t>& inputRows,
                               const c10d::AllToAllOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::AllToAll);
    call.input(input, "input");
    call.output(output, "output");
    call.cutInput(inputRows);
    call.cutOutput(outputRows);
    call.requireSidesFit();
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return submit(opts, [&](Request& request) {
    Checker call = add(request, Kind::AllToAll);
    call.inputs(inputs, "input_tensor_list");
    call.outputs(outputs, "output_tensor_list");
    call.requireSidesFit();
  });
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return submit([&](Request& request) {
    Checker call = add(request, Kind::Send);
    call.root(destination, "dst");
    call.tag(tag);
    call.input(call.only(tensors, "tensor"), "tensor");
  });
}

WorkPtr Backend::receive(const Tensors& tensors, std::optional<int> source, int tag) {
  return submit([&](Request& request) {
    Checker call = add(request, Kind::Recv);
    if (source) {
      call.root(*source, "src");
    } else {
      request.operations[0].signature.root = kAnySource;
    }
    call.tag(tag);
    call.output(call.only(tensors, "tensor"), "tensor");
  });
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return receive(tensors, source, tag);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return receive(tensors, std::nullopt, tag);
}

}  // namespace pgx
