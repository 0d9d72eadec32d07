#include "convert/model/model_view.h"

#include <algorithm>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "ckpt/base/text.h"
#include "ckpt/model/value_codec.h"
#include "convert/containers/pickle/python.h"
#include "convert/containers/tensor_names.h"
#include "convert/containers/torch/nesting.h"
#include "tests/support/matchers.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;
using NameList = std::vector<std::string>;

NameList SplitWords(const std::string& text, char separator = ' ') {
  NameList words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);) words.push_back(word);
  return words;
}

// A source that has only names. In `listing`, a slash stands for a dot at which a container is
// recorded, "name:3" is a tensor of three rows instead of two, and "name=" is an object.
class ListedSource final : public Source {
 public:
  explicit ListedSource(const std::string& listing, std::map<std::string, Value> values = {})
      : Source(Describe(listing, values)), values_(std::move(values)) {}

 private:
  static Contents Describe(const std::string& listing, std::map<std::string, Value>& values) {
    Contents contents{.path = "listed"};
    std::vector<Value::Items> paths;
    for (const std::string& entry : SplitWords(listing)) {
      const NameList parts = SplitWords(entry, ':');
      std::string name = parts[0];
      std::ranges::replace(name, '/', '.');
      if (name.ends_with('=')) {
        values.emplace(name.substr(0, name.size() - 1), 1);
        continue;
      }
      contents.tensors.push_back({name, DType::kF32, {parts.size() > 1 ? std::stoi(parts[1]) : 2}});
      const NameList keys = SplitWords(parts[0], '/');
      paths.emplace_back(keys.begin(), keys.end());
    }
    for (const auto& [name, value] : values)
      contents.objects.push_back({name, false, std::ssize(EncodeValue(value))});
    if (listing.find('/') != std::string::npos)
      contents.metadata[std::string(kNestingKey)] = EncodeNesting(NestingOfPaths(paths));
    return contents;
  }

  void DoRead(std::span<const TensorRead>, const ReadOptions&) const override {
    ADD_FAILURE() << "a view must not read tensors";
  }
  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    const std::string bytes = EncodeValue(values_.at(objects()[object].name));
    std::ranges::copy(AsBytes(bytes).subspan(offset, out.size()), out.begin());
  }

  std::map<std::string, Value> values_;
};

TEST(ModelViewTest, OptimizerStateIsKnownByStructureOrByPairing) {
  struct Case {
    std::string weights;
    std::string state;
  };
  const std::vector<Case> cases = {
      // A name's spelling alone does not make a tensor optimizer state.
      {"optim.weight optimizer.weight optical_flow.state.weight head.weight", ""},
      {"optimizer.exp_avg.weight head.weight", ""},
      {"norm.exp_avg norm.weight state.0.weight opt.state.proj.weight", ""},
      {"model/optimizer.weight model/optim.state.bias", ""},
      {"a.w optimizer.exp_avg.a.w:3", ""},
      {"a.w ema.a.w args.optimizer=", ""},
      // Once a tensor pairs with a weight, everything under its root is optimizer state.
      {"model.a.w", "optimizer.exp_avg.a.w optimizer.factored.a.w:1 optimizer.step="},
      {"model.w", "optimizer.master.w"},
      {"net.a.w", "optim.state.module.a.w.exp_avg optim.state.module.a.w.step:1"},
      {"a.w", "adam.state.a.w.exp_avg adam.state.a.w.step:1"},
      {"a.w", "chained_1.optimizer.state.exp_avg.a.w"},
      {"a.w", "exp_avg.a.w a.w.exp_avg_sq"},
      {"params.a.w", "opt_state.0.mu.a.w opt_state.0.count:1"},
      {"optimizer.w", "optimizer.exp_avg.optimizer.w"},
      {"b", "optimizer.exp_avg.w optimizer.exp_avg_sq.w"},
      {"", "optimizer.master.w"},
      // In these cases the structure shows what is optimizer state.
      {"w", "sgd.state.0.anything sgd.param_groups.0.lr="},
      {"w", "state.0.anything param_groups="},
      {"w", "g.state.0.exp_avg:5"},
      {"model/a.w", "optimizer/flat:9"},
      {"w", "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.param:9 optimizer="},
  };
  for (const auto& [weights, state] : cases) {
    SCOPED_TRACE(fmt::format("{} | {}", weights, state));
    const ListedSource source(std::string(Trimmed(fmt::format("{} {}", weights, state))));
    const ListedSource expected(state);
    const ModelView view(source);
    for (const TensorInfo& tensor : source.tensors()) {
      EXPECT_EQ(view.IsOptimizerState(tensor.name), expected.FindTensor(tensor.name).has_value())
          << tensor.name;
    }
    for (const ObjectInfo& object : source.objects()) {
      EXPECT_EQ(view.IsOptimizerState(object.name), expected.FindObject(object.name).has_value())
          << object.name;
    }
  }
}

