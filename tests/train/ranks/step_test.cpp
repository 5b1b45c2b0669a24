// The step on several ranks within one process, with a model that uses its parameters in awkward ways.
#include <map>
#include <mutex>
#include <thread>

#include "core/allocator.h"
#include "double/collectives.h"
#include "kernels/sum.h"
#include "layers/ops/fused.h"
#include "layers/ops/general.h"
#include "support/tensors.h"
#include "train/step/buckets.h"
#include "train/step/engine.h"

#if HEED_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace heed::test {
namespace {

constexpr int64_t kWidth = 24;

struct SmallBuckets {
  SmallBuckets() { setenv("HEED_BUCKET_BYTES", "1024", 1); }
  ~SmallBuckets() { unsetenv("HEED_BUCKET_BYTES"); }
};

// Declared in another order than they are used: one first and last, one never, one in slices, one recomputed.
class AwkwardModel : public Model {
 public:
  explicit AwkwardModel(Parameters& parameters) {
    for (const char* name : {"sliced", "tied", "unused", "recomputed", "late"})
      weights_[name] = &parameters.add(name, {kWidth, kWidth}, {.deviation = 0.3F});
  }

  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override {
    const auto layer = [this](const char* name, const Var& x) { return tanh(matmul(x, *weights_.at(name))); };
    Var x = dropout(layer("tied", batch[0]), pass.dropout(0.2, 1));
    x = x * slice(*weights_.at("sliced"), 0, 3, 4) + slice(*weights_.at("sliced"), 0, 20, 21);
    x = recompute(
        [=](const std::vector<Var>& in) {
          return std::vector{layer("recomputed", layer("recomputed", in[0]))};
        },
        {x})[0];
    const Var error = (layer("late", layer("tied", x)) - batch[0]) * batch[1];
    return {sum(error * error), sum_to(batch[1], {}), sum_to(batch[2], {2})};
  }

 private:
  std::map<std::string, const Var*> weights_;
};

// An example is an input, its weight, and its index beside a 1, to be summed.
class Numbered : public Dataset {
 public:
  explicit Numbered(int64_t size) : size_(size) {}
  std::vector<Field> fields() const override {
    return {{{kWidth}, DType::f32}, {{1}, DType::f32}, {{2}, DType::f32}};
  }
  int64_t size() const override { return size_; }
  void read(int64_t index, const Example& out) const override {
    out[0].copy_from(random_tensor({kWidth}, DType::f32, Device::cpu, index));
    *out[1].data<float>() = 1;
    out[2].copy_from(Tensor::from(std::vector{static_cast<float>(index), 1.0F}, {2}));
  }
  void draw(const Draw& which, const Example& out) const override {
    read((which.step * which.batch + which.index) % size_, out);
  }
  void pad(const Example& out) const override {
    for (const Tensor& field : out) field.zero();
  }

 private:
  int64_t size_;
};

// It scales each parameter's step by that parameter's norm, so it goes wrong if a shard cuts one in two.
struct NormalizedMean : PlainOptimizer {
  std::vector<std::string> state_names() const override { return {"mean", "earlier"}; }
  void apply(ParameterStep& step) const override {
    step.state = {step.state[0] + (step.gradient - step.state[0]) / step.count, step.state[0]};
    const Var direction = step.state[0] + step.state[1];
    step.weight = step.weight - direction / (sqrt(sum(direction * direction)) + 1e-6F) * step.lr;
  }
};

const char* normalized() {
  static std::once_flag once;
  std::call_once(once, register_optimizer, OptimizerKind{"normalized", [](const Config&) {
                                                           return std::make_unique<NormalizedMean>();
                                                         }});
  return "normalized";
}

struct Trained {
  Values losses, norms, weights, moments;
  Evaluation many, few;
  int64_t bytes = 0;
};

Trained train_rank(const ProcessGroup& group, const Config& config) {
  const Numbered training(17), many(1012), few(2);
  const ModelSpec model_spec = {
      [](Parameters& parameters) { return std::make_unique<AwkwardModel>(parameters); }, training.fields(),
      2};
  Engine engine(config, {.group = group}, model_spec, Purpose::training);
  engine.share_state();
  engine.start_training(training, 0);
  Trained result = {.bytes = engine.plan().bytes};
  for (int step = 0; step < 5; ++step) {
    engine.queue_step();
    const StepResult done = engine.finish_step();
    result.losses.push_back(done.loss);
    result.norms.push_back(done.grad_norm);
  }
  result.many = engine.evaluate(many);
  result.few = engine.evaluate(few);
  const auto append = [](Values& values, const StreamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors)
      std::ranges::copy(values_of(tensor.read()), std::back_inserter(values));
  };
  engine.with_state([&] {
    append(result.weights, engine.weights());
    append(result.moments, engine.optimizer_state());
  });
  EXPECT_TRUE(engine.has_same_weights_on_all_ranks());
  return result;
}

