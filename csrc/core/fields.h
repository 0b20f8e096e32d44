// Lists the fields of a plain struct, so that the bindings and the test server can each read all
// the structs of core/api.h with one template.
#pragma once

#include <tuple>

namespace microscale {

struct AnyField {
  template <class T>
  operator T() const;
};

// Counts a struct's fields, by finding the longest initializer list that the struct accepts.
template <class Struct, class... Fields>
constexpr size_t count_fields() {
  if constexpr (requires { Struct{Fields{}..., AnyField{}}; }) {
    return count_fields<Struct, Fields..., AnyField>();
  }
  return sizeof...(Fields);
}

// Returns a tuple of references to the fields. Add a line here for a struct of another size.
template <class Struct>
auto fields_of(Struct& value) {
#define MICROSCALE_TIE(count, ...)                 \
  if constexpr (count_fields<Struct>() == count) { \
    auto& [__VA_ARGS__] = value;                   \
    return std::tie(__VA_ARGS__);                  \
  }
  MICROSCALE_TIE(2, a, b)
  MICROSCALE_TIE(3, a, b, c)
  MICROSCALE_TIE(4, a, b, c, d)
  MICROSCALE_TIE(5, a, b, c, d, e)
  MICROSCALE_TIE(7, a, b, c, d, e, f, g)
  MICROSCALE_TIE(8, a, b, c, d, e, f, g, h)
#undef MICROSCALE_TIE
}

}  // namespace microscale
