#include "core/bindings.h"

#include "round_robin/process_group.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace pgx::round_robin;
  using Group = pgx::Managed<ProcessGroupRoundRobin>;

  pgx::bindManaged<ProcessGroupRoundRobin>(module)
      .def(py::init([](std::vector<BackendPtr> children,
                       std::vector<c10::intrusive_ptr<c10d::ProcessGroup>> lenders,
                       std::vector<double> weights, size_t stripeFrom, bool oneAtATime,
                       pgx::Timeout timeout) {
        return c10::make_intrusive<Group>(Group::Setup{std::move(children), std::move(lenders),
                                                       std::move(weights), stripeFrom, oneAtATime,
                                                       timeout});
      }))
      .def_property_readonly("options", &Group::getBackendOptions);
  pgx::bindPlaceholder<ProcessGroupRoundRobin>(module);
}
