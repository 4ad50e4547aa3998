// Registers C++ functions as entries: torch.ops.paddle_ops._<name>, the only way into this library.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "core/arguments.h"

namespace paddle_ops {

// Where an entry's result goes: into a new tensor, or into the caller's.
struct Target {
  OptionalTensor out;
  bool accumulate = false;
};

class Entries {
 public:
  explicit Entries(void (*declare)(Entries&)) { declare(*this); }

  // `signature` is the schema after the name. A parameter whose type lists its `Fields` takes that
  // many of the schema's arguments.
  template <auto kFunction>
  void add(const std::string& name, const std::string& signature) {
    // The CPU library is always loaded, and first.
    if (!kOnGpu) schemas_.def(("_" + name + signature).c_str());
    kernels_.impl(("_" + name).c_str(), [](StableIValue* stack, uint64_t count, uint64_t) {
      call_boxed(kFunction, stack, count);
    });
  }

  // For a function from a Target and `arguments` to its result. Also adds `<name>_into`.
  template <auto kFunction>
  void add_with_out(const std::string& name, const std::string& arguments) {
    using Forms = decltype(forms_of<kFunction>(kFunction));
    add<&Forms::fresh>(name, "(" + arguments + ") -> Tensor");
    add<&Forms::into>(name + "_into", "(Tensor(a!) out, bool accumulate, " + arguments + ") -> ()");
  }

 private:
  using Library = torch::stable::detail::StableLibrary;

  template <auto kFunction, class... Parameters>
  struct Forms {
    static Tensor fresh(Parameters... arguments) { return kFunction({}, arguments...); }
    static void into(const Tensor& out, bool accumulate, Parameters... arguments) {
      kFunction({out, accumulate}, arguments...);
    }
  };

  template <auto kFunction, class... Parameters>
  static Forms<kFunction, Parameters...> forms_of(Tensor (*)(const Target&, Parameters...));

  template <class T, class... Fields>
  static T take_fields(StableIValue*& next, const StableIValue* end, std::tuple<Fields...>*) {
    return T{take<Fields>(next, end)...};
  }

  template <class T>
  static T take(StableIValue*& next, const StableIValue* end) {
    if constexpr (requires { typename T::Fields; }) {
      return take_fields<T>(next, end, static_cast<typename T::Fields*>(nullptr));
    } else {
      require(next < end, "an entry has more parameters than its schema");
      return torch::stable::detail::to<T>(*next++);
    }
  }

  template <class... Results>
  static void give(StableIValue* stack, const std::tuple<Results...>& results) {
    std::apply([&](const auto&... each) { (give(stack++, each), ...); }, results);
  }

  template <class T>
  static void give(StableIValue* stack, const T& result) {
    *stack = torch::stable::detail::from(result);
  }

  template <class Returned, class... Parameters>
  static void call_boxed(Returned (*function)(Parameters...), StableIValue* stack, uint64_t count) {
    StableIValue* next = stack;
    const std::tuple<std::decay_t<Parameters>...> arguments{
        take<std::decay_t<Parameters>>(next, stack + count)...};
    require(next == stack + count, "an entry has fewer parameters than its schema");
    if constexpr (std::is_void_v<Returned>) {
      std::apply(function, arguments);
    } else {
      give(stack, std::apply(function, arguments));
    }
  }

  Library schemas_{Library::Kind::FRAGMENT, "paddle_ops", nullptr, __FILE__, __LINE__};
  Library kernels_{Library::Kind::IMPL, "paddle_ops", kOnGpu ? "CUDA" : "CPU", __FILE__, __LINE__};
};

// Starts a block of calls of `entries.add`, which runs when the library is loaded.
#define PADDLE_OPS_ENTRIES(group)                        \
  static void declare_##group(Entries&);                 \
  static const Entries group##_entries(declare_##group); \
  static void declare_##group(Entries& entries)

}  // namespace paddle_ops
