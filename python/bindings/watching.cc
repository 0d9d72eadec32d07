#include "python/bindings/watching.h"

#include "ckpt/run_directory.h"
#include "python/bindings/calls.h"
#include "python/bindings/session.h"

namespace shardkeep::python {

void BindWatching(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<StepWatcher>(module, "Watcher")
      .def(
          "__init__",
          [](StepWatcher* self, const Session& session, const nb::bytes& run,
             std::optional<int64_t> after) {
            Released([&, path = FromBytes(run)] {
              new (self) StepWatcher(path, session.context(), after);
            });
          },
          "session"_a, "run"_a, "after"_a.none())
      .def("next", [](StepWatcher& watcher, int64_t timeout_ms) {
        std::optional<int64_t> step;
        Released([&] { step = watcher.Next(Timeout(timeout_ms)); });
        return step;
      });
}

}  // namespace shardkeep::python