NameEvidence ExpectingNames(const std::string& names) {
  return {
      .is_expected =
          [known = SplitWords(names)](const std::string& name) {
            return std::ranges::count(known, name) + std::ranges::count(known, "model." + name) > 0;
          },
      .is_for_transformers = true};
}

TEST(ModelViewTest, WrapperFollowsTheStrongestEvidence) {
  const NameEvidence none;
  const NameEvidence listed =
      ExpectingNames("model.a.weight model.b.weight model.0.weight head.weight");
  const NameEvidence unknown{.is_for_transformers = true};
  const NameEvidence bert{.is_for_transformers = true,
                          .base_prefix = "bert",
                          .base_modules = {"embeddings", "encoder"}};
  const NameEvidence llama{.is_for_transformers = true, .base_prefix = "model"};
  const NameEvidence llava{
      .is_for_transformers = true, .base_prefix = "model", .is_composite = true};
  struct Case {
    std::string listing;
    const NameEvidence& evidence;
    std::string outcome;  // The expected wrapper, or a question mark and what the error says.
    size_t strays = 0;
  };
  const std::vector<Case> cases = {
      {"model.a.weight model.b.weight", none, ""},
      {"model.a.weight model.b.weight step=", none, "model."},
      {"model.a.weight lm_head.weight step=", none, ""},
      {"model.a.weight criterion.weight step=", none, "model."},
      {"module.model.a.weight step=", none, "module."},
      {"model.module._orig_mod.a.weight step=", none, "model.module."},
      {"model.a.weight optimizer.exp_avg.model.a.weight", none, ""},
      {"net.a.weight optimizer.exp_avg.a.weight", none, "net."},
      {"app/model/model.a.weight step=", none, "app.model."},
      {"state_dict/net.a.weight step=", none, "state_dict."},
      {"model/a.weight ema/module.a.weight", none, "model."},
      {"generator/a.weight critic/a.weight", none, "?several models"},
      {"a.weight _orig_mod.a.weight", none, "?same weight"},

      {"model.a.weight model.b.weight step=", listed, ""},
      {"model/a.weight model/b.weight", listed, "model."},
      {"x.y.model.a.weight x.y.model.b.weight x.y.head.weight", listed, "x.y."},
      {"net.model.a.weight net.model.b.weight probe.weight", listed, "net.", 1},
      {"model/model.a.weight critic/c.weight rng:9", listed, "model."},
      {"model/model.a.weight ref/model.a.weight ref/model.b.weight ref/head.weight", listed,
       "model."},
      {"model.a.weight model.b.weight ema.model.a.weight ema.model.b.weight", listed, ""},
      {"sd/net.model.a.weight sd/ema.module.model.a.weight", listed, "?several models"},
      {"sd/model.model.a.weight sd/ema.module.model.a.weight", listed, "sd.model."},
      {"student/model.0.weight teacher/model.0.weight teacher/model.b.weight teacher/head.weight",
       listed, "?several models"},
      {"backbone/a.weight backbone/b.weight probe/c.weight", listed, "backbone.", 1},
      {"sd/net.model.a.weight sd/net.model.b.weight sd/logit_scale:1", listed, "sd.net.", 1},
      {"student.model.a.weight teacher.model.a.weight", listed, "?several models"},

      {"net.bert.a.weight net.bert.b.weight net.cls.weight", bert, "net."},
      {"encoder.encoder.a.weight encoder.embeddings.b.weight", bert, "encoder."},
      {"0.m.encoder.a.weight 0.m.embeddings.b.weight 1.weight", bert, "0.m.", 1},
      {"ema.a.weight model.module.a.weight step=", bert, "model.module."},
      {"model.a.weight model.b.weight", bert, "model."},
      {"net.a.weight net.b.weight step=", bert, "?`rename` to 'net.='"},
      {"model.model.a.weight model.model.b.weight model.head.weight", llama, "model."},
      {"model.a.weight model.b.weight step=", llama, ""},
      {"base_model.model.model.a.weight", llama, "base_model.model."},
      {"text.model.a.weight text.model.b.weight vision.c.weight", llava, ""},
      {"model/model.text.model.a.weight model/model.vision.c.weight", llava, "model."},
      {"model/encoder.a.weight step=", unknown, "model."},
      {"net.a.weight net.b.weight step=", unknown, "?`rename` to 'net.=net.'"},
      {"state_dict/net.a.weight pytorch-lightning_version=", unknown, "state_dict.net."},

      {"module.decoder.layers.mlp.linear_fc1.weight rng_state:9", listed, "module."},
  };
  for (const Case& each : cases) {
    SCOPED_TRACE(each.listing);
    const ListedSource source(each.listing);
    const ModelView view(source);
    if (each.outcome.starts_with('?')) {
      EXPECT_THAT(ErrorOf([&] { view.Weights(each.evidence); }),
                  IsError(ErrorKind::kInvalidArgument, each.outcome.c_str() + 1));
      continue;
    }
    const ModelWeights weights = view.Weights(each.evidence);
    EXPECT_EQ(weights.wrapper, each.outcome);
    EXPECT_EQ(weights.strays.size(), each.strays);
  }
}

