// Short sequences with heads of 4 or 8 features, as forecasters have them, would leave a tile almost empty.
// Here a thread keeps the four rows of a dropout patch in registers, and walks over all the other side's
// tokens, which lie in shared memory. threadIdx.x counts heads, as they are neighbours in memory, and y
// patches.
#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {
namespace {

constexpr int kSlots = 4;
constexpr int kBlock = 128;  // small, as there are few threads to spread over the GPU

template <int kDim>
struct alignas(16) Row {
  float at[kDim];

  template <class T>
  struct alignas(std::min<size_t>(kDim * sizeof(T), 16)) Elements {
    T at[kDim];
  };

  template <class T>
  __device__ static Row load(const Strided& x, unsigned b, int h, int index, float factor = 1) {
    const auto elements = *reinterpret_cast<const Elements<T>*>(x.at<T>(x.offset(b, h, index)));
    Row row;
    for (int d = 0; d < kDim; ++d) row.at[d] = static_cast<float>(elements.at[d]) * factor;
    return row;
  }

  template <class T>
  __device__ void store(const Strided& x, unsigned b, int h, int index, float factor) const {
    Elements<T> elements;
    for (int d = 0; d < kDim; ++d) elements.at[d] = T(at[d] * factor);
    T* const first = x.at<T>(x.offset(b, h, index));
    if (x.has_aligned_rows(alignof(Elements<T>))) {
      *reinterpret_cast<Elements<T>*>(first) = elements;
    } else {
      for (int d = 0; d < kDim; ++d) first[d * x.stride[3]] = elements.at[d];
    }
  }

  __device__ float dot(const Row& other) const {
    float sum = at[0] * other.at[0];
    for (int d = 1; d < kDim; ++d) sum = fmaf(at[d], other.at[d], sum);
    return sum;
  }

  __device__ void add(float factor, const Row& other) {
    for (int d = 0; d < kDim; ++d) at[d] += factor * other.at[d];
  }
};

// A key's k and v, or a query's q × the scores' scale and d_out × dropout's.
template <int kDim>
struct Token {
  Row<kDim> first, second;
  RowTerms terms;

  template <class T>
  __device__ static Token key(const Problem& p, unsigned b, int h, int index) {
    return {Row<kDim>::template load<T>(p.k, b, h, index), Row<kDim>::template load<T>(p.v, b, h, index)};
  }

  template <class T>
  __device__ static Token query(const Problem& p, const Gradients& g, unsigned b, int h, int index) {
    const auto load = [&](const Strided& x, float factor) {
      return Row<kDim>::template load<T>(x, b, h, index, factor);
    };
    return {load(p.q, p.scale), load(g.d_out, p.dropout.mask.scale),
            row_terms(p, g, b, h, index, load(g.d_out, 1).dot(load(g.out, 1)))};
  }
};

// An odd count, so that neighbouring heads start in different banks.
HEED_HOST_DEVICE int tokens_held(int length) { return length | 1; }

// A thread's rows: keys of one key head if kByKeys, and otherwise queries of one head.
template <int kDim, bool kByKeys, bool kCaps>
struct Patch {
  const Problem& p;
  unsigned b;
  int h;
  int length, others;
  Token<kDim>* tokens;  // the head's others
  Span spans[kSlots];
  Span some = {kLongestSequence, 0}, all = {0, kLongestSequence};  // what some slot sees, and what all see

  __device__ explicit Patch(const Problem& problem)
      : p(problem),
        length(kByKeys ? p.pattern.keys : p.pattern.queries),
        others(kByKeys ? p.pattern.queries : p.pattern.keys) {
    extern __shared__ float4 shared[];
    tokens = reinterpret_cast<Token<kDim>*>(shared) + threadIdx.x * tokens_held(others);
    const unsigned head = blockIdx.x * blockDim.x + threadIdx.x, heads = kByKeys ? p.key_heads : p.heads;
    b = head / heads, h = head % heads;
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      spans[s] = {0, 0};
      if (!has(s)) continue;
      if (!kByKeys) spans[s] = p.pattern.keys_of(b, row(s));
      if (kByKeys && row(s) < p.pattern.key_count(b)) spans[s] = p.pattern.queries_of(b, row(s));
      all = all & spans[s];
      if (!spans[s].is_empty()) some = {min(some.begin, spans[s].begin), max(some.end, spans[s].end)};
    }
  }

