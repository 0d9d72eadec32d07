#include "python/bindings/saving.h"

#include <unistd.h>

#include <memory>
#include <set>
#include <utility>

#include "ckpt/dist/distinct.h"
#include "ckpt/io/stage.h"
#include "ckpt/io/url.h"
#include "ckpt/native/exit_wait.h"
#include "ckpt/native/removal.h"
#include "ckpt/native/step_guards.h"
#include "ckpt/run_manager.h"
#include "ckpt/saver.h"
#include "convert/torch/nesting.h"
#include "python/bindings/calls.h"
#include "python/bindings/loading.h"
#include "python/bindings/opened.h"
#include "python/bindings/state.h"
#include "python/bindings/values.h"

namespace shardkeep::python {
namespace {

// From containers whose leaves say whether they were NumPy's arrays.
Nesting ToNesting(nb::handle tree) {
  if (PyBool_Check(tree.ptr())) return {.is_array = tree.ptr() == Py_True};
  Nesting nesting{nb::isinstance<nb::dict>(tree)   ? Nesting::Kind::kDict
                  : nb::isinstance<nb::list>(tree) ? Nesting::Kind::kList
                                                   : Nesting::Kind::kTuple};
  for (const nb::handle each : tree) {
    const bool is_key = nesting.kind == Nesting::Kind::kDict;
    Value key = is_key ? ToValue(each) : Value(nesting.children.size());
    nesting.children.push_back(is_key ? ToNesting(tree[each]) : ToNesting(each));
    nesting.children.back().key = std::move(key);
  }
  if (nb::hasattr(tree, "versions")) {
    for (const auto [name, version] : nb::dict(tree.attr("versions"))) {
      nesting.module_versions[nb::cast<std::string>(name)] = nb::cast<int64_t>(version);
    }
  }
  return nesting;
}

// Pipeline stages hold different names, so the checkpoint's nesting is that of all ranks together.
MetadataMaker NestingMetadata(nb::handle tree) {
  if (tree.is_none()) return {};
  return [mine = std::make_shared<const Nesting>(ToNesting(tree))](const Group& group) {
    const Distinct all = GatherDistinct(EncodeNesting(*mine), group);
    Attributes metadata;
    if (group.rank() == 0) metadata[std::string(kNestingKey)] = UniteNestings(all.messages);
    return metadata;
  };
}

// Owns a Saver or a RunManager, whose thread needs the GIL to talk to the other ranks.
template <typename Engine>
class Writer {
 public:
  template <typename Make>
  Writer(Session session, Make make) : session_(std::move(session)) {
    Released([&] { engine_ = make(session_.context()); });
  }

  // A forked child has the engine, but not its thread.
  ~Writer() {
    if (getpid() != owner_) {
      std::ignore = engine_.release();
      return;
    }
    const nb::gil_scoped_release release;
    try {
      last_.Wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the package has reported it.
    }
    engine_.reset();
  }

  Engine& engine() { return *engine_; }
  const Session& session() const { return session_; }

  // `call` gives the engine the path or the step.
  template <typename Call>
  void Save(nb::handle tree, bool overwrite, Call call) {
    SaveOptions options{.overwrite = overwrite};
    options.metadata = NestingMetadata(tree);
    Released([&] { call(options); });
  }

  // With `copy_at_once`, all other tensors are copied in the background. `find_changed` is None or
  // a function, which the caller keeps alive until the save has ended.
  template <typename Call>
  void SaveAsync(nb::handle tree, bool overwrite,
                 const std::optional<std::vector<std::string>>& copy_at_once,
                 nb::handle find_changed, Call call) {
    AsyncSaveOptions options{.overwrite = overwrite};
    options.metadata = NestingMetadata(tree);
    if (copy_at_once) {
      options.background_copy = true;
      options.copy_at_once = [names = std::set(copy_at_once->begin(), copy_at_once->end())](
                                 const std::string& name) { return names.contains(name); };
    }
    if (!find_changed.is_none()) {
      options.find_changed = [find_changed] {
        std::optional<std::string> name;
        CallPython(ErrorKind::kInvalidArgument,
                   [&] { name = nb::cast<std::optional<std::string>>(find_changed()); });
        return name;
      };
    }
    Released([&] { last_ = call(options); });
    has_new_handle_ = true;
  }

  std::optional<SaveHandle> TakeHandle() {
    return std::exchange(has_new_handle_, false) ? std::optional(last_) : std::nullopt;
  }

