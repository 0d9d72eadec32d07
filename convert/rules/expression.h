// The expressions of rule files: a small part of Python, over named values.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "ckpt/model/value.h"

namespace shardkeep {

using Variables = std::map<std::string, Value, std::less<>>;

// What is missing or makes no sense is None: an unknown name, an item that is not there, or
// arithmetic on anything but numbers. So only bad syntax throws Error (kInvalidArgument), and it
// does so whatever the variables.
Value Evaluate(std::string_view expression, const Variables& variables);

// As Python judges them: None, 0 and empty things are false, and 1 equals 1.0 and True.
bool IsTrue(const Value& value);
bool AreEqual(const Value& a, const Value& b);

bool Holds(std::string_view condition, const Variables& variables);

// "a is 1, b is None", of the names in `expression`.
std::string DescribeNames(std::string_view expression, const Variables& variables);

}  // namespace shardkeep
