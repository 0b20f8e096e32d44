// Serves core/api.h over standard input and output, so that the Python tests can reach builds that
// Python cannot load: for another processor, or under a sanitizer. tests/remote_core.py is the
// client. Each buffer gets an allocation of exactly its size, for AddressSanitizer to guard.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "core/api.h"
#include "core/fields.h"

namespace {

using microscale::Buffer;

struct Owned {
  std::unique_ptr<char[]> bytes;
  size_t size;
};

std::vector<Owned> buffers;

void receive_bytes(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) != size) std::exit(0);
}

template <class T>
void receive(T& value);

void receive(std::string& text) {
  int64_t size;
  receive(size);
  text.resize(size_t(size));
  receive_bytes(text.data(), text.size());
}

void receive(Buffer& buffer) {
  int64_t dtype;
  receive(dtype);
  receive(buffer.size);
  buffer.dtype = microscale::Dtype(dtype);
  const auto size = size_t(buffer.size * size_of(buffer.dtype));
  buffers.push_back({std::make_unique<char[]>(size), size});
  buffer.data = buffers.back().bytes.get();
  receive_bytes(buffer.data, size);
}

template <class Item>
void receive(std::vector<Item>& items) {
  int64_t size;
  receive(size);
  items.resize(size_t(size));
  for (Item& item : items) receive(item);
}

template <class... Parts>
void receive(std::tuple<Parts...>& parts) {
  std::apply([](auto&... part) { (receive(part), ...); }, parts);
}

template <class T>
void receive(T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    receive_bytes(&value, sizeof value);
  } else {
    auto fields = microscale::fields_of(value);
    receive(fields);
  }
}

void send(int64_t value) { std::fwrite(&value, sizeof value, 1, stdout); }

// The reply holds the result, the error message, and the final contents of every buffer.
template <class Result, class... Arguments>
void serve(Result (*function)(Arguments...)) {
  std::tuple<std::decay_t<Arguments>...> arguments;
  receive(arguments);
  int64_t result = 0;
  std::string error;
  try {
    if constexpr (std::is_void_v<Result>) {
      std::apply(function, arguments);
    } else {
      result = std::apply(function, arguments);
    }
  } catch (const std::invalid_argument& exception) {
    error = exception.what();
  }
  send(result);
  send(int64_t(error.size()));
  std::fwrite(error.data(), 1, error.size(), stdout);
  for (const Owned& buffer : buffers) std::fwrite(buffer.bytes.get(), 1, buffer.size, stdout);
  std::fflush(stdout);
  buffers.clear();
}

// No buffer outlives a request, so a program is compiled anew for each run.
void run_program(const microscale::ProgramSource& source, const microscale::ProgramCall& call,
                 int64_t threads) {
  microscale::Program(source).run(call, threads);
}

}  // namespace

int main() {
  for (const std::string& name : microscale::available_isas()) std::printf("%s ", name.c_str());
  std::printf("\n");
  std::fflush(stdout);
  for (std::string wanted;;) {
    receive(wanted);
    if (wanted == "select_isa") serve(microscale::select_isa);
    if (wanted == "run_program") serve(run_program);
    microscale::for_each_function([&](const char* name, auto function) {
      if (wanted == name) serve(function);
    });
  }
}