  __device__ int row(int slot) const { return WeightDropout::index_of(threadIdx.y, slot); }
  __device__ bool has(int slot) const { return b < p.batch && row(slot) < length; }

  // The whole block calls it.
  template <class Load>
  __device__ void fill_tokens(const Load& load) const {
#pragma unroll 4
    for (int index = threadIdx.y; index < others && b < p.batch; index += blockDim.y)
      tokens[index] = load(index);
    __syncthreads();
  }

  // Calls visit(slot, token, whether the slot sees it, whether dropout keeps that weight).
  template <bool kDrops, class Visit>
  __device__ void walk(int head, const Visit& visit) const {
    for (int other = some.begin / 16 * 4; WeightDropout::index_of(other, 0) < some.end; ++other) {
      uint32_t kept = ~0U;
      if (kDrops && p.dropout)
        kept = p.dropout.kept(b, head, kByKeys ? other : threadIdx.y, kByKeys ? threadIdx.y : other);
      const auto meet = [&](int slot, bool is_seen_by_all) {
        const int index = WeightDropout::index_of(other, slot);
        const Token<kDim> token = tokens[index];
#pragma unroll
        for (int s = 0; s < kSlots; ++s) {
          visit(s, token, is_seen_by_all || spans[s].holds(index),
                (kept >> (kByKeys ? 8 * s + slot : 8 * slot + s) & 1) != 0);
        }
      };
      // Beside a tanh the tests of the spans cost nothing, and a second copy of the loop is not worth its
      // code.
      if (!kCaps &&
          all.holds(Span{WeightDropout::index_of(other, 0), WeightDropout::index_of(other, 3) + 1})) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) meet(slot, true);
      } else {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          if (WeightDropout::index_of(other, slot) < some.end) meet(slot, false);
        }
      }
    }
  }
};

// Two walks, for the largest score and then the sums, cost little more here than rescaling the sums.
template <class T, int kDim, bool kCaps>
__global__ void __launch_bounds__(kBlock)
    narrow_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Strided out,
                          float* lse) {
  const Patch<kDim, false, kCaps> own(p);
  Row<kDim> q[kSlots] = {}, sums[kSlots] = {};
  float largest[kSlots], total[kSlots] = {};
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    if (own.has(s)) q[s] = Row<kDim>::template load<T>(p.q, own.b, own.h, own.row(s), p.scale);
    largest[s] = kLowestScore;
  }
  const int key_head = own.h / p.group;
  own.fill_tokens([&](int key) { return Token<kDim>::template key<T>(p, own.b, key_head, key); });
  const auto score = [&](int s, const Token<kDim>& key) {
    const float dot = q[s].dot(key.first);
    return kCaps ? p.softcap.cap * tanhf(dot * p.softcap.inverse) : dot;
  };
  own.template walk<false>(own.h, [&](int s, const Token<kDim>& key, bool is_seen, bool) {
    if (is_seen) largest[s] = fmaxf(largest[s], score(s, key));
  });
  own.template walk<true>(own.h, [&](int s, const Token<kDim>& key, bool is_seen, bool is_kept) {
    const float weight = weight_of(is_seen ? score(s, key) : -kInfinity, largest[s]);
    total[s] += weight;
    sums[s].add(is_kept ? weight : 0, key.second);
  });
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    if (!own.has(s)) break;
    sums[s].template store<T>(out, own.b, own.h, own.row(s), normalizer_of(total[s], p.dropout.mask.scale));
    lse[p.row_index(own.b, own.h, own.row(s))] = lse_of(largest[s], total[s]);
  }
}

