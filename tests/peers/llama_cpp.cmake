# llama-cpp-python compiles llama.cpp's `common` library, which it never loads. Its build includes
# this file to leave that out.
set(LLAMA_BUILD_COMMON OFF)