OptimizerState OptimizerOf(const Source& source) {
  const ModelView view(source);
  return view.Optimizer(view.Weights(), {.on_note = [](const std::string&) {}});
}

TEST(ModelViewTest, EveryNamingOfStateLeadsToTheWeight) {
  for (const std::string name :
       {"optimizer.master.a.w", "optimizer.state.param.a.w", "optimizer.state.a.w.master_param",
        "optim.state.module._orig_mod.a.w.fp32_param", "optimizer.master.model.a.w"}) {
    SCOPED_TRACE(name);
    EXPECT_THAT(OptimizerOf(ListedSource("model/a.w model/b.w " + name)).parameters,
                ElementsAre(Pair("a.w", ElementsAre(Pair("master", name)))));
  }
}

TEST(ModelViewTest, GroupsAreTheSameWholeOrTakenApart) {
  const Value members = Value::List({"a.w", "b.w"});
  const Value group = Value::Dict({{"lr", 0.5}, {"params", members}});
  const std::vector<std::map<std::string, Value>> forms = {
      {{"opt.param_groups", Value::List({group})}},
      {{"opt.param_groups.0", group}},
      {{"opt.param_groups.0.lr", 0.5}, {"opt.param_groups.0.params", members}},
      {{"opt.param_groups.a.w.lr", 0.5}, {"opt.param_groups.b.w.lr", 0.5}}};
  for (const auto& objects : forms)
    EXPECT_THAT(OptimizerOf(ListedSource("a.w b.w", objects)).groups, ElementsAre(group));
}

TEST(ModelViewTest, NumberedParametersAreNamedOnlyWhereThatIsCertain) {
  const std::string model = "model/a.w:3 model/b.w:4 model/c.w:4 ";
  const std::map<std::string, Value> one = {{"opt.param_groups.0.params", Value::List({0})}};
  EXPECT_THAT(OptimizerOf(ListedSource(model + "opt.state.0.exp_avg:3", one)).parameters,
              ElementsAre(Pair("a.w", ::testing::_)));
  EXPECT_THAT(ErrorOf([&] { OptimizerOf(ListedSource(model + "opt.state.0.exp_avg:4", one)); }),
              IsError(ErrorKind::kInvalidArgument, "only numbers its parameters"));
  EXPECT_THAT(ErrorOf([&] { OptimizerOf(ListedSource("w g.state.0.exp_avg d.state.0.exp_avg")); }),
              IsError(ErrorKind::kInvalidArgument, "several optimizers"));
}

}  // namespace
}  // namespace shardkeep::testing
