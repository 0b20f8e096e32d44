// The module microscale._core. Tensors arrive as DLPack capsules, which carry their true size and
// cost a tenth of what converting a torch.Tensor does.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <list>

#include "core/api.h"
#include "core/fields.h"
#include "core/tensor.h"

namespace nb = nanobind;
using microscale::Buffer;
using microscale::Dtype;

namespace {

Dtype find_dtype(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return dtype == nb::dlpack::dtype{uint8_t(code), bits, 1};
  };
  if (is(Code::UInt, 8)) return Dtype::kUint8;
  if (is(Code::Float, 32)) return Dtype::kFloat32;
  if (is(Code::Bfloat, 16)) return Dtype::kBfloat16;
  if (is(Code::Float, 16)) return Dtype::kFloat16;
  return is(Code::Int, 64) ? Dtype::kInt64 : Dtype::kNone;
}

using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;

// A DLPack capsule can be consumed only once. A Held keeps its array alive for any number of calls.
struct Held {
  explicit Held(Array array) : array(array) {}
  Array array;
};

}  // namespace

namespace nanobind::detail {

template <>
struct type_caster<Buffer> {
  NB_TYPE_CASTER(Buffer, const_name("Buffer | None"))

  bool from_python(handle source, uint32_t, cleanup_list* cleanup) noexcept {
    if (source.is_none()) return true;
    // Conversion is off, because the results would be written to a temporary copy.
    const bool is_held = isinstance<Held>(source);
    if (!is_held && !array.from_python(source, 0, cleanup)) return false;
    const Array& found = is_held ? inst_ptr<Held>(source)->array : array.value;
    value = {found.data(), int64_t(found.size()), find_dtype(found.dtype())};
    return value.dtype != Dtype::kNone && (value.data || value.size == 0);
  }

  make_caster<Array> array;  // Keeps the array's memory alive during the call.
};

// nanobind's own caster reuses one caster for all items, which would release their buffers early.
template <class Item>
struct type_caster<std::vector<Item>> {
  NB_TYPE_CASTER(std::vector<Item>, const_name("list"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    if (!PyList_Check(source.ptr())) return false;
    for (handle item : borrow<list>(source)) {
      if (!casters.emplace_back().from_python(item, flags, cleanup)) return false;
      value.push_back(std::move(casters.back().value));
    }
    return true;
  }

  static handle from_cpp(const Value& items, rv_policy, cleanup_list*) {
    list result;
    for (const Item& item : items) result.append(item);
    return result.release();
  }

  std::list<make_caster<Item>> casters;
};

template <class... Fields>
std::tuple<make_caster<Fields>...> field_casters(std::tuple<Fields&...>);

// Reads a struct of core/api.h from a NamedTuple. Fields are matched by position, which is faster
// than by name; tests/backends/test_native.py checks that the names agree.
template <class Struct>
struct type_caster<Struct, enable_if_t<std::is_aggregate_v<Struct>>> {
  NB_TYPE_CASTER(Struct, const_name("NamedTuple"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    constexpr Py_ssize_t kFields = microscale::count_fields<Struct>();
    if (!PyTuple_Check(source.ptr()) || PyTuple_Size(source.ptr()) != kFields) return false;
    Py_ssize_t index = 0;
    const auto read = [&](auto& field, auto& caster) {
      if (!caster.from_python(PyTuple_GetItem(source.ptr(), index++), flags, cleanup)) return false;
      field = std::move(caster.value);
      return true;
    };
    const auto read_all = [&](auto&... field) {
      return std::apply([&](auto&... caster) { return (read(field, caster) && ...); }, casters);
    };
    return std::apply(read_all, microscale::fields_of(value));
  }

  decltype(field_casters(microscale::fields_of(value))) casters;  // Keep the buffers alive.
};

}  // namespace nanobind::detail

namespace {

// The plain GEMM on bare addresses, since exporting its five buffers takes longer than a small GEMM
// does. backends/cpu/shortcut.py vouches for them. Dtypes are numbered as in their enum.
void linear_at(const std::string& format, int64_t range, int64_t outputs, int64_t columns,
               uintptr_t codes, uintptr_t scales, int64_t rows, uintptr_t x, int x_dtype,
               uintptr_t bias, int bias_dtype, uintptr_t out, int out_dtype,
               const std::string& activation_format, int64_t threads) {
  using namespace microscale;
  require(codes && scales, "the weights have no memory");
  const auto at = [](uintptr_t address, int64_t size, auto dtype) {
    return Buffer{reinterpret_cast<void*>(address), size, Dtype(dtype)};
  };
  const Format& spec = *find_format(format);
  const int64_t blocks = round_up(outputs, kPanelRows) * ceil_div(columns, spec.block);
  const Buffer code_bytes = at(codes, blocks * spec.block / 8 * spec.element.bits, Dtype::kUint8);
  matmul({"", 1, rows, columns, at(x, rows * columns, x_dtype), {}, {}, 0}, activation_format,
         {format, 1, outputs, columns, code_bytes, at(scales, blocks, Dtype::kUint8), {}, range},
         {}, {}, at(bias, outputs, bias_dtype), at(out, rows * outputs, out_dtype), threads);
}

template <class Result, class... Arguments>
void define(nb::module_& module, const char* name, Result (*function)(Arguments...)) {
  // Every argument is marked none(), or nanobind would refuse None before a caster sees it.
  module.def(name, function, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...,
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // A program may still be alive when the interpreter exits.
  nb::class_<Held>(module, "Held");
  module.def("hold", [](Array array) { return Held{array}; }, nb::arg().noconvert());
  using microscale::Program;
  nb::class_<Program>(module, "Program")
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>());
  // A source's tensors must be Held, since keeping a spent capsule alive would not keep its memory.
  module.def(
      "compile", [](const microscale::ProgramSource& source) { return new Program(source); },
      nb::keep_alive<0, 1>());
  module.def("supported_formats", microscale::supported_formats);
  module.def("available_isas", microscale::available_isas);
  module.def("select_isa", microscale::select_isa);
  module.def("current_streaming", microscale::current_streaming);
  module.def("set_streaming", microscale::set_streaming);
  module.def("take_census", microscale::take_census);
  module.def("linear_at", linear_at, nb::call_guard<nb::gil_scoped_release>());
  microscale::for_each_function(
      [&](const char* name, auto function) { define(module, name, function); });
}
