// Lets PADDLE_OPS_CONFIG print and override what the back ends choose, as in "print,chunk=64".
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>
#include <string>

namespace paddle_ops {

struct Overrides {
  bool prints = false;
  std::map<std::string, int64_t, std::less<>> values;

  static Overrides from_environment() {
    Overrides overrides;
    const char* text = std::getenv("PADDLE_OPS_CONFIG");
    std::istringstream items(text ? text : "");
    for (std::string item; std::getline(items, item, ',');) {
      overrides.prints |= item == "print";
      if (const size_t sign = item.find('='); sign != item.npos)
        overrides.values[item.substr(0, sign)] = std::atoll(item.c_str() + sign + 1);
    }
    return overrides;
  }

  static Overrides& current() {
    static Overrides overrides = from_environment();
    return overrides;
  }
};

// `choice`, unless it is overridden. Ask only where every value gives a right result.
inline int64_t chosen(const char* name, int64_t choice) {
  const Overrides& overrides = Overrides::current();
  if (const auto found = overrides.values.find(name); found != overrides.values.end())
    choice = found->second;
  if (overrides.prints) std::fprintf(stderr, "paddle_ops: %s=%ld\n", name, long(choice));
  return choice;
}

}  // namespace paddle_ops
