// `neighborhood`: softmax attention over a window on the task's grid.
#include "layers/ops/neighborhood.h"

#include <cmath>

#include "layers/attention/key_value_cache.h"
#include "layers/attention/tables.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

constexpr int64_t kSequenceWindow = 64, kGridWindow = 7;

// The options with a value for each axis, and with the default window if they have none.
Neighborhood neighborhood_of(const AttentionOptions& options, const Shape& grid) {
  const auto or_one = [](const Shape& values) { return values.empty() ? Shape{1} : values; };
  Neighborhood n = {options.window, or_one(options.dilation), or_one(options.stride), options.causal_axes};
  if (n.causal.empty()) n.causal = {options.causal};
  if (n.window.empty()) {
    const Neighborhood each = Neighborhood{{1}, n.dilation, {1}, n.causal}.on(grid);
    for (size_t i = 0; i < grid.size(); ++i) {
      const int64_t room = each.causal[i] ? ceil_div(grid[i], each.dilation[i]) : grid[i] / each.dilation[i];
      n.window.push_back(std::min(grid.size() == 1 ? kSequenceWindow : kGridWindow, room));
    }
  }
  n = n.on(grid);
  for (size_t i = 0; i < grid.size(); ++i) {
    require(!n.causal[i] || n.stride[i] == 1, "model.attention.stride is ", n.stride[i],
            " on a causal axis, where a token's result would depend on the total length; use 1 there");
  }
  return n;
}

// It starts as ALiBi, for the distance along the axes.
const Var* add_table(const AttentionSetup& setup, const Shape& window) {
  return add_bias_table(setup, ".relative_bias", offsets_of(window), [window](int64_t index) {
    const Shape place = place_of(index, offsets_of(window));
    int64_t distance = 0;
    for (size_t i = 0; i < place.size(); ++i) distance += std::abs(place[i] - (window[i] - 1));
    return distance;
  });
}

// A view of the last token of `heads` and of each `step` before it.
Tensor every(int64_t step, const Tensor& heads) {
  const Tensor rest = heads.slice(2, (heads.size(2) - 1) % step, heads.size(2));
  Shape shape = rest.shape(), strides = rest.strides();
  shape[2] = ceil_div(shape[2], step);
  strides[2] *= step;
  return Tensor::borrow(rest.raw(), shape, strides, rest.dtype(), rest.device());
}

class NeighborhoodAttention : public Attention {
 public:
  NeighborhoodAttention(const AttentionSetup& setup, Neighborhood neighborhood)
      : name_(setup.name),
        options_(setup.options),
        grid_(setup.grid),
        neighborhood_(std::move(neighborhood)),
        memory_(setup),
        site_(random_site(setup.name)),
        memory_site_(random_site(setup.name + ".memory")),
        class_site_(random_site(setup.name + ".class")),
        has_class_token_(setup.model.class_token) {
    // A sequence's table is that of the uncut default, so that the weights fit another length too.
    const bool is_uncut = options_.window.empty() && grid_.size() == 1;
    if (options_.bias == BiasKind::relative)
      table_ = add_table(setup, is_uncut ? Shape{kSequenceWindow} : neighborhood_.window);
  }

  Var attend(const Heads& heads, const Pass& pass) const override {
    if (merges_memory(heads, pass)) {
      AttentionExtras extras = {.relative_bias = table()};
      memory_.add_to(extras, memory_site_);
      return neighborhood_attention(heads, grid_for(heads), call_for(heads, pass), extras).out;
    }
    if (!has_class_token_) return attend_near(heads, with_memory(heads.q, {}, {}), pass);
    const int64_t last = count_of(grid_);
    const auto own = [&](const Var& x) { return slice(x, 2, last, last + 1); };
    const Heads tokens = on_the_grid(heads);
    const Var near = attend_near(tokens, with_memory(tokens.q, own(heads.k), own(heads.v)), pass);
    const Heads all = with_memory(own(heads.q), heads.k, heads.v);
    const Var far = flash_attention(all, plain_call(options_, all, pass, class_site_)).out;
    return transpose(cat({transpose(near, 1, 2), transpose(far, 1, 2)}, 1), 1, 2);
  }

  AttentionKernel kernel(const Heads& heads, const Pass& pass) const override {
    return neighborhood_kernel(call_for(has_class_token_ ? on_the_grid(heads) : heads, pass));
  }

  std::optional<int64_t> carried_tokens() const override {
    return neighborhood_.causal == std::vector{true} ? std::optional(reach()) : std::nullopt;
  }

 private:
  int64_t reach() const { return (neighborhood_.window[0] - 1) * neighborhood_.dilation[0]; }

  // Whether the op can take the memory, which otherwise gets a call of its own.
  bool merges_memory(const Heads& heads, const Pass& pass) const {
    return memory_.are_few() && !has_class_token_ && pass.carried == nullptr &&
           !neighborhood::needs_exact_output(call_for(heads, pass));
  }

  Heads on_the_grid(const Heads& heads) const {
    const auto front = [&](const Var& x) { return slice(x, 2, 0, count_of(grid_)); };
    return {front(heads.q), front(heads.k), front(heads.v)};
  }