template <class T, int kDim, bool kByKeys, bool kCaps>
__device__ void differentiate(const Problem& p, const Gradients& g) {
  const Patch<kDim, kByKeys, kCaps> own(p);
  const auto load = [&](bool is_key, int h, int index) {
    return is_key ? Token<kDim>::template key<T>(p, own.b, h, index)
                  : Token<kDim>::template query<T>(p, g, own.b, h, index);
  };
  Token<kDim> rows[kSlots] = {};
  Row<kDim> d_first[kSlots] = {}, dv[kSlots] = {};
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    if (!own.spans[s].is_empty()) rows[s] = load(kByKeys, own.h, own.row(s));  // padding may hold NaN
  }
  for (int member = 0; member < (kByKeys ? p.group : 1); ++member) {
    const int h = kByKeys ? own.h * p.group + member : own.h, other_head = kByKeys ? h : h / p.group;
    if (member > 0) __syncthreads();
    own.fill_tokens([&](int index) { return load(!kByKeys, other_head, index); });
    own.template walk<true>(h, [&](int s, const Token<kDim>& other, bool is_seen, bool is_kept) {
      const RowTerms terms = kByKeys ? other.terms : rows[s].terms;
      float score = rows[s].first.dot(other.first), slope = 1;
      if (kCaps) {
        const float tanh = tanhf(score * p.softcap.inverse);
        score = p.softcap.cap * tanh;
        slope = Softcap::slope_at(tanh);
      }
      const float weight = weight_of(is_seen ? score : -kInfinity, terms.lse);
      const float d_weight = is_kept ? rows[s].second.dot(other.second) : 0;
      d_first[s].add(d_score_of(weight, d_weight, terms.delta) * slope, other.first);
      if (kByKeys) dv[s].add(is_kept ? weight : 0, other.second);
    });
  }
  const Strided& to = kByKeys ? g.dk : g.dq;
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    if (!own.has(s)) break;
    if (to) d_first[s].template store<T>(to, own.b, own.h, own.row(s), kByKeys ? 1 : p.scale);
    if (kByKeys && g.dv) dv[s].template store<T>(g.dv, own.b, own.h, own.row(s), 1);
  }
}

template <class T, int kDim, bool kCaps>
__global__ void __launch_bounds__(kBlock, kDim == 4 ? 4 : 2)
    narrow_backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g) {
  blockIdx.y == 0 ? differentiate<T, kDim, true, kCaps>(p, g) : differentiate<T, kDim, false, kCaps>(p, g);
}

template <class Body>
void with_row_type(const Problem& p, const Body& body) {
  with_float(p.q.dtype, [&](auto zero) {
    const auto with_dim = [&](auto dim) {
      p.softcap ? body(zero, dim, std::true_type()) : body(zero, dim, std::false_type());
    };
    p.dim == 4 ? with_dim(std::integral_constant<int, 4>()) : with_dim(std::integral_constant<int, 8>());
  });
}

// As many heads to a block as its threads and 32 KiB hold.
template <int kDim>
Grid grid_for(const Problem& p, unsigned sides) {
  const auto patches = static_cast<unsigned>(std::max(p.dropout.query_patches, p.dropout.key_patches));
  const unsigned bytes = tokens_held(std::max(p.pattern.queries, p.pattern.keys)) * sizeof(Token<kDim>);
  const unsigned heads = std::bit_floor(std::min(kBlock / patches, 32 * 1024 / bytes));
  return {{block_count(ceil_div(p.batch * p.heads, heads)), sides}, {heads, patches}, heads * bytes};
}

}  // namespace

void narrow_forward(const AttentionForward& forward) {
  const Problem p(forward.call);
  with_row_type(p, [&]<class T>(T, auto dim, auto caps) {
    start("attention", narrow_forward_kernel<T, dim(), caps()>, grid_for<dim()>(p, 1), p,
          Strided(forward.out), forward.lse.data<float>());
  });
}

void narrow_backward(const AttentionBackward& backward) {
  const Problem p(backward.call);
  with_row_type(p, [&]<class T>(T, auto dim, auto caps) {
    start("attention's gradients", narrow_backward_kernel<T, dim(), caps()>, grid_for<dim()>(p, 2), p,
          Gradients(backward, {}));
  });
}

}  // namespace heed::flash
