# llama-cpp-python compiles llama.cpp's `common` library, which it never loads. Its build includes
# this file to leave that out.
set(LLAMA_BUILD_COMMON OFF)

# For the tests, the loader and the graphs are not optimized. The kernels, in ggml, always are.
if(ONLY_FOR_TESTS)
  cmake_language(DEFER CALL target_compile_options llama PRIVATE -O0)
endif()