 private:
  Session session_;
  pid_t owner_ = getpid();
  std::unique_ptr<Engine> engine_;
  SaveHandle last_;
  bool has_new_handle_ = false;
};

template <typename Engine, typename Target>
nb::class_<Writer<Engine>> BindWriter(nb::module_& module, const char* name) {
  using namespace nb::literals;
  using Self = Writer<Engine>;
  constexpr bool kIsRun = std::is_same_v<Engine, RunManager>;
  const auto save = [](Self& self, const Target& target, const State& state, nb::handle tree,
                       bool overwrite) {
    if constexpr (kIsRun) {
      self.Save(tree, overwrite, [&](auto& how) { self.engine().Save(target, state.dict, how); });
    } else {
      self.Save(tree, overwrite, [&, path = FromBytes(target)](auto& how) {
        self.engine().Save(state.dict, path, how);
      });
    }
  };
  const auto start = [](Self& self, const Target& target, const State& state, nb::handle tree,
                        bool overwrite, const std::optional<std::vector<std::string>>& at_once,
                        nb::handle find_changed) {
    if constexpr (kIsRun) {
      self.SaveAsync(tree, overwrite, at_once, find_changed,
                     [&](auto& how) { return self.engine().SaveAsync(target, state.dict, how); });
    } else {
      self.SaveAsync(tree, overwrite, at_once, find_changed,
                     [&, path = FromBytes(target)](auto& how) {
                       return self.engine().SaveAsync(state.dict, path, how);
                     });
    }
  };
  return nb::class_<Self>(module, name)
      .def("save", save, "target"_a, "state"_a, "tree"_a.none(), "overwrite"_a)
      .def("start", start, "target"_a, "state"_a, "tree"_a.none(), "overwrite"_a,
           "copy_at_once"_a.none(), "find_changed"_a.none())
      .def("take_handle", &Self::TakeHandle)
      .def("wait", [](Self& self) { Released([&] { self.engine().Wait(); }); });
}

// `describe` gives the State for a step's Source, and keeps it alive.
nb::object Resume(Writer<RunManager>& run, const nb::callable& describe, const LoadOptions& options,
                  std::optional<int64_t> step) {
  const auto request_for = [&](const SourcePtr& source) {
    const Opened opened = ForLoad({run.session(), source}, run.session(), options);
    State* state = nullptr;
    CallPython(ErrorKind::kInvalidArgument, [&] { state = nb::cast<State*>(describe(opened)); });
    return RunManager::Request{&state->dict, opened.source};
  };
  std::optional<Resumed> resumed;
  Released([&] { resumed = run.engine().ResumeThrough(request_for, options, {.step = step}); });
  if (!resumed) return nb::none();
  return nb::make_tuple(resumed->step, resumed->report.missing, resumed->report.unexpected);
}

}  // namespace

void BindSaving(nb::module_& module) {
  NeverWaitAtExit();  // The package waits, while the interpreter that its saves need still runs.

  nb::class_<SaveHandle>(module, "Handle")
      .def("wait", [](const SaveHandle& handle) { Released([&] { handle.Wait(); }); })
      .def("wait_until_copied",
           [](const SaveHandle& handle) { Released([&] { handle.WaitUntilCopied(); }); })
      .def("is_done", [](const SaveHandle& handle, int64_t timeout_ms) {
        // Giving the GIL away can cost a training thread its turn.
        bool is_done = handle.IsDone();
        if (!is_done && timeout_ms > 0)
          Released([&] { is_done = handle.IsDone(Timeout(timeout_ms)); });
        return is_done;
      });

  BindWriter<Saver, nb::bytes>(module, "Saver")
      .def("__init__", [](Writer<Saver>* self, const Session& session) {
        new (self) Writer<Saver>(
            session, [](const Context& context) { return std::make_unique<Saver>(context); });
      });

  using Run = Writer<RunManager>;
  BindWriter<RunManager, int64_t>(module, "Run")
      .def("__init__",
           [](Run* self, const Session& session, const nb::bytes& directory, int64_t keep_last,
              int64_t keep_every) {
             new (self) Run(session, [&, path = FromBytes(directory)](const Context& context) {
               return std::make_unique<RunManager>(path, context, Retention{keep_last, keep_every});
             });
           })
      .def("step_path", [](Run& run, int64_t step) { return ToText(run.engine().StepPath(step)); })
      .def("latest",
           [](Run& run) {
             std::optional<int64_t> step;
             Released([&] { step = run.engine().Latest(); });
             return step;
           })
      .def("resume", Resume, nb::arg("describe"), nb::arg("options"), nb::arg("step").none());

  module.def("refuse_url", [](const nb::bytes& given) {
    Released([path = FromBytes(given)] { RefuseUrl(LocalFileSystem(), path); });
  });

  module.def("refuse_link_to_step", [](const nb::bytes& given) {
    Released([path = FromBytes(given)] { RefuseLinkToStep(LocalFileSystem(), path); });
  });

  module.def("is_link_to_step", [](const nb::bytes& given) {
    bool is_link = false;
    Released([&, path = FromBytes(given)] { is_link = IsLinkToStep(LocalFileSystem(), path); });
    return is_link;
  });

  module.def("replace_file", [](const nb::bytes& file, const nb::bytes& directory) {
    Released([old = FromBytes(file), path = FromBytes(directory)] {
      ReplaceFileByDirectory(LocalFileSystem(), old, path);
    });
  });

  module.def("remove_checkpoint", [](const nb::bytes& directory) {
    Released(
        [path = FromBytes(directory)] { RemoveSaves(LocalFileSystem(), path, Removal::kStep); });
  });
}

}  // namespace shardkeep::python
