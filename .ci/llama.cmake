# llama-cpp-python builds llama.cpp's library for command-line tools, which takes minutes, and never loads it.
set(LLAMA_BUILD_COMMON OFF)