void in_threads(int ranks, const std::function<void(const ProcessGroup&)>& work) {
  const Socket port = Socket::reserve();
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      const auto channel =
          std::make_shared<Channel>(Placement{.rank = rank, .size = ranks, .port = port.port()});
      const ProcessGroup group = {rank, ranks, channel, std::make_shared<CollectivesDouble>(*channel)};
      work(group);
      group.leave();
    });
  }
}

std::vector<Trained> train_in_threads(int ranks, const Config& config) {
  std::vector<Trained> results(ranks);
  in_threads(ranks, [&](const ProcessGroup& group) {
    Config own = config;
    own.train.micro_batch = 1 + 2 * group.rank;  // They need not agree on it.
    results[group.rank] = train_rank(group, own);
  });
  return results;
}

TEST(RanksInThreads, GiveOneRanksResultAndScoreEachExampleOnce) {
  const SmallBuckets small;
  Config config;
  config.data.workers = 0;
  config.optimizer = {.lr = 0.01, .warmup = 0, .clip = 0.5};
  for (const auto& [ranks, batch, optimizer] : {std::tuple(2, 8, "adamw"),
                                                {3, 8, "adamw"},
                                                {5, 3, "adamw"},
                                                {2, 8, normalized()},
                                                {3, 8, normalized()},
                                                {7, 3, normalized()}}) {
    config.optimizer.name = optimizer;
    config.train = {.steps = 5, .batch = batch};
    const Trained one = train_rank({}, config);
    ASSERT_GT(one.norms[0], config.optimizer.clip);
    std::map<bool, int64_t> bytes;
    for (const bool shard : {false, true}) {
      SCOPED_TRACE(message(ranks, " ranks of ", optimizer, ", shard ", shard));
      config.optimizer.shard = shard;
      const std::vector<Trained> all = train_in_threads(ranks, config);
      EXPECT_TRUE(is_close(all[0].moments, one.moments, 1e-6));
      EXPECT_TRUE(is_close(all[0].weights, one.weights, 1e-5));
      for (const Trained& rank : all) {
        EXPECT_TRUE(is_close(rank.losses, one.losses, 1e-5));
        EXPECT_TRUE(is_close(rank.norms, one.norms, 1e-5));
        EXPECT_TRUE(is_close({rank.many.loss, rank.few.loss}, {one.many.loss, one.few.loss}, 1e-5));
        EXPECT_EQ(rank.many.count, 1012);
        EXPECT_EQ(rank.many.sums, (Values{1012 * 1011 / 2.0, 1012}));
        EXPECT_EQ(rank.few.sums, (Values{1, 2}));
      }
      bytes[shard] = all[1].bytes;
    }
    EXPECT_LT(bytes[true], bytes[false]);
  }
}

