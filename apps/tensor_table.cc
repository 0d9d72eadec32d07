#include "apps/tensor_table.h"

#include <algorithm>
#include <map>
#include <vector>

#include <fmt/core.h>

#include "apps/output.h"
#include "ckpt/base/text.h"
#include "ckpt/model/cut.h"
#include "convert/containers/tensor_names.h"

namespace shardkeep {
namespace {

constexpr std::string_view kDigits = "0123456789";

std::string DescribeBounds(const Runs& bounds) {
  std::vector<std::pair<int64_t, int64_t>> sizes;  // Each pair is a size and how often it repeats.
  for (int64_t i = 1; i < bounds.size(); ++i) {
    const int64_t size = bounds[i] - bounds[i - 1];
    if (sizes.empty() || sizes.back().first != size) sizes.emplace_back(size, 0);
    ++sizes.back().second;
  }
  if (sizes.size() > 4) return fmt::format("{} uneven parts", bounds.size() - 1);
  std::string text;
  for (const auto& [size, count] : sizes) {
    if (!text.empty()) text += " + ";
    text += count == 1 ? std::to_string(size) : fmt::format("{} x {}", count, size);
  }
  return text;
}

// Returns `numbers` in a form such as "{0..3,7}", or the number alone if there is only one.
std::string DescribeNumbers(std::vector<int64_t> numbers) {
  if (numbers.size() == 1) return std::to_string(numbers[0]);
  std::ranges::sort(numbers);
  std::string text;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    text += fmt::format("{}{}", text.empty() ? "" : ",", numbers[first]);
    if (last > first) text += fmt::format("..{}", numbers[last]);
  }
  return fmt::format("{{{}}}", text);
}

struct Row {
  std::vector<std::string> components;
  std::vector<std::string> columns;  // Rows are merged only if these are equal.
  const TensorInfo* first;
  int64_t count;
};

// Merges the rows whose names differ only in a number at the component `position`.
std::vector<Row> FoldComponent(std::vector<Row> rows, size_t position) {
  std::vector<Row> folded;
  std::map<std::pair<std::vector<std::string>, std::vector<std::string>>, size_t> places;
  std::map<size_t, std::vector<int64_t>> numbers;
  for (Row& row : rows) {
    const auto number =
        position < row.components.size() ? ParseDecimal(row.components[position]) : std::nullopt;
    if (!number || std::to_string(*number) != row.components[position]) {
      folded.push_back(std::move(row));
      continue;
    }
    row.components[position].clear();
    const auto [place, is_new] = places.try_emplace({row.components, row.columns}, folded.size());
    numbers[place->second].push_back(*number);
    if (is_new) {
      folded.push_back(std::move(row));
    } else {
      folded[place->second].count += row.count;
    }
  }
  for (const auto& [place, list] : numbers)
    folded[place].components[position] = DescribeNumbers(list);
  return folded;
}

}  // namespace

std::string DescribeCut(const TensorInfo& tensor) {
  if (tensor.alias_of) return "alias of " + Quoted(*tensor.alias_of);
  if (tensor.size_bytes() == 0) return "empty";
  if (!tensor.cut || tensor.cut->CellCount() == 1) return "whole";
  const Cut& cut = *tensor.cut;
  if (!cut.is_grid) {
    const int64_t regions = std::ssize(cut.regions);
    if (cut.CellCount() == regions) return fmt::format("{} irregular boxes", regions);
    return Counted(cut.CellCount(), "flat range") +
           (regions > 1 ? " in " + Counted(regions, "strip") : "");
  }
  std::string text;
  for (size_t d = 0; d < cut.grid.size(); ++d) {
    if (cut.grid[d].size() == 2) continue;
    text += fmt::format("{}dim {}: {}", text.empty() ? "" : ", ", d, DescribeBounds(cut.grid[d]));
  }
  return text;
}

void PrintFoldedTensors(std::span<const TensorInfo> tensors) {
  std::vector<Row> rows;
  size_t longest = 0;
  for (const TensorInfo& tensor : tensors) {
    const std::vector<std::string_view> components = NameComponents(tensor.name);
    longest = std::max(longest, components.size());
    rows.push_back(
        {{components.begin(), components.end()},
         {std::string(DTypeName(tensor.dtype)), FormatShape(tensor.shape), DescribeCut(tensor)},
         &tensor,
         1});
  }
  std::ranges::sort(
      rows, [](const Row& a, const Row& b) { return NaturalLess(a.first->name, b.first->name); });
  for (size_t position = longest; position-- > 0;) rows = FoldComponent(std::move(rows), position);

  Table table({"TENSOR", "DTYPE", "SHAPE", "SIZE", "CUT"}, {3});
  for (const Row& row : rows) {
    std::string name = row.components[0];
    for (size_t i = 1; i < row.components.size(); ++i) name += '.' + row.components[i];
    const std::string times = row.count > 1 ? fmt::format("{} x ", row.count) : "";
    table.AddRow({name, row.columns[0], row.columns[1],
                  times + FormatBytes(row.first->size_bytes()), row.columns[2]});
  }
  table.Print();
}

std::string ListByReason(const std::vector<std::pair<std::string, std::string>>& entries) {
  std::map<std::string, std::vector<std::string>> names;
  for (const auto& [name, reason] : entries) names[reason].push_back(name);
  std::string text;
  for (const auto& [reason, list] : names)
    text += fmt::format("{}{} ({})", text.empty() ? "" : "; ", QuotedList(list), Printable(reason));
  return text;
}

std::string Summarize(const Contents& contents) {
  int64_t bytes = contents.TensorBytes();
  for (const ObjectInfo& object : contents.objects) bytes += object.size_bytes;
  const std::string objects =
      contents.objects.empty() ? "" : " and " + Counted(std::ssize(contents.objects), "object");
  return fmt::format("{}{}, {}", Counted(std::ssize(contents.tensors), "tensor"), objects,
                     FormatBytes(bytes));
}

}  // namespace shardkeep
