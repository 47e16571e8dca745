// A native test is a table of cases, of which a process runs the one that its argument names.
#pragma once

#include <torch_kernels/c_api.h>
#include <torch_kernels/error.h>

#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>

// Says which of a loop's rounds failed.
inline std::string context;

#define EXPECT(...) expect((__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define EXPECT_OK(...) EXPECT((__VA_ARGS__) == cudaSuccess)
#define CASE(name) {#name, name}

inline void expect(bool holds, const char* condition, int line) {
  if (!holds) throw std::logic_error("line " + std::to_string(line) + ": " + condition);
}

inline std::string name_of(const TkBlockSize& size) {
  return std::to_string(size.m) + 'x' + std::to_string(size.n) + 'x' + std::to_string(size.k);
}

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

inline bool fails(cudaError_t status, cudaError_t expected, const std::string& cause) {
  return status == expected && contains(torch_kernels::last_error(), cause);
}

template <class Function>
bool throws(cudaError_t expected, const std::string& cause, Function&& function) {
  try {
    function();
  } catch (const torch_kernels::Error& error) {
    return error.code() == expected && contains(error.what(), cause);
  }
  return false;
}

inline int run_case(int argc, char** argv, const std::map<std::string, void (*)()>& cases) {
  if (argc != 2 || cases.count(argv[1]) == 0) {
    std::fprintf(stderr, "needs the name of a case\n");
    return 2;
  }
  try {
    cases.at(argv[1])();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\ncontext: %s\nlast_error: %s\nCUDA: %s\n", error.what(),
                 context.c_str(), torch_kernels::last_error(),
                 cudaGetErrorName(cudaGetLastError()));
    return 1;
  }
  std::printf("passed\n");
  return 0;
}
