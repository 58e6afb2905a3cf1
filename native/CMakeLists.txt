cmake_minimum_required(VERSION 3.18)
project(kvflash LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(KVFLASH_URING "Use io_uring if liburing is installed" ON)
set(KVFLASH_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
nanobind_add_module(_native NOMINSIZE STABLE_ABI ${sources})
target_include_directories(_native PRIVATE .)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# A report needs only line numbers, and full debug information nearly doubles the time to build.
if(KVFLASH_SANITIZE)
  target_compile_options(_native PRIVATE -g1 -fno-omit-frame-pointer -fno-sanitize-recover=all
    -fsanitize=${KVFLASH_SANITIZE} -D_GLIBCXX_ASSERTIONS)
  target_link_options(_native PRIVATE -fsanitize=${KVFLASH_SANITIZE})
endif()

# The static library comes first, so that a wheel needs no liburing where it runs. A trial link
# into a shared object rules out one that is too old or was not built as position-independent code.
if(KVFLASH_URING)
  find_path(URING_HEADERS liburing.h)
  find_library(URING_STATIC liburing.a)
  find_library(URING_SHARED uring)
  file(WRITE ${CMAKE_BINARY_DIR}/uring.cpp "#include <liburing.h>
    int main() { io_uring r; io_uring_queue_init(1, &r, 0); return !io_uring_get_sqe(&r); }")
  foreach(library ${URING_STATIC} ${URING_SHARED})
    if(URING_HEADERS AND library AND NOT URING_WORKS)
      try_compile(URING_WORKS ${CMAKE_BINARY_DIR}/uring ${CMAKE_BINARY_DIR}/uring.cpp
        CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${URING_HEADERS}
        COMPILE_DEFINITIONS -fPIC LINK_OPTIONS -shared LINK_LIBRARIES ${library})
      set(URING_LIBRARY ${library} CACHE INTERNAL "Cached, as URING_WORKS is")
    endif()
  endforeach()
endif()
if(KVFLASH_URING AND URING_WORKS)
  target_compile_definitions(_native PRIVATE KVFLASH_URING)
  target_include_directories(_native SYSTEM PRIVATE ${URING_HEADERS})
  target_link_libraries(_native PRIVATE ${URING_LIBRARY})
  target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
else()
  message(WARNING "Building without liburing: kvflash will do its I/O on threads")
endif()

install(TARGETS _native LIBRARY DESTINATION kvflash)
