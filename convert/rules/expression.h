// Evaluates the expressions of rule files, which are a small subset of Python over named values.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "ckpt/model/value.h"

namespace shardkeep {

using Variables = std::map<std::string, Value, std::less<>>;

// Returns the value of `expression`. Whatever is missing or makes no sense evaluates to None: an
// unknown name, an item that is not there, or arithmetic on anything but integers. So only bad
// syntax throws Error (kInvalidArgument), and it does so whatever the variables are.
Value Evaluate(std::string_view expression, const Variables& variables);

// These judge values as Python does: None, 0 and empty containers are false, and 1 equals 1.0 and
// True.
bool IsTrue(const Value& value);
bool AreEqual(const Value& a, const Value& b);

// Returns whether `condition` evaluates to a true value.
bool Holds(std::string_view condition, const Variables& variables);

// Returns the result of DescribeValues for the variables that `expression` uses, so that a message
// need not quote the expression. It is empty if there are none.
std::string DescribeNames(std::string_view expression, const Variables& variables);

// Returns a clause that gives the values of the variables `names`, such as "a is 1 and b is None".
// If there are many, it gives a few and counts the rest.
std::string DescribeValues(std::span<const std::string> names, const Variables& variables);

}  // namespace shardkeep