  // The keys and values are optional, and the memory's join them.
  Heads with_memory(const Var& q, const Var& k, const Var& v) const {
    if (options_.memory == 0) return {q, k, v};
    const Heads memory = memory_.seen_by(q);
    return k ? Heads{q, cat({k, memory.k}, 2), cat({v, memory.v}, 2)} : memory;
  }

  // Every query also sees the `extra` keys, if there are any.
  Var attend_near(const Heads& heads, const Heads& extra, const Pass& pass) const {
    const AttentionExtras extras = {.relative_bias = table(), .return_lse = static_cast<bool>(extra.k)};
    const Attended tokens = pass.carried != nullptr ? go_on(heads, pass.carried->caches[name_], extras)
                                                    : neighborhood_attention(heads, grid_for(heads),
                                                                             call_for(heads, pass), extras);
    if (!extra.k) return tokens.out;
    const AttentionCall seeing_all = plain_call(options_, extra, pass, memory_site_);
    return merge_attention(tokens, flash_attention(extra, seeing_all, {.return_lse = true}));
  }

  Attended go_on(const Heads& own, KeyValueCache& cache, const AttentionExtras& extras) const {
    Heads heads = with_earlier_keys(own, cache, reach());
    const int64_t queries = own.q.size(2), keys = heads.k.size(2);
    if (queries == 1) {  // It sees all of the keys that are a whole number of dilations back.
      const int64_t step = neighborhood_.dilation[0];
      return flash_attention({own.q, every(step, heads.k.value), every(step, heads.v.value)},
                             plain_call(options_, own, {}, site_), extras);
    }
    if (keys > queries) {  // The op wants a query for each key.
      const Tensor& q = own.q.value;
      heads.q = cat(
          {Tensor::zeros({q.size(0), q.size(1), keys - queries, q.size(3)}, q.dtype(), q.device()), q}, 2);
    }
    const Attended all = neighborhood_attention(heads, {keys}, call_for(heads, {}), extras);
    return {slice(all.out, 2, keys - queries, keys),
            all.lse ? slice(all.lse, 2, keys - queries, keys) : Var()};
  }

  // A sequence may be shorter than the longest.
  Shape grid_for(const Heads& heads) const { return grid_.size() == 1 ? Shape{heads.q.size(2)} : grid_; }

  NeighborhoodCall call_for(const Heads& heads, const Pass& pass) const {
    const Shape grid = grid_for(heads);
    const AttentionCall plain = plain_call(options_, heads, pass, site_);
    return {.q = on_grid(heads.q.value, grid),
            .k = on_grid(heads.k.value, grid),
            .v = on_grid(heads.v.value, grid),
            .documents = pass.documents,
            .neighborhood = neighborhood_,
            .scale = plain.scale,
            .dropout = plain.dropout,
            .deterministic = plain.deterministic,
            .softcap = plain.softcap};
  }

  Var table() const {
    if (table_ == nullptr) return {};
    // An entry's gradient is a sum over the whole batch, which could overflow fp16.
    const Var whole = cast(*table_, DType::f32);
    const int64_t cut = whole.size(1) / 2 + 1 - neighborhood_.window[0];
    return cut == 0 ? whole : slice(whole, 1, cut, whole.size(1) - cut);
  }

  std::string name_;
  AttentionOptions options_;
  Shape grid_;
  Neighborhood neighborhood_;
  const Var* table_ = nullptr;
  LearnedMemory memory_;
  uint32_t site_, memory_site_, class_site_;
  bool has_class_token_;
};

std::unique_ptr<Attention> make(const AttentionSetup& setup) {
  const AttentionOptions& options = setup.options;
  require(options.bias == BiasKind::none || options.bias == BiasKind::relative,
          "model.attention.bias must be none or relative for neighborhood attention; flash takes the others");
  Neighborhood n = neighborhood_of(options, setup.grid);
  if (n.causal != std::vector{true} || n.dilation[0] > 1 || options.bias != BiasKind::none)
    return std::make_unique<NeighborhoodAttention>(setup, std::move(n));

  // A plain causal window on a sequence is flash's too, whose larger tiles suit it.
  AttentionOptions flash = options;
  flash.window = n.window;
  flash.own.get<SoftmaxOptions>().sinks = false;  // An override of the kind may have left it set.
  return make_attention({setup.parameters, setup.name, setup.model, flash, setup.grid}, "flash");
}

config::Keys keys(AttentionOptions& options) {
  using namespace config;
  return {key("model.attention.dilation", options.dilation, PerAxis{{1, kMaxContext}}),
          key("model.attention.stride", options.stride, PerAxis{{1, kMaxContext}})};
}

}  // namespace

AttentionKind neighborhood_kind() {
  return {.name = "neighborhood",
          .keys = {"causal", "dropout", "scale", "window", "dilation", "stride", "bias", "memory", "softcap",
                   "rotary"},
          .make = make,
          .default_window = [](const auto& options,
                               const Shape& grid) { return neighborhood_of(options, grid).window; },
          .is_causal_by_axis = true,
          .own_keys = keys};
}

}  // namespace heed
