// The least that a launch has to do, from which its floor follows.
#pragma once

#include <string>
#include <typeinfo>

namespace heed {

struct Work {
  std::string name;  // of the kernel, and for a matrix product its M×K×N
  double flops = 0;  // in matrix products
  double bytes = 0;  // each input read and each output written once
};

// `kernel` points to a struct of type `kind`. One that work.cpp does not list gets only its name.
Work work_of(const std::type_info& kind, const void* kernel);

}  // namespace heed
