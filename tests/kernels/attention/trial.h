// One attention call, forward and backward, and its comparison with the oracle.
#pragma once

#include "kernels/attention/softmax/attention.h"
#include "reference/attention.h"
#include "support/tensors.h"

namespace heed::test {

enum class Layout : uint8_t { bhtd, bthd, packed, odd_offset, transposed };

struct Sizes {
  int64_t batch, heads, key_heads, queries, keys, dim, value_dim;
};

class Dice {
 public:
  explicit Dice(unsigned seed) : generator_(seed) {}
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(generator_() % (high - low + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  Layout layout() { return static_cast<Layout>(between(0, 4)); }

 private:
  std::mt19937 generator_;
};

inline Values values_or_none(const Tensor& x) { return x ? values_of(x) : Values(); }

// The same elements in other strides.
Tensor laid_out(const Tensor& x, Layout layout);

// Sets an environment variable until the end of the scope. An empty value unsets it.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value);
  ~ScopedVariable();
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  const char* name_;
  std::string previous_;
};

// Runs the body, and then captures it as a CUDA graph. Returns the graph's description, which has the name of
// every kernel that the body gave the GPU.
std::string kernels_queued_by(const std::function<void()>& body);

// Starts with random q, k, v and d_out. A test then sets options, and may leave gradients out.
struct Trial : AttentionBackward {
  Trial(const Sizes& sizes, DType dtype, Device device, Layout layout = Layout::bhtd, unsigned seed = 1);

  Tensor random(const Shape& shape, float deviation = 1);  // in q's dtype
  void set_bias(const Tensor& bias);
  void set_table(const Tensor& table);
  void set_sinks(const Tensor& sinks);
  void set_memory(int64_t count, DType dtype);  // random keys and values
  void set_dropout(float probability, int64_t step = 0, uint32_t site = 0);

  void run() const;  // fills the results with NaN first
  reference::Attention oracle() const;
  // `chance` allows 4ε × size more, for inputs so small or so many that some fail the plain rule by chance.
  testing::AssertionResult matches(const reference::Attention& expected, bool chance = true) const;
  testing::AssertionResult is_right(bool chance = true) const;

 private:
  unsigned seed_;
};

}  // namespace heed::test