// All that a shard with bf16 weights gives out, after updates and a write. The CPU has no such pass, so the
// gradients are made up.
Values life_in_bf16(const ProcessGroup& group) {
  const Config config = {.optimizer = {.name = normalized(), .shard = true, .ema = 0.5}};
  Parameters parameters;
  const AwkwardModel model(parameters);
  parameters.freeze([](const Parameter& parameter) { return parameter.name == "unused"; });
  parameters.allocate(Device::cpu, DType::bf16, 1);
  parameters.allocate_gradients(is_sharded(config, group));
  EXPECT_EQ(static_cast<bool>(parameters.master()), group.size == 1);
  const OptimizerShard shard(config, group, parameters);
  const Tensor& gradients = parameters.gradients();
  const StepGuard guard = {Tensor::zeros({StepGuard::kCounters}, DType::i64, Device::cpu),
                           Tensor::zeros({StepGuard::kNumbers}, DType::f32, Device::cpu), gradients};
  fill(guard.number(&StepNumbers::loss_scale), 1);
  fill(guard.number(&StepNumbers::lr), 0.5F);

  Values seen;
  const auto see = [&](const Tensor& x) { std::ranges::copy(values_of(x), std::back_inserter(seen)); };
  for (unsigned step = 0; step < 3; ++step) {
    EXPECT_EQ(values_of(gradients), Values(gradients.count()));
    gradients.copy_from(random_tensor(gradients.shape(), DType::f32, Device::cpu, step));
    shard.update(guard);
    see(parameters.working());
    shard.serve([&] {
      const Tensor values = random_tensor({kWidth, kWidth}, DType::f32, Device::cpu, 9);
      shard.master().at("tied").write(values);
      shard.state().at("mean.late").write(values);
      parameters.refresh_working_copy();
    });
    see(parameters.working());
  }
  shard.swap_with_average();
  see(parameters.working());
  shard.serve([&] {
    for (const StreamedTensors& tensors : {shard.master(), shard.state()}) {
      for (const auto& [name, tensor] : tensors) see(tensor.read());
    }
  });
  return seen;
}

TEST(RanksInThreads, ShardTheMasterWeightsOfSixteenBitOnes) {
  const SmallBuckets small;
  const Values one = life_in_bf16({});
  for (const int ranks : {2, 3, 7}) {
    in_threads(ranks, [&](const ProcessGroup& group) {
      const Values seen = life_in_bf16(group);
      EXPECT_EQ(seen, group.is_leader() ? one : Values(one.begin(), one.begin() + std::ssize(seen)));
    });
  }
}

