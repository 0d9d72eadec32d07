#include "python/bindings/calls.h"

#include <chrono>
#include <exception>
#include <utility>

#include "ckpt/base/text.h"

namespace shardkeep::python {
namespace {

using Clock = std::chrono::steady_clock;

// Taking the GIL from a busy thread costs 5 ms.
constexpr std::chrono::milliseconds kBetweenChecks(100);

// A call from Python that is under way on this thread.
struct Call {
  std::exception_ptr raised;
  Clock::time_point next_check = Clock::now() + kBetweenChecks;
};

thread_local Call* current_call = nullptr;

nb::module_ ErrorsModule() { return nb::module_::import_("shardkeep._errors"); }

void KeepForTheCaller() {
  if (current_call != nullptr && !current_call->raised) {
    current_call->raised = std::current_exception();
  }
}

}  // namespace

void Released(const std::function<void()>& work) {
  Call call;
  Call* const outer = std::exchange(current_call, &call);
  std::exception_ptr failure;
  try {
    const nb::gil_scoped_release release;
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  current_call = outer;
  if (call.raised) std::rethrow_exception(call.raised);
  if (failure) std::rethrow_exception(failure);
}

void CallPython(ErrorKind otherwise, const std::function<void()>& call) {
  const nb::gil_scoped_acquire gil;
  if (!gil.is_valid()) throw Error(otherwise, "Python has shut down.");
  try {
    call();
  } catch (const nb::python_error& error) {
    const nb::object parts = ErrorsModule().attr("to_engine")(error.value());
    const std::string message = FromBytes(nb::bytes(parts[1]));
    if (!parts[0].is_none()) throw Error(static_cast<ErrorKind>(nb::cast<int>(parts[0])), message);
    KeepForTheCaller();
    throw Error(otherwise, message);
  }
}

void CheckSignals(int64_t done_bytes, int64_t total_bytes) {
  if (current_call == nullptr) return;
  if (!current_call->raised && Clock::now() >= current_call->next_check) {
    const nb::gil_scoped_acquire gil;
    try {
      if (gil.is_valid() && PyErr_CheckSignals() != 0) throw nb::python_error();
      if (gil.is_valid() && total_bytes > 0) {
        nb::module_::import_("shardkeep._progress").attr("report")(done_bytes, total_bytes);
      }
    } catch (const nb::python_error&) {
      KeepForTheCaller();
    }
    current_call->next_check = Clock::now() + kBetweenChecks;
  }
  if (current_call->raised)
    throw Error(ErrorKind::kCancelled, "interrupted by a signal or by the progress callback.");
}

void LogNote(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  if (!gil.is_valid()) return;
  try {
    ErrorsModule().attr("note")(ToText(Printable(message)));
  } catch (const nb::python_error&) {
    KeepForTheCaller();
  }
}

void RegisterErrors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object raised =
          ErrorsModule().attr("from_engine")(static_cast<int>(error.kind()), ToBytes(error.what()));
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    }
  });
}

}  // namespace shardkeep::python
