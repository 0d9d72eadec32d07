#include <algorithm>
#include <functional>

#include <fmt/core.h>

#include "convert/rules/rules.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/state/stored_state.h"
#include "train/state/starting_point.h"

namespace shardkeep::testing {
namespace {

using ::testing::HasSubstr;
using Objects = std::map<std::string, Value>;
using Tensors = std::vector<TestTensor>;

Tensors operator+(Tensors a, const Tensors& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

class TrainingStateTest : public StoredStateTest {
 protected:
  TrainingStateTest() {
    for (const train::WeightInfo& weight : schema.weights) {
      for (const char* prefix : {"model.", "optimizer.exp_avg.", "optimizer.exp_avg_sq."})
        own.push_back(MakeTensor(random, prefix + weight.name, DType::kF32, weight.shape));
    }
  }

  // A pattern takes the weight's name, its number, and its name without the base model's prefix.
  static std::string Name(const std::string& pattern, const std::string& name, size_t number) {
    return fmt::format(fmt::runtime(pattern), name, number, name.substr(name.find('.') + 1));
  }

  Tensors Slot(size_t slot, const std::string& pattern) const {
    Tensors tensors;
    for (size_t i = 0; i < schema.weights.size(); ++i) {
      tensors.push_back(own[3 * i + slot]);
      tensors.back().name = Name(pattern, schema.weights[i].name, i);
    }
    return tensors;
  }

  Tensors Weights(const std::string& pattern = "model.{0}") const { return Slot(0, pattern); }

  Tensors Moments(const std::string& pattern = "optim.state.{0}") const {
    return Slot(1, pattern + ".exp_avg") + Slot(2, pattern + ".exp_avg_sq");
  }

  Tensors Steps(const std::string& pattern = "optim.state.{0}") const {
    Tensors steps = Slot(0, pattern + ".step");
    for (TestTensor& step : steps) step = TensorOf<float>(step.name, DType::kF32, {}, {5});
    return steps;
  }

  static Tensors Renamed(TestTensor tensor, std::string name) {
    tensor.name = std::move(name);
    return {tensor};
  }

  Tensors Other(std::string name, Dims shape = {4}, DType dtype = DType::kF32) {
    return {MakeTensor(random, std::move(name), dtype, std::move(shape))};
  }

  SourcePtr State(const Tensors& tensors, const Objects& objects = {}, bool optimizer = true) {
    notes.clear();
    const Context context{.on_note = [&](const std::string& note) { notes += note + "\n"; }};
    return train::AsTrainingState(train::WithHfNames(Stored(tensors, objects), context), schema,
                                  optimizer, context);
  }

  void ExpectResumes(const Tensors& tensors, const Objects& objects = {}, int64_t step = 5) {
    const SourcePtr state = State(tensors, objects);
    ExpectHolds(state, own);
    ASSERT_EQ(state->objects().size(), 1);
    EXPECT_EQ(state->ReadObject("optimizer.step"), Value(step));
  }

  // Returns the message with which two ranks both refuse `tensors` and `objects`.
  std::string Refusal(const Tensors& tensors, const Objects& objects = {}) {
    const SourcePtr source = Stored(tensors, objects);
    const Error error = RanksError(2, [&](const Context& context, int) {
      train::AsTrainingState(source, schema, true, context);
    });
    EXPECT_THAT(error.what(), HasSubstr(source->path()));
    return error.what();
  }

  // Returns the message that refuses the optimizer state `state`. The way out that the message
  // names must work.
  std::string OptimizerRefusal(const Tensors& state, const Objects& objects = {}) {
    ExpectHolds(State(Weights() + state, objects, false), Weights());
    std::string message = Refusal(Weights() + state, objects);
    EXPECT_THAT(message, HasSubstr("optimizer.load_state = false"));
    return message;
  }

  train::ModelSchema schema{.rules = &*std::ranges::find(BuiltinRules(), "gpt2", &Rules::name),
                            .weights = {{"transformer.wte.weight", {7, 4}},
                                        {"transformer.h.0.ln_1.weight", {4}},
                                        {"transformer.h.0.attn.c_proj.weight", {4, 4}},
                                        {"transformer.ln_f.weight", {4}}},
                            .tied = {{"lm_head.weight", "transformer.wte.weight"}},
                            .buffers = {"transformer.h.*.attn.bias"}};
  Tensors own;  // Each weight and then its two moments, under the names that a run gives them.
  std::string notes;
};

TEST_F(TrainingStateTest, FindsWeightsUnderAnyWrapper) {
  for (const std::string wrapper :
       {"", "model.", "module.", "app.model._orig_mod.", "state_dict.net."}) {
    SCOPED_TRACE(wrapper);
    for (const std::string pattern : {"{0}", "{2}"}) {
      const Tensors mask = Other(Name(wrapper + pattern, "transformer.h.0.attn.bias", 0));
      const SourcePtr state = State(Weights(wrapper + pattern) + mask);
      ExpectHolds(state, Weights());
      EXPECT_TRUE(state->objects().empty());
      EXPECT_EQ(notes, "");
    }
  }
}

TEST_F(TrainingStateTest, FindsMomentsUnderEachProgramsNames) {
  for (const std::string pattern :
       {"optimizer.state.{0}", "app.optim.state.{0}", "optim.state.module._orig_mod.{0}",
        "optimizer_states.0.state.{2}"}) {
    SCOPED_TRACE(pattern);
    ExpectResumes(Weights() + Moments(pattern) + Steps(pattern));
    EXPECT_EQ(notes, "");
  }
  ExpectResumes(own, {{"optimizer.step", 5}, {"optimizer.clip_grad", 1.0}, {"step", 9}});
  ExpectResumes(Weights() + Moments(), {{"optim.param_groups.0.step", 5}});
  ExpectResumes(Weights("{0}") + Moments(),
                {{"optim.param_groups.transformer.wte.weight.step", 5}});
}

TEST_F(TrainingStateTest, NumberedStateFollowsStoredNamesOrTheOnlyOrder) {
  const std::string pattern = "optimizer.state.{1}";
  const auto groups = [](const Value::Items& first, const Value::Items& second) -> Objects {
    return {{"optimizer.param_groups.0.params", Value::List(first)},
            {"optimizer.param_groups.1.params", Value::List(second)}};
  };
  ExpectResumes(Weights() + Moments(pattern) + Steps(pattern), groups({0, 2}, {1, 3}));
  EXPECT_THAT(notes, HasSubstr("on the assumption"));

  // Either norm could be the one that has a group to itself.
  Objects doubtful = groups({0, 2}, {1});
  doubtful["optimizer.param_groups.2.params"] = Value::List({3});
  EXPECT_THAT(OptimizerRefusal(Moments(pattern) + Steps(pattern), doubtful),
              HasSubstr("only numbers"));
  const auto name = [&](size_t i) { return Value(schema.weights[i].name); };
  doubtful["optimizer.param_groups.0.param_names"] = Value::List({name(0), name(2)});
  doubtful["optimizer.param_groups.1.param_names"] = Value::List({name(1)});
  doubtful["optimizer.param_groups.2.param_names"] = Value::List({name(3)});
  ExpectResumes(Weights() + Moments(pattern) + Steps(pattern), doubtful);
}

TEST_F(TrainingStateTest, TiedWeightMayStandUnderEitherNameOrBoth) {
  const Tensors head = Renamed(own[0], "model.lm_head.weight");
  const auto as_head = [](Tensors tensors) {
    for (TestTensor& tensor : tensors) {
      if (const size_t at = tensor.name.find("transformer.wte"); at != std::string::npos)
        tensor.name.replace(at, 15, "lm_head");
    }
    return tensors;
  };
  ExpectResumes(Weights() + head + Moments() + Steps());
  ExpectResumes(Weights() + head + as_head(Moments() + Steps()));
  ExpectResumes(as_head(Weights()) + Moments() + Steps());
  EXPECT_THAT(Refusal(Weights() + Other("model.lm_head.weight", {7, 4})),
              HasSubstr("tie_word_embeddings"));
  EXPECT_THAT(
      OptimizerRefusal(Moments() + Steps() + Other("optim.state.lm_head.weight.exp_avg", {7, 4})),
      HasSubstr("differ"));
}

TEST_F(TrainingStateTest, RefusesAnotherModel) {
  Tensors fewer = Weights();
  fewer.pop_back();
  const std::string last = "model.transformer.ln_f.weight";
  const std::vector<std::pair<Tensors, std::string>> cases = {
      {fewer, "needs '" + last},
      {fewer + Other(last, {5}), "is [5], but the configured model needs [4]"},
      {fewer + Other(last, {4}, DType::kF8E4M3), "quantized"},
      {fewer + Other("model.transformer.ln_f.qweight", {1}, DType::kI32) +
           Other("model.transformer.ln_f.scales"),
       "quantized"},
      {Weights() + Other("model.transformer.h.1.ln_1.weight"), "no place for"},
      {Weights() + Other("model.transformer.h.0.gain"), "no place for"},
      {Weights() + Other("model.score.weight"), "no place for 'model.score.weight'"},
      {Weights() + Other("model.transformer.h.0.attn.c_proj.lora_A.default.weight"), "LoRA"},
      {Weights() + Other("probe.weight", {2, 4}), "trained together with 'probe.weight'"},
      {Weights("student.{0}") + Weights("teacher.{0}"), "several models"}};
  for (const auto& [tensors, saying] : cases) EXPECT_THAT(Refusal(tensors), HasSubstr(saying));
}

TEST_F(TrainingStateTest, NotesWhatStandsBesideTheModel) {
  ExpectResumes(Weights("{0}") + Weights("ema.{0}") + Other("rng") + Moments() + Steps() +
                Other("optim.state.critic.ln_f.weight.exp_avg"));
  for (const char* name : {"'ema.transformer", "'rng'", "'optim.state.critic"})
    EXPECT_THAT(notes, HasSubstr(name));
}

TEST_F(TrainingStateTest, RefusesStateThatAdamCannotGoOnWith) {
  const auto state = [&](const std::string& key) { return Slot(1, "optim.state.{0}." + key); };
  Tensors some = Moments();
  some.pop_back();
  const std::vector<std::pair<Tensors, std::string>> cases = {
      {Moments() + Steps() + state("max_exp_avg_sq"), "AMSGrad"},
      {state("momentum_buffer"), "another optimizer"},
      {state("exp_avg"), "no exp_avg_sq"},
      {some + Steps(), "missing for 'transformer.ln_f.weight'"},
      {some + Steps() + Other("optim.state.transformer.ln_f.weight.exp_avg_sq", {4}, DType::kU8),
       "is U8 [4]"},
      {Moments(), "without the step count"},
      {Moments() + Moments("optimizer.state.{0}"), "several optimizers"}};
  for (const auto& [tensors, saying] : cases)
    EXPECT_THAT(OptimizerRefusal(tensors), HasSubstr(saying));
  EXPECT_THAT(OptimizerRefusal(Other("optimizer.flat_buffer", {99}), {{"optimizer.step", 5}}),
              HasSubstr("'optimizer.flat_buffer'"));
}

TEST_F(TrainingStateTest, RefusesAStepCountThatIsNotCertain) {
  Tensors steps = Steps();
  steps[1] = TensorOf<int64_t>(steps[1].name, DType::kI64, {}, {8});
  EXPECT_THAT(OptimizerRefusal(Moments() + steps), HasSubstr("from 5 to 8 steps"));
  EXPECT_THAT(OptimizerRefusal(Moments(), {{"global_step", 5}}), HasSubstr("step count"));
}

TEST_F(TrainingStateTest, MastersNeedNoMomentsAndMayBeMissingForSomeWeights) {
  const Tensors kept = Weights() + Other("optimizer.master.transformer.ln_f.weight") +
                       Other("optimizer.remainder.transformer.wte.weight", {7, 4}, DType::kI16);
  const SourcePtr state = State(kept, {{"optimizer.step", 5}});
  ExpectHolds(state, kept);
  EXPECT_TRUE(state->objects().empty());
  EXPECT_THAT(notes, HasSubstr("start at zero"));
}

}  // namespace
}  // namespace shardkeep::testing