TEST(Buckets, GiveEachRankAnEqualPartInItsOrder) {
  for (const int ranks : {1, 2, 3, 7, 64}) {
    for (const int64_t parameters : {int64_t{1}, int64_t{800'000}, int64_t{124'439'808}, int64_t{7} << 30}) {
      int64_t end = round_up(parameters, 128);
      for (const Bucket& bucket : cut_buckets(end, ranks)) {
        ASSERT_TRUE(bucket.end == end && bucket.begin < end && bucket.begin % 128 == 0);
        ASSERT_LE(bucket.size(), (1 << 24) + ranks * 128);
        for (int rank = 0; rank < ranks && bucket.begin > 0; ++rank)
          ASSERT_EQ(bucket.parts[rank].begin, bucket.begin + bucket.size() / ranks * rank);
        end = bucket.begin;
      }
      EXPECT_EQ(end, 0);
    }
  }
}

TEST(Buckets, KeepMatricesWholeAndShareThemEvenly) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const int ranks = 2 + static_cast<int>(random() % 7);
    std::vector<Extent> whole;
    int64_t length = 0, largest = 0;
    for (size_t i = 0, count = 1 + random() % 100; i < count; ++i) {
      const auto size = static_cast<int64_t>(1 + random() % (i % 3 == 0 ? 3'000'000 : 2'000));
      if (random() % 8 != 0) whole.push_back({length, length + size});
      length += round_up(size, 128);
    }
    std::map<int64_t, int64_t> ends;
    std::vector<int64_t> owned(ranks);
    for (const Bucket& bucket : cut_buckets(length, ranks, whole)) {
      for (int rank = 0; rank < ranks; ++rank) {
        const Extent& part = bucket.parts.at(rank);
        ASSERT_TRUE(bucket.begin <= part.begin && part.end <= bucket.end && part.begin % 128 == 0);
        for (const Extent& matrix : whole) ASSERT_FALSE(matrix.begin < part.begin && part.begin < matrix.end);
        if (part.size() > 0) ends[part.begin] = part.end;
        owned[rank] += part.size();
        largest = std::max(largest, part.size());
      }
    }
    int64_t covered = 0;
    while (ends.contains(covered)) covered = ends.extract(covered).mapped();
    ASSERT_TRUE(covered == length && ends.empty());
    ASSERT_LE(std::ranges::max(owned) - std::ranges::min(owned), largest);
  }
}

using PlainOptimizers = OnEachDevice;
HEED_ON_EACH_DEVICE(PlainOptimizers);

TEST_P(PlainOptimizers, FollowTheirFormulaUnlessTheGuardSkipsTheStep) {
  Parameters parameters;
  parameters.add("weight", {2}, {.mean = 1});
  parameters.add("frozen", {2}, {.mean = 5});
  parameters.freeze([](const Parameter& parameter) { return parameter.name == "frozen"; });
  parameters.allocate(device(), float_dtypes(device()).back(), 0);
  parameters.allocate_gradients();
  const OptimizerShard optimizer({.optimizer = {.name = normalized()}}, {}, parameters);
  const StepGuard guard = {Tensor::zeros({StepGuard::kCounters}, DType::i64, device()),
                           Tensor::zeros({StepGuard::kNumbers}, DType::f32, device()),
                           parameters.gradients(),
                           {.scale_loss = true}};
  fill(guard.number(&StepNumbers::loss_scale), 1);
  fill(guard.number(&StepNumbers::lr), 0.5F);
  const auto step = [&](float first, float second) {
    copy(parameters.gradients().slice(0, 0, 2), Tensor::from<float>({first, second}, {2}, device()));
    optimizer.update(guard);
    EXPECT_EQ(values_of(parameters.gradients()), Values(128));
  };
  step(3, 4);
  step(INFINITY, 1);  // which halves the loss scale
  step(1.5F, -2);
  const StreamedTensors state = optimizer.state();
  ASSERT_EQ(state.size(), 2);
  EXPECT_TRUE(is_close(state.at("mean.weight").read(), {3, 0}));
  EXPECT_TRUE(is_close(state.at("earlier.weight").read(), {3, 4}));
  const Values expected = {0.7 - 3 / std::sqrt(52), 0.6 - 2 / std::sqrt(52)};
  EXPECT_TRUE(is_close(parameters.weights().at("weight"), expected));
  EXPECT_TRUE(is_close(parameters.views(parameters.working()).at("weight"), expected));
  EXPECT_EQ(values_of(parameters.weights().at("frozen")), (Values{5, 5}));
}

// As if a second rank had the same values. It queues a kernel, so it works on any device and inside a graph.
struct Mirror : Collectives {
  void all_reduce(const Tensor& x) override {
    launch(Map{.op = MapOp::affine, .out = x, .a = x, .scale = 2});
    after_each();
  }
  void all_max(const Tensor& /*x*/) override { FAIL(); }
  void reduce_scatter(const std::vector<Tensor>& /*parts*/) override { FAIL(); }
  void all_gather(const std::vector<Tensor>& /*parts*/) override { FAIL(); }
  void broadcast(const Tensor& /*x*/) override { FAIL(); }

  std::function<void()> after_each = [] {};
};

class Overlap : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    if (IsSkipped()) return;
    parameters_.allocate(device(), DType::f32, 1);
    parameters_.allocate_gradients();
    batch_ = {random_tensor({4, kWidth}, DType::f32, device(), 1), full({4, 1}, 1, DType::f32, device()),
              Tensor::zeros({4, 2}, DType::f32, device())};
    one_ = full({}, 1, DType::f32, device());
    synchronize(device());
  }

  void pass() {
    Tape tape;
    tape.backward(model_.score(batch_, {}).loss, one_);
  }

  // Eagerly, then as a graph that is captured, then as a replay.
  void expect_sums_in_three_passes() {
    const Stream stream(device());
    const StreamScope on_stream(stream);
    Pool pool;
    const AllocatorScope in_pool(pool);
    pass();
    const Values expected = values_of(affine(parameters_.gradients(), 2));
    Reducer reducer({.size = 2, .collectives = mirror_}, parameters_,
                    cut_buckets(parameters_.master().count(), 1), {});
    CudaGraph replay(device());
    for (int i = 0; i < 3; ++i) {
      parameters_.gradients().zero();
      replay.run([&] {
        reducer.reduce_during([&] {
          is_in_backward_ = true;
          pass();
          is_in_backward_ = false;
        });
      });
      EXPECT_TRUE(is_close(parameters_.gradients(), expected)) << "pass " << i;
    }
    EXPECT_THROW(reducer.reduce_during([&] { pass(), pass(); }), Error);
    synchronize(device());
  }

  SmallBuckets small_;
  Parameters parameters_;
  AwkwardModel model_{parameters_};
  Batch batch_;
  Tensor one_;
  std::shared_ptr<Mirror> mirror_ = std::make_shared<Mirror>();
  bool is_in_backward_ = false;
};

