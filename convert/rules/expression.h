// The expressions of rule files: a small part of Python, over named values.
#pragma once

#include <functional>
#include <map>
#include <span>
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

// Returns a clause that gives the values of the variables `names`, such as "a is 1 and b is None".
// If there are many, it gives a few and counts the rest.
std::string DescribeValues(std::span<const std::string> names, const Variables& variables);

}  // namespace shardkeep