TEST_P(Overlap, BucketsLeaveDuringBackwardOnceTheFirstPassHasShownWhen) {
  std::vector<bool> early;
  mirror_->after_each = [&] { early.push_back(is_in_backward_); };
  expect_sums_in_three_passes();
  // Of 13 buckets, 3 hold a piece of the unused parameter.
  ASSERT_GE(early.size(), 26);
  EXPECT_EQ(std::count(early.begin(), early.begin() + 13, true), 0);
  EXPECT_EQ(std::count(early.begin() + 13, early.begin() + 26, true), 10);
}

TEST_P(Overlap, InTheGraphNoKernelOfBackwardWaitsForABucket) {
#if HEED_HAS_CUDA
  if (device() == Device::cpu) GTEST_SKIP() << "the CPU has no graphs";
  std::vector<cudaGraphNode_t> buckets;
  std::vector<size_t> nodes_so_far;
  mirror_->after_each = [&] {
    cudaStreamCaptureStatus status = {};
    cudaGraph_t graph = nullptr;
    const cudaGraphNode_t* tail = nullptr;
    size_t count = 0;
#if CUDART_VERSION >= 13000
    ASSERT_EQ(cudaStreamGetCaptureInfo(current_stream(), &status, nullptr, &graph, &tail, nullptr, &count),
              cudaSuccess);
#else
    ASSERT_EQ(cudaStreamGetCaptureInfo(current_stream(), &status, nullptr, &graph, &tail, &count),
              cudaSuccess);
#endif
    if (status != cudaStreamCaptureStatusActive) return;
    ASSERT_EQ(count, 1);
    buckets.push_back(*tail);
    ASSERT_EQ(cudaGraphGetNodes(graph, nullptr, &nodes_so_far.emplace_back()), cudaSuccess);
    // The last bucket is sent after backward, so by then all its kernels are in the graph.
    for (size_t i = 0; buckets.size() == 13 && i < 12; ++i) {
      std::array<cudaGraphNode_t, 2> next = {};
      count = next.size();
#if CUDART_VERSION >= 13000
      ASSERT_EQ(cudaGraphNodeGetDependentNodes(buckets[i], next.data(), nullptr, &count), cudaSuccess);
#else
      ASSERT_EQ(cudaGraphNodeGetDependentNodes(buckets[i], next.data(), &count), cudaSuccess);
#endif
      EXPECT_TRUE(count == 1 && next[0] == buckets[i + 1]) << "bucket " << i;
    }
  };
  expect_sums_in_three_passes();
  ASSERT_EQ(buckets.size(), 13);
  EXPECT_GT(nodes_so_far.back() - nodes_so_far.front(), 12 + 10)
      << "too little of backward follows the first bucket";
#else
  GTEST_SKIP() << "this build has no CUDA";
#endif
}

HEED_ON_EACH_DEVICE(Overlap);

}  // namespace
}  // namespace heed::test
